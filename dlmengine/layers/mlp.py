"""The gated MLP of the Llama-like families."""

import torch.nn.functional as F
from torch import Tensor, nn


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
