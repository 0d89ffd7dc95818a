"""A transformers model that the caller has loaded, as a backbone: for `learn` and `bench`."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dlmengine.backbones import Backbone, Spec
from dlmengine.backbones.config import listed
from dlmengine.backbones.llama_configs import CausalGeneration
from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.layers.linear import Embedding
from dlmengine.layers.passes import Pass, Tokens, take
from dlmengine.steering import Pack
from dlmengine.steering.attaching import blocks_of, wrap
from dlmengine.steering.records import ModelIdentity


def learn(
    model: Any,
    tokenizer: Any,
    pole: str | None = None,
    examples: Any = None,
    against: Any = None,
    *,
    instruction: str | None = None,
    method: str | None = None,
    chat: bool | None = None,
) -> Pack:
    """`Engine.learn` on a loaded transformers model, causal or masked, which it leaves as it was.

    `chat` says whether prompts go in the chat template. By default they do if there is one.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise InputError(f"learn takes a transformers model, not a {type(model).__name__}.")
    is_chat = bool(getattr(tokenizer, "chat_template", None)) if chat is None else chat
    identity = ModelIdentity(id=type(model).__name__, revision=None, fingerprint="")
    with _evaluating(model):
        engine = Engine(Hosted(model, spec_of(model, tokenizer)), identity, tokenizer, chat=is_chat)
        pack = engine.learn(pole, examples, against, instruction=instruction, method=method)
    return pack.for_any_model()


def spec_of(model: Any, tokenizer: Any) -> Spec:
    config = model.config.get_text_config()
    if model.get_output_embeddings() is None or config.is_encoder_decoder:
        raise InputError(
            f"learn needs a causal or a masked language model with its head, such as "
            f"AutoModelForCausalLM gives, not a {type(model).__name__}."
        )
    longest = min(getattr(config, "max_position_embeddings", 2**31), tokenizer.model_max_length)
    shape = config.hidden_size, config.num_hidden_layers, config.vocab_size, longest
    if model.can_generate():
        ends = listed(model.generation_config.eos_token_id, tokenizer.eos_token_id)
        start = ends[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        causal: dict[str, Any] = {"shift": 1, "noise": "none", "block": 1, "start_id": start}
        return Spec("causal", *shape, config.vocab_size, ends[0], ends, (), **causal)
    frame, mask = tuple(tokenizer.encode("")), tokenizer.mask_token_id
    if mask is None or len(frame) != 2:
        raise InputError("A masked model's tokenizer needs a mask, an opening and a closing token.")
    special = tuple(tokenizer.all_special_ids)
    return Spec("roberta", *shape, mask, tokenizer.pad_token_id, frame[1:], special, frame)


class Hosted(Backbone):
    """The taps run through `attach`'s wrapper. It returns logits, so its head does nothing."""

    def __init__(self, model: Any, spec: Spec) -> None:
        super().__init__()
        self.spec, self.host, self.head = spec, model, nn.Identity()
        self.blocks = nn.ModuleList(blocks_of(model, spec.width, 0))
        table = model.get_input_embeddings().weight.detach()
        self.embedding = Embedding(table, table.device, table.dtype)
        has_new_name = "cache" in inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if has_new_name else "past_key_values"
        if spec.noise == "none":
            own = model.generation_config.to_diff_dict()
            known = {key: own[key] for key in own.keys() & CausalGeneration.model_fields.keys()}
            found = CausalGeneration.model_validate(known).defaults(spec.vocabulary)
            self.defaults = {name: value for name, value in found.items() if value is not None}
        self._key_shapes = self._probed_key_shapes()

    def _probed_key_shapes(self) -> list[tuple[int, int]]:
        """A masked model has no cache."""
        from transformers import DynamicCache

        if self.spec.noise != "none":
            return []
        cache, token = DynamicCache(), torch.zeros(1, 1, dtype=torch.int64, device=self.device)
        with torch.no_grad():
            self.host(token, use_cache=True, **{self._cache_keyword: cache})
        return [(layer.keys.shape[1], layer.keys.shape[3]) for layer in cache.layers]

    @property
    def key_shapes(self) -> list[tuple[int, int]]:
        return self._key_shapes

    def forward(self, run: Pass) -> Tensor:
        tokens = run.shown

        def tapped(output: Any, layer: int) -> Any:
            if isinstance(output, tuple):
                return (tapped(output[0], layer), *output[1:])
            x = tokens.pack(output.to(self.device, copy=True))
            for tap in run.taps:
                tap(x, layer, tokens)
            return tokens.spread(x).to(output.device)

        with wrap(dict(enumerate(self.blocks)) if run.taps else {}, tapped):
            logits = self.host(tokens.spread(run.ids), **self._attention(run)).logits
        logits = tokens.pack(logits.to(self.device))
        return logits if run.wanted is None else run.wanted.pick(logits)

    def states(self, run: Pass, layers: Collection[int]) -> dict[int, Tensor]:
        found = {}

        def keep(x: Tensor, layer: int, tokens: Tokens) -> None:
            found[layer] = x

        self(run._replace(taps=[keep]))
        return {layer: found[layer] for layer in layers}

    def _attention(self, run: Pass) -> dict[str, Any]:
        """The keywords that tell transformers what each token sees."""
        tokens = run.shown
        if self.spec.noise != "none":
            return {"attention_mask": None if tokens.sees is None else tokens.sees[:, 0, 0].long()}
        positions = tokens.spread(tokens.positions).clamp(min=0)
        count = positions.shape[1] if run.cached is None else run.cached.read.shape[1]
        sees = torch.arange(count, device=self.device) <= positions[:, None, :, None]
        mask = torch.zeros_like(sees, dtype=self.dtype).masked_fill(
            ~sees, torch.finfo(self.dtype).min
        )
        cache = None if run.cached is None else _engines_cache(run)
        keywords = {"position_ids": positions, self._cache_keyword: cache}
        return keywords | {"attention_mask": mask, "use_cache": cache is not None}


def _engines_cache(run: Pass) -> Any:
    """A cache of transformers' that keeps its keys and values in the engine's pool."""
    from transformers import DynamicCache

    assert run.cached is not None
    pool, written, read = run.cached.cache, run.cached.written, run.cached.read

    def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        found = []
        for held, new in zip(pool.layers[layer], (keys, values), strict=True):
            packed = run.shown.pack(new.transpose(1, 2).to(held)).flatten(0, 1)
            found.append(take(held.index_copy_(0, written.flatten(), packed), read).to(new))
        return tuple(each.transpose(1, 2) for each in found)

    cache = DynamicCache()
    cache.update = update
    return cache


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
