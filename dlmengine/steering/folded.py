"""The op in plain torch, for a device that has no kernel of ours."""

import torch
from torch import Tensor


def steer_folded_(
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
) -> None:
    """`steer_reference` in place, as two thin products in float32.

    It reads nothing back from the device, so a CUDA graph can hold it.
    """
    with torch.autocast(x.device.type, enabled=False):
        own_row, own_step = row.clamp(0, alpha.shape[0] - 1), step.clamp(0, alpha.shape[1] - 1)
        shift = (alpha[own_row, own_step, layer] @ delta)[:, None]  # [B, 1, K]
        is_edited = ((own_row == row) & (own_step == step))[:, None] & (shift != 0).any(-1)
        is_edited = is_edited if mask is None else is_edited & mask
        if clamp:
            scores = (x.float() @ w_enc.T).add_(b_enc) if h is None else h
            shift = torch.maximum(shift, -scores.relu())
        shift = shift if scale is None else shift * scale[..., None]
        x.add_(shift.where(is_edited[..., None], 0) @ w_dec)
