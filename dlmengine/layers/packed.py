"""A matrix in 8 or 4 bits: rounding it, and expanding it again, in plain torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

FORMATS = {"int8": 8, "int4": 4}
GROUP = 32  # neighbouring inputs that share a scale
PANEL = 32  # rows that the CPU kernel reads together
ROUNDED_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # on a CPU, few enough to stay in cache


def packed_bytes(rows: int, columns: int, bits: int) -> int:
    return -(-rows // PANEL) * PANEL * -(-columns // GROUP) * (GROUP * bits // 8 + 2)


@dataclass(frozen=True)
class Packed:
    """weight = (code - 2^(bits - 1)) * scale, laid out as csrc/matmul/product.h describes.

    Off the CPU a panel is one row, so that expanding reads memory in order.
    """

    codes: Tensor  # uint8 [panels, groups, bits, rows of a panel, 4]
    scales: Tensor  # bfloat16 [panels, groups, rows of a panel]
    rows: int
    columns: int

    @classmethod
    def of(cls, parts: Sequence[Tensor], bits: int, device: torch.device) -> Self:
        """Stack and round matrices of any dtype and device, with no float copy of the whole."""
        rows, columns = sum(map(len, parts)), parts[0].shape[1]
        height = PANEL if device.type == "cpu" else 1
        panels, groups = -(-rows // height), -(-columns // GROUP)
        codes = torch.empty(panels, groups, bits, height, 4, dtype=torch.uint8, device=device)
        scales = torch.empty(panels, groups, height, dtype=torch.bfloat16, device=device)
        step = max(ROUNDED_AT_ONCE.get(device.type, rows * columns) // (height * columns), 1)
        for n, slab in enumerate(_slabs(parts, step * height)):
            padding = (0, -columns % GROUP, 0, -len(slab) % height)
            slab = slab.to(device).float()
            slab = F.pad(slab, padding) if any(padding) else slab
            code, scale = _round(slab.reshape(-1, height, groups, GROUP), bits)
            here = slice(n * step, (n + 1) * step)
            codes.view(torch.int32)[here, ..., 0] = code.view(torch.int32).permute(0, 2, 3, 1)
            scales[here] = scale.transpose(1, 2)
        return cls(codes, scales, rows, columns)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The matrix in floats."""
        codes, scales = self.codes.permute(0, 3, 1, 2, 4), self.scales.transpose(1, 2)
        return self._floats(codes, scales, dtype).flatten(0, 1)[: self.rows]

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows `ids` in floats."""
        height = self.scales.shape[2]
        panel, row = ids // height, ids % height
        return self._floats(self.codes[panel, :, :, row], self.scales[panel, :, row], dtype)

    def split(self, size: int) -> Iterator["Packed"]:
        """Views of whole panels, each of about `size` weights at most."""
        height = self.scales.shape[2]
        step = max(size // (height * self.columns), 1)
        for first in range(0, len(self.codes), step):
            rows, here = min(step * height, self.rows - first * height), slice(first, first + step)
            yield Packed(self.codes[here], self.scales[here], rows, self.columns)

    def _floats(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        bits, codes, scales = codes.shape[-2], codes.flatten(-2), scales[..., None].to(dtype)
        if bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)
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
                yield torch.cat(held)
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
