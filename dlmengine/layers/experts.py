"""A mixture of experts. Tokens are grouped by expert, so a pass reads each one once at most."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.errors import BuildError
from dlmengine.layers.devices import runs
from dlmengine.layers.linear import Linear
from dlmengine.layers.packed import Packed
from dlmengine.layers.product import Gelu, activated, kernel_product


def has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Off CUDA, torch's is only a loop. There it is one launch in bfloat16 on sm_90 and sm_100,
    and otherwise a loop in C++, which waits for the counts as ours does."""
    return device.type not in ("cpu", "mps") and runs(_try_grouped, device, dtype)


def _try_grouped(device: torch.device, dtype: torch.dtype) -> None:
    ones = torch.ones(2, 16, 16, dtype=dtype, device=device)
    F.grouped_mm(ones[0], ones.mT, offs=torch.tensor([8, 16], dtype=torch.int32, device=device))


class GroupedLinear(nn.Module):
    """`count` linear maps, stacked in whole panels. Each takes its own run of the tokens.

    If `gated`, each one's rows are `interleaved`.
    """

    def __init__(
        self,
        weight: Tensor | Packed,
        count: int,
        outputs: int,
        tuned: bool,
        gelu: Gelu,
        gated: bool,
    ) -> None:
        super().__init__()
        self.count, self.outputs, self.gelu = count, outputs, gelu
        self.gated = outputs * gated
        self.weight: Tensor | Packed
        if isinstance(weight, Packed):
            rows = weight.rows // count if gated else outputs
            self.weight = replace(weight, rows=rows, gated=self.gated)
            self.is_one_product = tuned and weight.codes.is_cpu
            parts = (weight.part(n * len(weight.codes) // count, rows) for n in range(count))
            self.maps = [Linear(replace(own, gated=self.gated), None, tuned, gelu) for own in parts]
        else:
            self.weight = weight.unflatten(0, (count, -1))
            is_aligned = weight.shape[1] % 8 == 0  # to 16 bytes
            self.is_one_product = (
                tuned and is_aligned and has_grouped_product(weight.device, weight.dtype)
            )
            self.maps = [Linear(own, None, tuned) for own in weight.chunk(count)]
            if self.maps[0].onednn:  # each then has a repacked copy
                self.weight = weight.new_empty(0)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        if x.requires_grad or not self.is_one_product:
            return self.one_by_one(x, counts)
        if isinstance(self.weight, Packed):
            return kernel_product(x, self.weight, None, self.gelu, counts=counts)
        ends = counts.cumsum(0, dtype=torch.int32)
        return self._finished(F.grouped_mm(x.contiguous(), self.weight.mT, offs=ends))

    def one_by_one(self, x: Tensor, counts: Tensor) -> Tensor:
        shares = zip(self.maps, x.split(counts.tolist()), strict=True)
        y = torch.cat([linear(own) for linear, own in shares if len(own)])
        return y if isinstance(self.weight, Packed) else self._finished(y)

    def _finished(self, y: Tensor) -> Tensor:
        return activated(y, self.gelu, self.gated)[:, : self.outputs]


class Route(NamedTuple):
    experts: Tensor  # [N, k]
    weights: Tensor  # [N, k], in float32


class Experts(nn.Module):
    def __init__(self, gated: GroupedLinear, down: GroupedLinear) -> None:
        super().__init__()
        self.gated, self.down = gated, down

    def forward(self, x: Tensor, route: Route) -> Tensor:
        chosen, (tokens, k) = route.experts.flatten(), route.experts.shape
        # `bincount` would wait for the device.
        counts = chosen.new_zeros(self.down.count).index_add_(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        inputs = x.flatten(0, -2).index_select(0, order // k)
        grouped = self.down(self.gated(inputs, counts), counts)
        # Put back and summed in a fixed order, which neither `index_add_` nor a product has.
        outputs = grouped.index_select(0, order.argsort()).view(tokens, k, -1)
        first, *others = (outputs.float() * route.weights[..., None]).unbind(1)
        return sum(others, first).to(x.dtype).view(x.shape)


def check_grouped(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the device's grouped product agrees with a loop over the experts."""
    noise = torch.randn(160, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    x, weight = (noise / 4).to(device, dtype).split([32, 128])
    maps = GroupedLinear(weight, 4, 16, tuned=True, gelu=None, gated=True)
    counts = torch.tensor([5, 0, 26, 1], device=device)
    if not torch.allclose(maps(x, counts), maps.one_by_one(x, counts), rtol=2**-6, atol=2**-8):
        raise BuildError(f"The grouped product on {device} disagrees with a loop over the experts.")
