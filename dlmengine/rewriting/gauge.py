"""How far a text stands toward a pole, by the model's own unsteered states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from dlmengine.backbones import Backbone
from dlmengine.backbones.base import noise_level
from dlmengine.layers.batching import like_lengths
from dlmengine.steering import Pack
from dlmengine.steering.schedule import SteeringSpec

TOKENS_AT_ONCE = 1024


class Gauge:
    """It sums the states along the steering's direction. Only differences mean anything."""

    def __init__(self, model: Backbone, pack: Pack, specs: Sequence[SteeringSpec]) -> None:
        attributes = list(pack.attributes.values())
        self.model, self.directions = model, {}
        for n, layer in pack.layers.items():
            shifts = [
                float(spec.alpha[0, 0]) * delta
                for spec in specs
                if (delta := attributes[spec.attribute].delta.get(n)) is not None
            ]
            if shifts:
                self.directions[n] = (torch.stack(shifts).sum(0) @ layer.w_dec).to(model.device)

    def __call__(self, texts: Sequence[tuple[int, ...]]) -> np.ndarray:
        model, rows = self.model, list(dict.fromkeys(texts))
        found: dict[tuple[int, ...], float] = {}
        for chosen in like_lengths([len(row) for row in rows], TOKENS_AT_ONCE):
            some = [torch.tensor(rows[i], device=model.device) for i in chosen]
            ids = pad_sequence(some, True, model.spec.pad_id)
            real = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in some], True)
            sigma = noise_level((ids == model.spec.mask_id).sum(1) / real.sum(1))
            states = model.states(model.whole(ids, real, sigma), self.directions)
            along = torch.stack([x.float() @ self.directions[n] for n, x in states.items()]).sum(0)
            # Position 0 may be an attention sink, whose size would drown the rest.
            sums = (along * real)[:, 1:].sum(1).tolist()
            found |= {rows[i]: total for i, total in zip(chosen, sums, strict=True)}
        return np.array([found[text] for text in texts])
