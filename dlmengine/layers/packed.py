"""A matrix in 32, 8 or 5 bits: packing it, and expanding it again in plain torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dlmengine.layers.hadamard import GROUP, padded, rotated, signs
from dlmengine.layers.passes import take
from dlmengine.steering.op import extension

# int4 spends on a fifth bit what other 4-bit formats spend on their groups' scales.
FORMATS = {"int8": 8, "int4": 5}
FLOATS = 32  # the bits of a matrix that is laid out for the kernel, but not rounded
PANEL = 32  # rows that the CPU kernel reads together
LEVELS = extension.levels  # the sizes of a 5-bit weight
ROUNDED_AT_ONCE = 2**17  # by each thread; few enough to stay in its cache

_pack, _lookup = torch.ops.dlmengine.pack_.default, torch.ops.dlmengine.lookup.default


def packed_bytes(rows: int, columns: int, bits: int) -> int:
    return (rows + -rows % PANEL) * (padded(columns) * bits // 8 + 8) + 4 * columns


class Arena:
    """Memory for a model's matrices on the CPU, end to end in large blocks.

    numpy asks Linux to put those on huge pages, from which weights stream about a third faster.
    What is never handed out is never touched, and so takes no memory.
    """

    LEAST, MOST, LINE = 2**22, 2**28, 64

    def __init__(self, first: np.ndarray | None = None) -> None:
        self._free = np.empty(0, np.uint8) if first is None else first
        self._block = self.LEAST

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size + -self._free.ctypes.data % self.LINE:
            self._free = np.empty(max(size + self.LINE, self._block), np.uint8)
            self._block = min(4 * len(self._free), self.MOST)
        start = -self._free.ctypes.data % self.LINE
        own, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(own).view(dtype).view(shape)


@dataclass(frozen=True)
class Packed:
    """weight = rotated(integers) * scale * gains, laid out as csrc/matmul/product.h describes.

    Off the CPU, the codes have the same shape but lie row by row, as torch's products want.
    """

    codes: Tensor  # uint8 [panels, groups, 2 * bits, PANEL, 4]
    scales: Tensor | None  # float32 [panels, 2, PANEL]: scales, and sums; None for floats
    gains: Tensor | None  # float32 [columns], by which inputs are multiplied; None for floats
    rows: int
    columns: int
    gated: int = 0  # if its rows are `interleaved`, its outputs

    @classmethod
    def empty(cls, rows: int, columns: int, bits: int, arena: Arena | None = None) -> Self:
        panels, groups = -(-rows // PANEL), padded(columns) // GROUP
        empty = partial(torch.empty, device="cpu") if arena is None else arena.empty
        codes = empty(panels, groups, 2 * bits, PANEL, 4, dtype=torch.uint8)
        scales = None if bits == FLOATS else empty(panels, 2, PANEL, dtype=torch.float32)
        gains = None if bits == FLOATS else empty(columns, dtype=torch.float32)
        return cls(codes, scales, gains, rows, columns)

    @classmethod
    def of(
        cls,
        parts: Sequence[Tensor],
        bits: int,
        arena: Arena | None = None,
        gains: Tensor | None = None,
        kernel: int = 0,
    ) -> Self:
        """Stack and round matrices of any dtype on the CPU, with no float copy of the whole.

        Where `gains` is small, the weights are kept the more exactly.
        """
        packed = cls.empty(sum(map(len, parts)), parts[0].shape[1], bits, arena)
        inverse = None
        if packed.gains is not None:
            packed.gains[:] = signs(packed.columns) * (1 if gains is None else gains.abs())
            inverse = 1 / packed.gains
        step = max(ROUNDED_AT_ONCE // (PANEL * packed.columns), 1) * torch.get_num_threads()
        for n, slab in enumerate(_slabs(parts, step * PANEL)):
            own = packed.part(n * step, len(slab))
            _pack(own.codes, own.scales, inverse, slab, kernel)
        return packed

    @property
    def bits(self) -> int:
        return self.codes.shape[2] // 2

    @property
    def tensors(self) -> list[Tensor]:
        return [t for t in (self.codes, self.scales, self.gains) if t is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def row_scales(self) -> Tensor:
        assert self.scales is not None
        return self.scales[:, 0].flatten()[: self.rows]

    def to(self, device: torch.device) -> Self:
        if device.type == "cpu":
            return self
        codes = self.codes.view(torch.int32).permute(0, 3, 1, 2, 4).contiguous().to(device)
        scales, gains = (None if t is None else t.to(device) for t in (self.scales, self.gains))
        return replace(
            self, codes=codes.permute(0, 2, 3, 1, 4).view(torch.uint8), scales=scales, gains=gains
        )

    def integers(self) -> Tensor:
        """The rotated rows in int8, with all of their padding."""
        return _integers(self._words.flatten(0, 1))

    def rotate(self, x: Tensor) -> Tensor:
        """Inputs in the basis of `integers`, in float32 at least."""
        assert self.gains is not None
        return rotated(x * self.gains)

    def rotate_back(self, rows: Tensor) -> Tensor:
        """The transpose of `rotate`."""
        assert self.gains is not None
        return rotated(rows)[..., : self.columns] * self.gains

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The matrix in floats."""
        scales = None if self.scales is None else self.row_scales
        return self._floats(self._words.flatten(0, 1)[: self.rows], scales, dtype)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows `ids` in floats."""
        if ids.is_cpu:
            own = self.codes, self.scales, self.gains, ids.contiguous().long()
            return _lookup(*own, self.rows, self.columns).to(dtype)
        at = ids // PANEL, ids % PANEL
        scales = None if self.scales is None else self.scales[:, 0][at]
        return self._floats(self._words[at], scales, dtype)

    def split(self, size: int) -> Iterator["Packed"]:
        """Views of whole panels, each of about `size` weights at most."""
        step = max(size // (PANEL * self.columns), 1)
        for first in range(0, len(self.codes), step):
            yield self.part(first, min(step * PANEL, self.rows - first * PANEL))

    def part(self, first_panel: int, rows: int) -> "Packed":
        here = slice(first_panel, first_panel - -rows // PANEL)
        scales = None if self.scales is None else self.scales[here]
        return Packed(self.codes[here], scales, self.gains, rows, self.columns)

    @property
    def _words(self) -> Tensor:
        """[panels, PANEL, groups, 2 * bits]"""
        return self.codes.view(torch.int32)[..., 0].permute(0, 3, 1, 2)

    def _floats(self, words: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        if scales is None:
            return words.contiguous().view(torch.float32).flatten(-2)[..., : self.columns].to(dtype)
        integers = _integers(words).to(torch.promote_types(dtype, torch.float32))
        return (self.rotate_back(integers) * scales[..., None]).to(dtype)


def interleaved(gate: Tensor, up: Tensor) -> list[Tensor]:
    """Half a panel of each in turn, so that one product can multiply their outputs."""
    half = PANEL // 2
    filler = gate.new_zeros(-len(gate) % half, gate.shape[1])
    parts = [part for pair in zip(gate.split(half), up.split(half), strict=True) for part in pair]
    parts[-1:] = filler, parts[-1], filler
    return parts


def _integers(words: Tensor) -> Tensor:
    """From [..., groups, 2 * bits] to [..., groups * GROUP]."""
    codes = words.contiguous().view(torch.int8)
    if words.shape[-1] == 16:
        return codes.flatten(-2)
    levels, bit = _tables(words.device)
    nibbles, signs = codes[..., :32], codes[..., 32:].unflatten(-1, (2, 1, 4))
    index = torch.cat([nibbles & 15, nibbles >> 4 & 15], -1) + (signs >> bit & 1).flatten(-3) * 16
    return take(levels, index.flatten(-2).int())


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    levels = [*LEVELS, *(-level for level in LEVELS)]
    small = partial(torch.tensor, dtype=torch.int8, device=device)
    return small(levels), small([[bit] for bit in range(8)])


def _slabs(parts: Sequence[Tensor], rows: int) -> Iterator[Tensor]:
    """`torch.cat(parts).split(rows)` in float32 on the CPU. Each slab overwrites the last."""
    rows = min(rows, sum(map(len, parts)))
    slab, filled = torch.empty(rows, parts[0].shape[1], dtype=torch.float32, device="cpu"), 0
    for part in parts:
        while count := min(len(part), rows - filled):
            slab[filled : filled + count] = part[:count]
            part, filled = part[count:], (filled + count) % rows
            if not filled:
                yield slab
    if filled:
        yield slab[:filled]
