"""Steering a model that someone else wrote, by wrapping the `forward` of its blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
from torch import nn

from dlmengine.errors import InputError
from dlmengine.steering.pack import Pack
from dlmengine.steering.records import sample_embedding

Blocks = nn.ModuleList | nn.Sequential | Sequence[nn.Module]
Edit = Callable[[Any, int], Any]  # takes a block's output and its number

# A pack of format 1 has no sample of its model's embedding, but could be made only for these.
FORMAT_1_MODEL_TYPES = {
    *("roberta", "mdlm", "llada", "dream", "llada2_moe", "sdar", "a2d-qwen3"),
    *("diffusion_gemma", "llama", "qwen2", "qwen3"),
}


def blocks_of(model: nn.Module | Blocks, width: int, deepest: int) -> list[nn.Module]:
    """The given blocks, or those of a transformers model, checked against a pack's shape."""
    if isinstance(model, nn.ModuleList | nn.Sequential | list | tuple):
        blocks = list(model)
    elif isinstance(model, nn.Module) and hasattr(getattr(model, "config", 0), "get_text_config"):
        blocks = _transformers_blocks(model, width)
    else:
        raise InputError(
            f"attach takes a transformers model, or a list of blocks such as model.layers, not a "
            f"{type(model).__name__}."
        )
    for block in blocks:
        if not isinstance(block, nn.Module) or isinstance(block, nn.ModuleList):
            raise InputError(f"A block must be a module to call, not a {type(block).__name__}.")
    if len(set(blocks)) < len(blocks):
        raise InputError("One block serves as several layers: call Steering in its loop instead.")
    if deepest >= len(blocks):
        raise InputError(
            f"The pack steers layer {deepest}, counted from 0, but there are {len(blocks)} blocks."
        )
    return blocks


def check_model(model: Any, pack: Pack) -> None:
    """Refuse a transformers model other than the pack's own. A list of blocks cannot be told."""
    if pack.model is None or not (
        hasattr(model, "get_input_embeddings") and hasattr(model, "config")
    ):
        return
    wanted, table = pack.model.embedding_sample, model.get_input_embeddings().weight
    if wanted is None:
        fits = model.config.model_type.lower() in FORMAT_1_MODEL_TYPES
    elif table.is_meta or table.dim() != 2 or not table.is_floating_point():
        return  # offloaded, sharded or quantised
    else:
        found = sample_embedding(table)
        # The tolerance is for rounding to another dtype.
        fits = len(found) == len(wanted) and np.allclose(found, wanted, rtol=2**-6, atol=1e-6)
    if not fits:
        raise InputError(
            f"{pack.name} was made for another model: {pack.model.id}, whose weights are not those "
            f"of this {type(model).__name__}. To try it anyway, use pack.for_any_model()."
        )


def _transformers_blocks(model: Any, width: int) -> list[nn.Module]:
    config = model.config.get_text_config()
    if (own := getattr(config, "hidden_size", width)) != width:
        raise InputError(f"The pack's vectors have width {width}, but the model's states {own}.")
    lists: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        is_outermost = not any(name.startswith(f"{outer}.") for outer in lists)
        if isinstance(module, nn.ModuleList) and is_outermost:
            lists[name] = module
    depth = getattr(config, "num_hidden_layers", None)
    fitting = [blocks for blocks in lists.values() if len(blocks) == depth]
    # An encoder-decoder's config gives the depth of one of its two stacks.
    if len(fitting) != 1 or model.config.is_encoder_decoder:
        choices = " or ".join(f"model.{name}" for name in lists) or "a list"
        raise InputError(f"Cannot tell which blocks to steer: give attach {choices}.")
    return list(fitting[0])


class _SteeredForward:
    """Shadows one block's `forward`. The modules, and so their parameters' names, stay."""

    def __init__(self, block: nn.Module, layer: int, edit: Edit) -> None:
        self.__wrapped__ = block.forward  # where `inspect.signature` looks
        self.shadowed = vars(block).get("forward")  # accelerate, for one, also sets it
        self.layer, self.edit, self.is_on = layer, edit, True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        output = self.__wrapped__(*arguments, **keywords)
        return self.edit(output, self.layer) if self.is_on else output

    def undo(self, block: nn.Module) -> None:
        """A wrapper that was put on later stays, and takes this one with it when it goes."""
        self.is_on = False
        while isinstance(top := vars(block).get("forward"), _SteeredForward) and not top.is_on:
            del block.forward
            if top.shadowed is not None:
                block.forward = top.shadowed


def wrap(blocks: dict[int, nn.Module], edit: Edit) -> ExitStack:
    undoing = ExitStack()
    for layer, block in blocks.items():
        block.forward = steered = _SteeredForward(block, layer, edit)
        undoing.callback(steered.undo, block)
    return undoing


class Prompt:
    """Where the prompt ends, in each pass of a causal model."""

    def __init__(self, length: int | None) -> None:
        self.length, self._is_generating = length, False

    def last_token(self, tokens: int) -> int:
        """Its place in a pass of so many tokens. A shorter pass comes after it, from a cache."""
        if self.length is None and self._is_generating:
            self.length = tokens  # the first pass reads the prompt
        length = self.length or tokens
        return length - 1 if tokens >= length else 0

    @contextmanager
    def following(self, model: Any) -> Iterator[None]:
        """Shadow `generate`, so that each call of it has its own prompt."""
        generate, shadowed = model.generate, vars(model).get("generate")

        @wraps(generate)
        def followed(*arguments: Any, **keywords: Any) -> Any:
            given, self.length, self._is_generating = self.length, None, True
            try:
                return generate(*arguments, **keywords)
            finally:
                self.length, self._is_generating = given, False

        model.generate = followed
        try:
            yield
        finally:
            if vars(model).get("generate") is followed:
                del model.generate
                if shadowed is not None:
                    model.generate = shadowed
