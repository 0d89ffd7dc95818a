"""The gated MLP of the Llama-like families."""

import torch.nn.functional as F
from torch import Tensor, nn


class GatedMLP(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, gelu: bool = False) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.gelu = gate, up, down, gelu

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x)
        gate = F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate, inplace=True)
        return self.down(gate.mul_(self.up(x)))
