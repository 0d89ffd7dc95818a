"""What every backbone shares: its description, and the loop over blocks that calls the taps."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dlmengine.errors import LoadError
from dlmengine.layers.attention import Attention
from dlmengine.layers.linear import Embedding
from dlmengine.layers.passes import Context, Pass, Tokens


@dataclass(frozen=True)
class Spec:
    family: str  # also the name of its recipe
    width: int
    depth: int
    vocabulary: int
    max_length: int
    mask_id: int  # with no mask token, `vocabulary`: it only marks a canvas's unwritten places
    pad_id: int
    end_ids: tuple[int, ...]  # the end of the text, then that of a chat turn if there is one
    barred_ids: tuple[int, ...]  # never generated
    frame: tuple[int, int] | None = None  # tokens that must open and close every input
    shift: int = 0  # the output at p - shift predicts token p
    is_timed: bool = False  # whether the network reads the noise level
    is_rotary: bool = False  # whether positions enter only through attention's scores
    noise: Literal["mask", "random", "none"] = "mask"  # what stands for a hidden token
    # Unless None, a token sees no block after its own. This is the default size of the blocks.
    block: int | None = None
    start_id: int | None = None  # stands for an empty prompt, where the model needs a token
    image_id: int | None = None  # holds an image's place, in a model that could read one
    has_experts: bool = False  # which the host picks in each pass, so that no graph can hold it

    def __post_init__(self) -> None:
        for token in (self.pad_id, *self.end_ids, *self.barred_ids):
            if not 0 <= token < self.vocabulary:
                raise LoadError(f"config.json: the special token {token} is not in the vocabulary.")

    @property
    def has_mask(self) -> bool:
        return self.noise == "mask"

    @property
    def fills_gaps(self) -> bool:
        """Whether a masked position anywhere in a text sees all the rest."""
        return self.block is None

    def noised(self, ids: Tensor, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """`ids` as the model is shown them while the `hidden` ones are unknown."""
        if self.noise == "random":
            drawn = torch.randint(self.vocabulary, ids.shape, generator=generator)
            return torch.where(hidden, drawn.to(ids.device), ids)
        return ids.masked_fill(hidden, self.mask_id) if self.has_mask else ids

    def positions(self, ids: Any, is_real: Any) -> Any:
        """Each token's, from 0, for arrays or tensors [B, L]. Padding has -1."""
        # RoBERTa knows its padding by the id, wherever that stands.
        counted = is_real & (ids != self.pad_id) if self.frame and not self.is_rotary else is_real
        return counted.cumsum(1) * counted - 1


def noise_level(time: Tensor) -> Tensor:
    """σ under MDLM's and SEDD's log-linear schedule, where `time` is about the share of masks."""
    return -torch.log1p(-0.999 * time)


class Backbone(nn.Module):
    """A subclass gives `embed`, `blocks`, `finish` and `head`, in the order that they run."""

    spec: Spec
    blocks: nn.ModuleList
    head: nn.Module  # from `finish`'s output to logits; affine, as guidance needs, given a mask
    defaults: Mapping[str, object] = MappingProxyType({})  # the checkpoint's own, over the recipe's
    embedding: Embedding
    unused_tensors: Container[str] = ()  # which a checkpoint may hold
    ties: Mapping[str, str] = MappingProxyType({})  # those that are copies, and their originals

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def key_shapes(self) -> list[tuple[int, int]]:
        """Each layer's key heads and their size: what a cache holds for a token."""
        return [(m.key_heads, m.size) for m in self.modules() if isinstance(m, Attention)]

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        raise NotImplementedError

    def finish(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def feedback(self, logits: Tensor) -> Tensor:
        """For a model that reads its last prediction: that as its next pass takes it, [N, d]."""
        raise NotImplementedError

    def whole(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        sigma: Tensor | None = None,
        block: int | None = None,
    ) -> Pass:
        """The plain pass over `ids` [B, L], where `real` is false at padding."""
        is_real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        sees = None if real is None else real[:, None, None, :]
        positions, reach = self.spec.positions(ids, is_real), None
        if size := block or self.spec.block:
            ends = (positions.clamp(min=0) // size + 1) * size
            reach = torch.searchsorted(is_real.cumsum(1), ends, right=True)
        return Pass(ids, Tokens(positions, sees, reach=reach), sigma)

    def forward(self, run: Pass) -> Tensor:
        """Return the head's input at the wanted tokens."""
        x, context = self.embed(run)
        for layer, block in enumerate(self.blocks):
            if run.wanted is not None and layer == self.spec.depth - 1:
                # Nothing reads the last block's other tokens, so it skips their queries and MLP.
                context = context._replace(queries=run.wanted)
            x = block(x, context)
            for tap in run.taps:
                tap(x, layer, context.queries)
        return self.finish(x, context)

    def states(self, run: Pass, layers: Collection[int]) -> dict[int, Tensor]:
        """The unsteered outputs of the given blocks. Later blocks are not run."""
        x, context = self.embed(run)
        found = {}
        for layer in range(max(layers, default=-1) + 1):
            x = self.blocks[layer](x, context)
            if layer in layers:
                found[layer] = x
        return found
