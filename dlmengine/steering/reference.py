"""The edit in plain torch: what every kernel must equal."""

import torch
from torch import Tensor


def steer_reference(
    x: Tensor,
    alpha: Tensor,
    row: Tensor,
    step: Tensor,
    layer: int,
    delta: Tensor,
    w_enc: Tensor,
    b_enc: Tensor,
    w_dec: Tensor,
    clamp: bool,
    mask: Tensor | None = None,
    h: Tensor | None = None,
    scale: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """Return what the op leaves in `x` [B, L, d], by Eq. 3 with residual correction.

    `alpha` is [rows, steps, layers, attributes], `delta` [attributes, K], the weights [K, d].
    """
    rows, steps = alpha.shape[:2]
    in_table = (row >= 0) & (row < rows) & (step >= 0) & (step < steps)
    strengths = alpha[row.clamp(0, rows - 1), step.clamp(0, steps - 1), layer]
    shift = (strengths.to(precision) @ delta.to(precision))[:, None]  # [B, 1, K]
    edited = in_table[:, None] & (shift != 0).any(-1)
    if mask is not None:
        edited = edited & mask

    if clamp:
        scores = x.to(precision) @ w_enc.to(precision).T + b_enc if h is None else h.to(precision)
        before = scores.relu()
        shift = torch.maximum(shift, -before)  # relu(before + shift) - before, without cancelling
    change = shift @ w_dec.to(precision)
    if scale is not None:
        change = change * scale[..., None]
    return torch.where(edited[..., None], (x.to(precision) + change).to(x.dtype), x)
