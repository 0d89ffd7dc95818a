"""The gated MLP of the Llama-like families."""

import torch.nn.functional as F
from torch import Tensor, nn


class GatedMLP(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.down = gate, up, down

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x), inplace=True).mul_(self.up(x)))
