"""Reading each block's states as words, through the model's own head (C.2)."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmengine.backbones import Backbone
from dlmengine.backbones.base import noise_level
from dlmengine.engine import Engine
from dlmengine.errors import InputError, NumericError
from dlmengine.fit.dynamics import Trajectory
from dlmengine.samplers.batch import LOGITS_AT_ONCE, barred
from dlmengine.steering.optimal import Array


@torch.no_grad()
def logit_lens(engine: Engine, trajectories: Iterable[Trajectory]) -> Array:
    """[layers, snapshots]: how often a block's output names the token that a mask finally becomes.

    The whole head reads each block, with the noise level if it takes one: the paper's conditioned
    lens. A snapshot with no masks, such as the last, gives NaN.
    """
    if not engine.model.spec.has_mask:
        raise InputError(f"The lens reads masks, and {engine.identity.id} has no mask token.")
    hits, totals = zip(*(_agreement(engine.model, one) for one in trajectories), strict=True)
    return (torch.stack(hits).sum(0) / torch.stack(totals).sum(0)).numpy()


def _agreement(model: Backbone, trajectory: Trajectory) -> tuple[Tensor, Tensor]:
    """The matches [layers, snapshots], and the masks [snapshots]."""
    spec, canvases, device = model.spec, trajectory.canvases, model.device
    ids = pad_sequence(canvases, True, spec.pad_id).to(device)
    real = pad_sequence([torch.ones_like(c, dtype=torch.bool) for c in canvases], True).to(device)
    snapshot, position = ((ids == spec.mask_id) & real).nonzero().T
    source = (position - spec.shift).clamp(min=0)
    sigma = noise_level(torch.tensor(trajectory.times, device=device))

    hits = torch.zeros(spec.depth, len(ids), dtype=torch.int64, device=device)
    x, context = model.embed(model.whole(ids, real, sigma))
    for layer, block in enumerate(model.blocks):
        x = block(x, context)
        features = model.finish(x, context)[snapshot, source]
        if not features.isfinite().all():
            raise NumericError(f"The model's states are not finite in {model.dtype}.")
        parts = features.split(max(LOGITS_AT_ONCE // spec.vocabulary, 1))
        guess = torch.cat([barred(model.head(part), spec.barred_ids).argmax(1) for part in parts])
        hits[layer].index_add_(0, snapshot, (guess == ids[-1, position]).long())
    return hits.cpu().double(), snapshot.bincount(minlength=len(ids)).cpu()
