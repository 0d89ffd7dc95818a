"""Rotary position embeddings."""

import torch
from torch import Tensor

from dlmengine.steering.op import is_fusable

_rotate = torch.ops.dlmengine.rotate.default


def frequencies(count: int, base: float, device: torch.device) -> Tensor:
    """From 1 down toward 1 / base, in float32 whatever the model's or torch's default dtype."""
    return 1 / base ** (torch.arange(count, dtype=torch.float32, device=device) / count)


def rotation(positions: Tensor, rates: Tensor) -> Tensor:
    """[B, L, 2, head size]: cosines, and signed sines."""
    angles = positions[..., None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], -1).unflatten(-1, (2, -1))


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    """Turn channel i of x [B, L, heads, D] with channel i + D/2, in float32."""
    return _rotate(x, turn) if is_fusable(x) else plain_rotate(x, turn)


def plain_rotate(x: Tensor, turn: Tensor) -> Tensor:
    swapped = x.roll(x.shape[-1] // 2, -1)
    return (x * turn[:, :, :1]).addcmul_(swapped, turn[:, :, 1:]).to(x.dtype)
