"""Linear maps and embeddings, over a tensor or a packed matrix."""

import platform
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.layers.hadamard import padded
from dlmengine.layers.packed import FLOATS, Packed
from dlmengine.layers.product import (
    Gelu,
    Product,
    activated,
    check_once,
    has_integer_product,
    integer_product,
    kernel_product,
    plain_product,
)

EXPANDED_FOR_GRADIENT = 2**19  # weights; few enough to be used while they are still in cache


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
        weight: Tensor | Packed,
        bias: Tensor | None,
        tuned: bool,
        gelu: Gelu = None,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self.onednn = tuned and isinstance(weight, Tensor) and onednn_serves(weight)
        self.product: Product = _onednn_product if self.onednn else _float_product
        if self.onednn and not shared:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
        elif isinstance(weight, Packed):
            self.product = plain_product
            if tuned and weight.codes.is_cpu:
                check_once()
                self.product, bias = kernel_product, None if bias is None else bias.float()
            elif tuned and has_integer_product(weight.codes.device):
                self.product = integer_product
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        is_fused = residual is None or not residual.requires_grad
        if x.requires_grad:
            gated = self.weight.gated if isinstance(self.weight, Packed) else 0
            y = activated(_FrozenProduct.apply(x, self), self.gelu, gated)
        elif is_fused and self.product is kernel_product:
            return self.product(x, self.weight, self.bias, self.gelu, 0, residual)
        else:
            y = self.product(x, self.weight, self.bias, self.gelu)
        return y if residual is None else y.add_(residual)


class _FrozenProduct(torch.autograd.Function):
    """The product before its activation, with a gradient for the input alone.

    Packed weights are expanded a slab at a time, so there is never a float copy of the model.
    The kernel's rounding of the input counts as the identity.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        context.weight = replace(weight, gated=0) if isinstance(weight, Packed) else weight
        # Detached, since autograd forbids editing a view that a custom function returns.
        return linear.product(x, context.weight, linear.bias, None).detach()

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None]:
        weight = context.weight
        if isinstance(weight, Tensor):
            return dy @ (weight.to_dense() if weight.is_mkldnn else weight), None
        flat, slabs = dy.reshape(-1, weight.rows).float(), list(weight.split(EXPANDED_FOR_GRADIENT))
        is_rotated = weight.bits != FLOATS
        if is_rotated:
            flat = flat * weight.row_scales
        dx = flat.new_zeros(len(flat), padded(weight.columns) if is_rotated else weight.columns)
        for slab, part in zip(slabs, flat.split([slab.rows for slab in slabs], 1), strict=True):
            matrix = slab.integers()[: slab.rows] if is_rotated else slab.expand(torch.float32)
            dx.addmm_(part, matrix.float())
        dx = weight.rotate_back(dx) if is_rotated else dx
        return dx.reshape(*dy.shape[:-1], -1).to(dy.dtype), None


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: Gelu) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    return linear(x, weight, bias, "gelu" if gelu else "none", [], gelu or "")


def _float_product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: Gelu) -> Tensor:
    y = F.linear(x, weight, bias)
    return F.gelu(y, approximate=gelu) if gelu else y


class Embedding(nn.Module):
    def __init__(self, table: Tensor | Packed, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.device, self.dtype = table, device, dtype

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.table, Packed):
            return self.table.lookup(ids, self.dtype)
        return F.embedding(ids, self.table)
