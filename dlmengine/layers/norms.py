"""Norms over the last axis."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.steering.op import is_fusable

_norm = torch.ops.dlmengine.norm.default


class RMSNorm(nn.Module):
    def __init__(self, weight: Tensor | None, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, epsilon

    def forward(self, x: Tensor) -> Tensor:
        if is_fusable(x):
            return _norm(x.contiguous(), self.weight, None, self.epsilon, False)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.epsilon)


class LayerNorm(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = weight, bias, epsilon

    def forward(self, x: Tensor) -> Tensor:
        if is_fusable(x):
            return _norm(x.contiguous(), self.weight, self.bias, self.epsilon, True)
        return torch.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)
