"""The models that score text: attribute judges, and GPT-2 for perplexity."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from dlmengine.batching import like_lengths
from dlmengine.errors import InputError
from dlmengine.files import reading
from dlmengine.layers.linear import Linear
from dlmengine.steering.records import JudgeSpec

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PERPLEXITY_MODEL = "openai-community/gpt2"
TOKENS_AT_ONCE = 1024


class HubModel:
    """A stock transformers model in float32."""

    def __init__(self, name: str, kind: Any, device: torch.device) -> None:
        bars = transformers.utils.logging
        was_on = bars.is_progress_bar_enabled()
        bars.disable_progress_bar()
        try:
            with reading(f"the judge {name}"):
                options = {"trust_remote_code": False}
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
                self.model = kind.from_pretrained(name, dtype=torch.float32, **options).to(device)
        finally:
            if was_on:
                bars.enable_progress_bar()
        self.device = device

    def batches(
        self, texts: Sequence[str], most_tokens: int
    ) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Indices into `texts`, with their right-padded ids and attention mask."""
        most = min(most_tokens, self.tokenizer.model_max_length)
        rows = self.tokenizer(list(texts), truncation=True, max_length=most)["input_ids"]
        for chosen in like_lengths([len(row) for row in rows], TOKENS_AT_ONCE):
            width = len(rows[chosen[0]])
            pad = self.tokenizer.pad_token_id or 0
            ids = torch.tensor([rows[i] + [pad] * (width - len(rows[i])) for i in chosen])
            mask = torch.arange(width) < torch.tensor([[len(rows[i])] for i in chosen])
            yield chosen, ids.to(self.device), mask.long().to(self.device)


class Embedder(HubModel):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, transformers.AutoModel, device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Each text's mean state, at unit length."""
        found = torch.empty(len(texts), self.model.config.hidden_size)
        for chosen, ids, mask in self.batches(texts, 256):
            states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
            found[chosen] = F.normalize((states * mask[..., None]).sum(1)).cpu()
        return found


class Judge:
    """Gives each pole's confidence for each text."""

    def __init__(self, spec: JudgeSpec, head: Tensor | None, device: torch.device) -> None:
        self.spec, self.head, self.device = spec, head, device

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.spec.model, self.device)

    @cached_property
    def _classifier(self) -> HubModel:
        kind = transformers.AutoModelForSequenceClassification
        return HubModel(self.spec.model, kind, self.device)

    @cached_property
    def columns(self) -> dict[str, int]:
        """Each pole's class. A label may be the class's name, in any case, or its number."""
        if self.spec.classes is not None:
            return {
                pole: self.spec.classes.index(label) for pole, label in self.spec.labels.items()
            }
        names = self._classifier.model.config.id2label
        known = {str(i): i for i in names} | {name.casefold(): i for i, name in names.items()}
        for label in self.spec.labels.values():
            if label.casefold() not in known:
                listed = ", ".join(names.values())
                raise InputError(f"The judge {self.spec.model} has no {label!r}, only {listed}.")
        return {pole: known[label.casefold()] for pole, label in self.spec.labels.items()}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> dict[str, list[float]]:
        if self.head is not None:
            logits = F.linear(self._embedder(texts), self.head[:, :-1], self.head[:, -1])
        else:
            model = self._classifier.model
            logits = torch.empty(len(texts), model.config.num_labels)
            for chosen, ids, mask in self._classifier.batches(texts, 512):
                logits[chosen] = model(input_ids=ids, attention_mask=mask).logits.cpu()
        return {pole: logits.softmax(1)[:, i].tolist() for pole, i in self.columns.items()}


def train_head(embeddings: Tensor, labels: Sequence[int]) -> tuple[Tensor, float]:
    """A logistic head [classes, width + 1], and its cross-validated accuracy."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    # Unit-length embeddings have small entries, so the default penalty would blur every verdict.
    model = LogisticRegression(C=30, class_weight="balanced", max_iter=2000)
    accuracy = cross_val_score(model, embeddings.numpy(), labels, cv=5).mean()
    model.fit(embeddings.numpy(), labels)
    head = np.column_stack([model.coef_, model.intercept_])
    if len(head) == 1:
        head = np.concatenate([np.zeros_like(head), head])
    return torch.from_numpy(head).float(), float(accuracy)


class Perplexity(HubModel):
    def __init__(self, device: torch.device) -> None:
        super().__init__(PERPLEXITY_MODEL, transformers.AutoModelForCausalLM, device)
        # GPT-2 is most of a sweep's scoring time, and our linear maps are faster on a CPU.
        for block in self.model.transformer.h:
            for parent in (block.attn, block.mlp):
                for name, child in list(parent.named_children()):
                    if isinstance(child, transformers.Conv1D):
                        weight = child.weight.detach().T.contiguous()
                        setattr(parent, name, Linear(weight, child.bias.detach(), tuned=True))
        self.model.lm_head = Linear(self.model.lm_head.weight.detach(), None, tuned=True)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> list[float]:
        """Over all tokens but the first, which has no context. Shorter texts give NaN."""
        found = torch.empty(len(texts))
        for chosen, ids, mask in self.batches([text or " " for text in texts], 1024):
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            loss = F.cross_entropy(
                logits.flatten(0, 1), ids.roll(-1, 1).flatten(), reduction="none"
            )
            loss = loss.view_as(ids)[:, :-1] * mask[:, 1:]
            found[chosen] = (loss.sum(1) / mask[:, 1:].sum(1)).exp().cpu()
        return found.tolist()


class Panel:
    """All of a pack's judges, and GPT-2. Each model loads when it is first needed."""

    def __init__(self, attributes: Mapping[str, Any], device: torch.device) -> None:
        self.device = device
        self.judges = {
            name: Judge(attribute.judge, attribute.judge_head, device)
            for name, attribute in attributes.items()
            if attribute.judge is not None
        }

    @cached_property
    def perplexity(self) -> Perplexity:
        return Perplexity(self.device)

    def confidence(self, texts: Sequence[str]) -> dict[str, list[float]]:
        return {pole: v for judge in self.judges.values() for pole, v in judge(texts).items()}
