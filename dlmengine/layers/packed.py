"""A matrix in 32, 8 or 4 bits: packing it, and expanding it again, in plain torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FORMATS = {"int8": 8, "int4": 4}
FLOATS = 32  # the bits of a matrix that is laid out for the kernel, but not rounded
GROUP = 32  # neighbouring inputs that share a scale
PANEL = 32  # rows that the CPU kernel reads together
ROUNDED_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # on a CPU, few enough to stay in cache


def packed_bytes(rows: int, columns: int, bits: int) -> int:
    return -(-rows // PANEL) * PANEL * -(-columns // GROUP) * (GROUP * bits // 8 + 2)


class Arena:
    """Memory for a model's matrices on the CPU, end to end in large blocks.

    numpy asks Linux to put those on huge pages, from which weights stream about a third faster.
    What is never handed out is never touched, and so takes no memory.
    """

    LEAST, MOST, LINE = 2**22, 2**28, 64

    def __init__(self) -> None:
        self._free, self._block = np.empty(0, np.uint8), self.LEAST

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size + self.LINE:
            self._free = np.empty(max(size + self.LINE, self._block), np.uint8)
            self._block = min(4 * len(self._free), self.MOST)
        start = -self._free.ctypes.data % self.LINE
        own, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(own).view(dtype).view(shape)


@dataclass(frozen=True)
class Packed:
    """weight = (code - 2^(bits - 1)) * scale, laid out as csrc/matmul/product.h describes.

    Off the CPU a panel is one row, so that expanding reads memory in order.
    """

    codes: Tensor  # uint8 [panels, groups, bits, rows of a panel, 4]
    scales: Tensor | None  # bfloat16 [panels, groups, rows of a panel]; None for floats
    rows: int
    columns: int
    gated: int = 0  # if `gating` made it, its outputs

    @classmethod
    def of(
        cls, parts: Sequence[Tensor], bits: int, device: torch.device, arena: Arena | None = None
    ) -> Self:
        """Stack and round matrices of any dtype and device, with no float copy of the whole."""
        rows, columns = sum(map(len, parts)), parts[0].shape[1]
        height = PANEL if device.type == "cpu" else 1
        panels, groups = -(-rows // height), -(-columns // GROUP)
        empty = partial(torch.empty, device=device) if arena is None else arena.empty
        codes = empty(panels, groups, bits, height, 4, dtype=torch.uint8)
        scales = None if bits == FLOATS else empty(panels, groups, height, dtype=torch.bfloat16)
        step = max(ROUNDED_AT_ONCE.get(device.type, rows * columns) // (height * columns), 1)
        for n, slab in enumerate(_slabs(parts, step * height)):
            padding = (0, -columns % GROUP, 0, -len(slab) % height)
            slab = slab.to(device).float().contiguous()
            slab = F.pad(slab, padding) if any(padding) else slab
            code, here = slab.reshape(-1, height, groups, GROUP), slice(n * step, (n + 1) * step)
            if scales is not None:
                code, scale = _round(code, bits)
                scales[here] = scale.transpose(1, 2)
            codes.view(torch.int32)[here, ..., 0] = code.view(torch.int32).permute(0, 2, 3, 1)
        return cls(codes, scales, rows, columns)

    @classmethod
    def gating(
        cls, gate: Tensor, up: Tensor, bits: int, device: torch.device, arena: Arena | None = None
    ) -> Self:
        """Half a panel of each in turn, so that one product can multiply their outputs."""
        half = PANEL // 2
        filler = gate.new_zeros(-len(gate) % half, gate.shape[1])
        pairs = zip(gate.split(half), up.split(half), strict=True)
        parts = [part for pair in pairs for part in pair]
        parts[-1:] = filler, parts[-1], filler
        return replace(cls.of(parts, bits, device, arena), gated=len(gate))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The matrix in floats."""
        return self._floats((slice(None),), dtype).flatten(0, 1)[: self.rows]

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows `ids` in floats."""
        height = self.codes.shape[3]
        return self._floats((ids // height, ids % height), dtype)

    def split(self, size: int) -> Iterator["Packed"]:
        """Views of whole panels, each of about `size` weights at most."""
        height = self.codes.shape[3]
        step = max(size // (height * self.columns), 1)
        for first in range(0, len(self.codes), step):
            rows, here = min(step * height, self.rows - first * height), slice(first, first + step)
            scales = None if self.scales is None else self.scales[here]
            yield Packed(self.codes[here], scales, rows, self.columns)

    def _floats(self, at: tuple[slice | Tensor, ...], dtype: torch.dtype) -> Tensor:
        """`at` indexes the panels and their rows."""
        words = self.codes.view(torch.int32)[..., 0].permute(0, 3, 1, 2)[at].contiguous()
        if self.scales is None:
            return words.view(torch.float32).flatten(-2)[..., : self.columns].to(dtype)
        bits, codes = words.shape[-1], words.view(torch.uint8)
        if bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        scales = self.scales.transpose(1, 2)[at][..., None].to(dtype)
        weights = codes.to(dtype).sub_(2 ** (bits - 1)).mul_(scales)
        return weights.flatten(-2)[..., : self.columns]


def _slabs(parts: Sequence[Tensor], rows: int) -> Iterator[Tensor]:
    """`torch.cat(parts).split(rows)`, a slab at a time."""
    held: list[Tensor] = []
    for part in parts:
        while len(part):
            room = rows - sum(map(len, held))
            held.append(part[:room])
            part = part[room:]
            if len(held[-1]) == room:
                yield torch.cat(held) if held[1:] else held[0]
                held = []
    if held:
        yield torch.cat(held)


def _round(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The bytes and the scale of each group along the last axis."""
    if bits == 8:
        # -128 is left out: AVX2 moves the weights' signs to the inputs.
        lowest, highest = -127, 127
        scale = groups.abs().amax(-1, keepdim=True) / highest
    else:
        # The largest weight gets the code -8, whatever its sign, so that all 16 codes are used.
        lowest, highest = -8, 7
        top, bottom = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
        scale = torch.where(top > -bottom, top, bottom) / lowest
    scale = scale.bfloat16()
    code = (groups / torch.where(scale == 0, 1, scale).float()).round_().clamp_(lowest, highest)
    code = code.add_(2 ** (bits - 1))
    if bits == 4:
        code = code[..., : GROUP // 2].add(code[..., GROUP // 2 :], alpha=16)
    # By way of int32, from which torch converts in vectors.
    return code.int().to(torch.uint8), scale[..., 0]
