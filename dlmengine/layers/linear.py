"""Linear maps and embeddings, over a tensor or a packed matrix."""

import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.layers.packed import Packed
from dlmengine.layers.product import Gelu, activated, check_once, kernel_product, plain_product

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
        self.product: Callable[..., Tensor] = _onednn_product if self.onednn else _float_product
        if self.onednn and not shared:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
        elif isinstance(weight, Packed):
            self.product = plain_product
            if tuned and weight.codes.is_cpu:
                check_once()
                self.product, bias = kernel_product, None if bias is None else bias.float()
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return self.product(x, self.weight, self.bias, self.gelu)
        gated = self.weight.gated if isinstance(self.weight, Packed) else 0
        return activated(_FrozenProduct.apply(x, self), self.gelu, gated)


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
        dx = flat.new_zeros(len(flat), weight.columns)
        for slab, part in zip(slabs, flat.split([slab.rows for slab in slabs], 1), strict=True):
            dx.addmm_(part, slab.expand(torch.float32))
        return dx.view(*dy.shape[:-1], -1).to(dy.dtype), None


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
