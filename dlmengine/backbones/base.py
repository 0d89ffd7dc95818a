"""What every backbone shares: its description, and the loop over blocks that calls the op."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dlmengine.backbones.layers import Context, pick
from dlmengine.errors import LoadError
from dlmengine.steering import Steering


@dataclass(frozen=True)
class Spec:
    family: str  # also the name of its recipe
    width: int
    depth: int
    vocabulary: int
    max_length: int
    mask_id: int
    pad_id: int
    end_ids: tuple[int, ...]  # the end of the text, then that of a chat turn if there is one
    barred_ids: tuple[int, ...]  # never generated
    frame: tuple[int, int] | None = None  # tokens that must open and close every input
    shift: int = 0  # the output at p - shift predicts token p
    is_timed: bool = False  # whether the network reads the noise level
    is_rotary: bool = False  # whether positions enter only through attention's scores

    def __post_init__(self) -> None:
        for token in (self.pad_id, *self.end_ids, *self.barred_ids):
            if not 0 <= token < self.vocabulary:
                raise LoadError(f"config.json: the special token {token} is not in the vocabulary.")


class Edit(NamedTuple):
    """How one forward pass is steered. `row` and `step` [B] find each row's α in the table."""

    steering: Steering
    row: Tensor
    step: Tensor
    mask: Tensor | None


def noise_level(time: Tensor) -> Tensor:
    """σ under MDLM's and SEDD's log-linear schedule, where `time` is about the share of masks."""
    return -torch.log1p(-0.999 * time)


class Backbone(nn.Module):
    """A subclass gives `embed`, `blocks`, `finish` and `head`, in the order that they run."""

    spec: Spec
    blocks: nn.ModuleList
    head: nn.Module  # affine, from `finish`'s output to logits
    embedding: Tensor
    unused_tensors: Collection[str] = ()  # which a checkpoint may hold

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def embed(
        self, ids: Tensor, real: Tensor | None, sigma: Tensor | None
    ) -> tuple[Tensor, Context]:
        raise NotImplementedError

    def finish(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        sigma: Tensor | None = None,
        at: Tensor | None = None,
        edit: Edit | None = None,
    ) -> Tensor:
        """Return the head's input: [B, L, d], or [B, C, d] for the positions `at` [B, C].

        `real` [B, L] is false at padding.
        """
        x, context = self.embed(ids, real, sigma)
        for layer, block in enumerate(self.blocks):
            # Nothing reads the last block's other positions, so it skips their queries and MLP.
            only = at if layer == self.spec.depth - 1 else None
            x = block(x, context, only)
            if edit is not None:
                mask = None if edit.mask is None else pick(edit.mask, only)
                edit.steering._edit(x, layer, edit.row, edit.step, mask)
        return self.finish(x, context)

    def states(
        self, ids: Tensor, real: Tensor | None, sigma: Tensor | None, layers: Collection[int]
    ) -> dict[int, Tensor]:
        """The unsteered outputs of the given blocks. Later blocks are not run."""
        x, context = self.embed(ids, real, sigma)
        found = {}
        for layer in range(max(layers, default=-1) + 1):
            x = self.blocks[layer](x, context, None)
            if layer in layers:
                found[layer] = x
        return found
