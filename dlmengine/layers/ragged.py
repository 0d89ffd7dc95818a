"""The CPU's attention kernel, which pads nothing and reads the cache in place."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.errors import BuildError
from dlmengine.steering.op import ordered_linear

_attend = torch.ops.dlmengine.attend.default


class Layout(NamedTuple):
    """Which keys each query sees. A query has a place in the grid [lanes, length]."""

    lanes: int
    length: int
    places: Tensor | None = None  # [1, N], flattened; None if the queries fill the grid
    read: Tensor | None = None  # [lanes, keys]: where each key lies; None if they are in that order
    sees: Tensor | None = None  # [lanes, keys]: false at the keys that are hidden from all
    first: Tensor | None = None  # [lanes, length]: the first key that each query sees
    reach: Tensor | None = None  # [lanes, length]: one past its last


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, kernel: int = 0
) -> Tensor:
    """From q [N, heads, D], and k and v [any, key heads, D], to [N, heads · D], all in float32.

    `kernel` indexes `extension.attention_kernels()`.
    """
    tables = (None if table is None else table.contiguous() for table in layout[2:])
    return _attend(q, k, v, layout.lanes, layout.length, *tables, scale, kernel)


def attention_reference(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    """The same in float64, a query at a time. One that sees no key gets zeros."""
    lanes, length, places, read, sees, first, reach = layout
    read = torch.arange(len(k), device=k.device).view(lanes, -1) if read is None else read
    keys, mixed = torch.arange(read.shape[1], device=k.device), []
    for query, place in zip(
        q, range(len(q)) if places is None else places[0].tolist(), strict=True
    ):
        lane, at = divmod(place, length)
        is_seen = keys >= (0 if first is None else first[lane, at])
        is_seen &= keys < (math.inf if reach is None else reach[lane, at])
        own = read[lane, is_seen if sees is None else is_seen & sees[lane]]
        grouped = query.double().unflatten(0, (k.shape[1], -1))
        weights = (grouped @ k[own].double().permute(1, 2, 0) * scale).softmax(-1)
        mixed.append((weights @ v[own].double().transpose(0, 1)).flatten())
    return torch.stack(mixed)


def check_attention(kernel: int) -> None:
    """Raise unless a kernel's attention, and its unpacked product, agree with float64."""
    generator = torch.Generator().manual_seed(0)
    noise = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    q, (k, v) = noise(10, 6, 38), noise(2, 300, 2, 38)
    read = noise(300).argsort().view(2, 150)
    places, reach = noise(14).argsort()[None, :10].sort().values, read[:, :7] // 2
    layout = Layout(2, 7, places, read, noise(2, 150) > -1, reach - 140, reach)
    pairs = [
        (ragged_attention(q, k, v, layout, 0.2, kernel), attention_reference(q, k, v, layout, 0.2))
    ]
    for matrix in (k.flatten(1).T, noise(76, 300)):
        x = noise(13, 300) / 16
        pairs.append((ordered_linear(x, matrix, kernel), x.double() @ matrix.double().T))
    if not all((found - expected).abs().max() < 1e-4 for found, expected in pairs):
        raise BuildError(
            "The attention kernel disagrees with the reference. Do not trust this build: reinstall "
            "dlmengine, and report the output of `dlmengine doctor` if it happens again."
        )
