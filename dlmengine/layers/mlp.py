"""The gated MLP of the Llama-like families, and a mixture of such experts."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.steering.op import is_fusable


def sigmoid(x: Tensor) -> Tensor:
    """On a CPU, torch's own rounds a tensor's last few values differently from the others."""
    return x.neg().exp_().add_(1).reciprocal_() if is_fusable(x) else x.sigmoid()


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x) if is_fusable(x) else F.silu(x)


class GatedMLP(nn.Module):
    """With no `up`, `gate` is a gated `Linear`, which does the work of both."""

    def __init__(
        self, gate: nn.Module, up: nn.Module | None, down: nn.Module, gelu: bool = False
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.gelu = gate, up, down, gelu

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x)
        if self.up is None:
            return self.down(gate)
        gate = F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate, inplace=True)
        return self.down(gate.mul_(self.up(x)))


class Route(NamedTuple):
    experts: Tensor  # [N, k]
    weights: Tensor  # [N, k], in float32


class Experts(nn.Module):
    """Tokens are grouped by expert, so a pass reads each expert's weights once at most."""

    def __init__(self, mlps: Iterable[nn.Module]) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(mlps)

    def forward(self, x: Tensor, route: Route) -> Tensor:
        chosen, (tokens, k) = route.experts.flatten(), route.experts.shape
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=len(self.mlps))
        groups = x.flatten(0, -2).index_select(0, order // k).split(counts.tolist())
        grouped = torch.cat([mlp(g) for mlp, g in zip(self.mlps, groups, strict=True) if len(g)])
        # Put back and summed in a fixed order, which neither `index_add_` nor a product has.
        outputs = grouped.index_select(0, order.argsort()).view(tokens, k, -1)
        first, *others = (outputs.float() * route.weights[..., None]).unbind(1)
        return sum(others, first).to(x.dtype).view(x.shape)
