"""The pieces that the backbones are built from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.errors import LoadError
from dlmengine.layers.linear import Linear


class Context(NamedTuple):
    """What all blocks of one forward pass share."""

    keys: Tensor | None  # [B, 1, 1, L], false at padding
    rotation: Tensor | None = None  # [B or 1, L, 2, head size]: cosines, and signed sines
    modulation: Sequence[Tensor] = ()  # the DiT's adaLN outputs, each [B or 1, 1, d]


def key_mask(real: Tensor | None) -> Tensor | None:
    return None if real is None else real[:, None, None, :]


def pick(x: Tensor, at: Tensor | None) -> Tensor:
    """x[b, at[b]] for each row b, or all of x. A first axis of 1 serves every row."""
    if at is None:
        return x
    return x.expand(len(at), *x.shape[1:])[torch.arange(len(at), device=at.device)[:, None], at]


def frequencies(count: int, base: float, device: torch.device) -> Tensor:
    """From 1 down toward 1 / base, in float32 whatever the model's or torch's default dtype."""
    return 1 / base ** (torch.arange(count, dtype=torch.float32, device=device) / count)


def rotation(ids: Tensor, real: Tensor | None, rates: Tensor) -> Tensor:
    """Positions count real tokens only, so that padding on either side changes nothing."""
    positions = (torch.ones_like(ids[:1]) if real is None else real).cumsum(1) - 1
    angles = positions[..., None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], -1).unflatten(-1, (2, -1))


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    """Turn channel i of x [B, L, heads, D] with channel i + D/2, in float32."""
    swapped = x.roll(x.shape[-1] // 2, -1)
    return (x * turn[:, :, :1]).addcmul_(swapped, turn[:, :, 1:]).to(x.dtype)


class Attention(nn.Module):
    """Bidirectional attention, up to but not including the output projection.

    Q, K and V are one product, except in the last block, which needs few queries.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        heads: int,
        is_last: bool,
        tuned: bool,
    ) -> None:
        super().__init__()
        if len(weights[0]) % heads:
            raise LoadError(f"config.json: {heads} heads do not divide {len(weights[0])} channels.")
        self.heads, self.size = heads, len(weights[0]) // heads
        self.key_heads = len(weights[1]) // self.size

        def merged(part: slice) -> Linear:
            bias = torch.cat(list(biases[part])) if biases else None
            return Linear(torch.cat(list(weights[part])), bias, tuned)

        self.query = merged(slice(1)) if is_last else None
        self.project = merged(slice(1 if is_last else 0, 3))

    def forward(self, x: Tensor, context: Context, at: Tensor | None) -> Tensor:
        projected = self.project(x).unflatten(-1, (-1, self.size))  # [B, L, heads, D]
        turned, v = projected[:, :, : -self.key_heads], projected[:, :, -self.key_heads :]
        if context.rotation is not None:
            turned = rotate(turned, context.rotation)
        q, k = turned[:, :, : self.heads], turned[:, :, -self.key_heads :]
        if self.query is not None:
            q = self.query(pick(x, at)).unflatten(-1, (-1, self.size))
            if context.rotation is not None:
                q = rotate(q, pick(context.rotation, at))
        if self.key_heads != self.heads:
            # `enable_gqa` with a mask would send CUDA to its slow, unfused attention.
            k, v = (t.repeat_interleave(self.heads // self.key_heads, 2) for t in (k, v))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, context.keys).transpose(1, 2).flatten(2)
