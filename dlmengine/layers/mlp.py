"""The gated MLP of the Llama-like families."""

import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.layers.product import Gelu
from dlmengine.steering.op import is_fusable


def sigmoid(x: Tensor) -> Tensor:
    """On a CPU, torch's own rounds a tensor's last few values differently from the others."""
    return x.neg().exp_().add_(1).reciprocal_() if is_fusable(x) else x.sigmoid()


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x) if is_fusable(x) else F.silu(x)


class GatedMLP(nn.Module):
    """With no `up`, `gate` is a gated `Linear`, which does the work of both."""

    def __init__(
        self, gate: nn.Module, up: nn.Module | None, down: nn.Module, gelu: Gelu = None
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.gelu = gate, up, down, gelu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate = self.gate(x)
        if self.up is None:
            return self.down(gate, residual)
        gate = F.gelu(gate, approximate=self.gelu) if self.gelu else F.silu(gate, inplace=True)
        return self.down(gate.mul_(self.up(x)), residual)
