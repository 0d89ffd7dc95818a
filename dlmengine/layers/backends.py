"""Scaled dot-product attention, by a kernel that needs no planning for a new shape."""

import math

import torch
import torch.nn.functional as F
from torch import (
    Tensor,
    _scaled_dot_product_attention_math,
    _scaled_dot_product_efficient_attention,
    _scaled_dot_product_flash_attention,
)
from torch.backends import cuda

ALIGNMENT = 8  # of flash attention's heads, and of the rows of efficient attention's bias


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """All are [B, H, L, D]. `mask` broadcasts to [B, H, Lq, Lk], and is True at visible keys."""
    if q.is_cuda:
        return attend_without_cudnn(q, k, v, mask, scale)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def attend_without_cudnn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """torch's own order of kernels before it came to prefer cuDNN, which plans for every shape.

    They are called by name because `sdpa_kernel` switches them for the whole process: one thread
    would undo another's choice, and the host program's.
    """
    bias = None if mask is None else _bias(mask, q, k.shape[2])
    params = cuda.SDPAParams(q, k, v, bias, 0.0, False, False)
    if bias is None and q.shape[3] % ALIGNMENT == 0 and cuda.can_use_flash_attention(params):
        return _scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
    if cuda.can_use_efficient_attention(params):
        needs_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
        return _scaled_dot_product_efficient_attention(q, k, v, bias, needs_backward, scale=scale)[
            0
        ]
    return _scaled_dot_product_attention_math(q, k, v, bias, scale=scale)[0]


def _bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """The mask as a term of the scores, [B, H, Lq, Lk], with aligned rows."""
    padded = q.new_full((*mask.shape[:-1], keys + -keys % ALIGNMENT), -math.inf)
    return padded[..., :keys].masked_fill_(mask, 0).expand(*q.shape[:3], keys)
