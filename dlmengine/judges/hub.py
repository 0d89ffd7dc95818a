"""A stock transformers model, loaded to score text."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from dlmengine.io.files import reading
from dlmengine.io.hashing import digest, file_digest
from dlmengine.layers.batching import like_lengths
from dlmengine.layers.linear import Linear

TOKENS_AT_ONCE = 1024
# Their code only calls its linear maps, so ours can stand in, and those are faster on a CPU.
TUNED_FAMILIES = ("bart", "bert", "distilbert", "gpt2", "roberta")


class HubModel:
    # On a CPU, a text that is never padded gets the same score to the last bit in any batch.
    unpadded = True

    def __init__(
        self, name: str, kind: str, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        """`kind` names the class of transformers that loads it."""
        import transformers

        bars = transformers.utils.logging
        was_on = bars.is_progress_bar_enabled()
        bars.disable_progress_bar()
        try:
            with reading(f"the judge {name}"):
                options = {"trust_remote_code": False}
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
                model = getattr(transformers, kind).from_pretrained(name, dtype=dtype, **options)
        finally:
            if was_on:
                bars.enable_progress_bar()
        self.name, self.model, self.device = name, model.to(device), device
        self._lock = threading.Lock()
        model.config.use_cache = False
        if model.config.model_type not in TUNED_FAMILIES:
            return
        for parent in list(model.modules()):
            for part, child in list(parent.named_children()):
                if isinstance(child, nn.Linear | transformers.Conv1D):
                    weight = child.weight if isinstance(child, nn.Linear) else child.weight.T
                    bias = None if child.bias is None else child.bias.detach()
                    setattr(parent, part, Linear(weight.detach().contiguous(), bias, tuned=True))

    @cached_property
    def digest(self) -> str:
        """Of the weights, config and tokenizer that it was loaded from."""
        from transformers.utils import cached_file

        with reading(f"the judge {self.name}"):
            folder = Path(cached_file(self.name, "config.json", local_files_only=True)).parent
            paths = [folder / "config.json", *folder.glob("tokenizer_config.json")]
            # The first kind of each is the one that is loaded. A cache may hold the others or not.
            paths += [*folder.glob("*.safetensors")] or folder.glob("pytorch_model*.bin")
            paths += [*folder.glob("tokenizer.json")] or [
                path for name in ("vocab.*", "merges.txt", "*.model") for path in folder.glob(name)
            ]
            return digest({path.name: file_digest(path) for path in paths})

    def batches(
        self, texts: Sequence[str], most_tokens: int, second: str | None = None
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Indices into `texts`, with the model's right-padded inputs. `second` follows each."""
        with self._lock:  # a call stores its truncation in the tokenizer
            encoded = self.tokenizer(
                list(texts),
                None if second is None else [second] * len(texts),
                truncation=True,
                max_length=min(most_tokens, self.tokenizer.model_max_length),
                return_attention_mask=True,
            )
        # A tokenizer that adds no special tokens gives an empty text none, and a model needs one.
        filler = {"input_ids": self.tokenizer.eos_token_id or 0, "attention_mask": 1}
        encoded = {
            name: [row or [filler.get(name, 0)] for row in rows] for name, rows in encoded.items()
        }
        lengths = [len(row) for row in encoded["input_ids"]]
        exact = self.unpadded and self.device.type == "cpu"
        for chosen in _equal_lengths(lengths) if exact else like_lengths(lengths, TOKENS_AT_ONCE):
            width, inputs = lengths[chosen[0]], {}
            for name, rows in encoded.items():
                pad = (self.tokenizer.pad_token_id or 0) if name == "input_ids" else 0
                padded = [rows[i] + [pad] * (width - lengths[i]) for i in chosen]
                inputs[name] = torch.tensor(padded, device=self.device)
            yield chosen, inputs


def _equal_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    length_of = lengths.__getitem__
    for length, same in groupby(sorted(range(len(lengths)), key=length_of), length_of):
        while chosen := list(islice(same, max(TOKENS_AT_ONCE // max(length, 1), 1))):
            yield chosen
