"""The arguments of `Engine.logits` and `Engine.states`, checked and made into a pass."""

from typing import Any

import torch

from dlmengine.backbones.base import Backbone, noise_level
from dlmengine.errors import InputError
from dlmengine.layers.passes import Pass
from dlmengine.limits import MAX_LENGTH, whole_number
from dlmengine.tasks.text import Codec


def whole_pass(
    model: Backbone, codec: Codec, ids: Any, mask: Any, sigma: Any, block: int | None = None
) -> Pass:
    block = None if block is None else whole_number("block", block, 1, MAX_LENGTH)
    spec, texts = model.spec, [ids] if isinstance(ids, str) else ids
    if isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts):
        if mask is not None:
            raise InputError("attention_mask goes with token ids. Texts are padded for you.")
        ids, mask = codec.padded(texts)
    try:
        ids = torch.as_tensor(ids, device=model.device)
        real = None if mask is None else torch.as_tensor(mask, device=model.device).bool()
        if sigma is not None:
            sigma = torch.as_tensor(sigma, dtype=torch.float32, device=model.device).reshape(-1)
    except (TypeError, ValueError, RuntimeError) as failure:
        raise InputError(
            f"input_ids and attention_mask must be [B, L], and sigma numbers: {failure}"
        ) from None
    if ids.dim() != 2 or ids.is_floating_point() or ids.dtype == torch.bool or ids.numel() == 0:
        raise InputError(f"input_ids must be integers [B, L], not {ids.dtype} {list(ids.shape)}.")
    if ids.shape[1] > spec.max_length:
        raise InputError(f"{ids.shape[1]} tokens pass the model's limit of {spec.max_length}.")
    if ids.min() < 0 or ids.max() >= spec.vocabulary:
        raise InputError(f"Token ids run from 0 to {spec.vocabulary - 1}.")
    if real is not None and real.shape != ids.shape:
        raise InputError(f"attention_mask must be {list(ids.shape)}, not {list(real.shape)}.")
    if sigma is None:
        counted = torch.ones_like(ids) if real is None else real
        masks = ((ids == spec.mask_id) * counted).sum(1).float()
        sigma = noise_level(masks / counted.sum(1).clamp(min=1))
    if len(sigma) not in (1, len(ids)):
        raise InputError(f"sigma must be one number or {len(ids)}, not {len(sigma)}.")
    return model.whole(ids.long(), real, sigma, block)
