"""Linear maps in floats."""

import platform
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.layers.packed import Packed

Gelu = Literal["none", "tanh"] | None


def onednn_serves(weight: Tensor) -> bool:
    """oneDNN's own layout is faster than `F.linear` on x86, where it has kernels for the dtype."""
    if weight.device.type != "cpu" or platform.machine() not in ("x86_64", "AMD64"):
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    is_bfloat16 = weight.dtype == torch.bfloat16
    return weight.dtype == torch.float32 or (
        is_bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class Linear(nn.Module):
    """A linear map, with an optional GELU after it.

    `tuned=False` keeps to `F.linear`, for baselines. A `shared` weight is not repacked, since that
    would hold it twice.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        tuned: bool,
        gelu: Gelu = None,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self.onednn = tuned and onednn_serves(weight)
        if self.onednn and not shared:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def forward(self, x: Tensor) -> Tensor:
        if self.onednn:
            after = "gelu" if self.gelu else "none"
            linear = torch.ops.mkldnn._linear_pointwise.default
            return linear(x, self.weight, self.bias, after, [], self.gelu or "")
        y = F.linear(x, self.weight, self.bias)
        return F.gelu(y, approximate=self.gelu) if self.gelu else y


class Embedding(nn.Module):
    table: Tensor | Packed
    device: torch.device
    dtype: torch.dtype


class FloatEmbedding(Embedding):
    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table, self.device, self.dtype = table, table.device, table.dtype

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table)
