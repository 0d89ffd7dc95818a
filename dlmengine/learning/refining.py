"""Adding trained vectors to a pole of a fitted pack, which keeps its judge and its schedules."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.sae import SAE
from dlmengine.steering import Pack
from dlmengine.steering.schedule import recommended_for


def check_refinable(pack: Pack | None, pole: str) -> Pack:
    if pack is None or len(pack.attributes[pack.find(pole)[0]].poles) != 2 or pack.gate != "relu":
        raise InputError("refine takes a pack from `dlmengine fit`, under the relu gate.")
    return pack


def with_vectors(pack: Pack, pole: str, vectors: Tensor) -> Pack:
    """The recommended strength now also adds `vectors` [layers, d], and the other pole does not.

    Each is a feature that is never active. The op's clamp lets such a one rise, and not fall.
    """
    name, side = pack.find(pole)
    zeros, shift = torch.zeros(1, pack.width), (-1) ** side / recommended_for(pack, pole)
    saes = {n: SAE(zeros, zeros[:, 0], v[None], zeros[0]) for n, v in enumerate(vectors)}
    merged = pack.merge(Pack.from_features(saes, {"=added": {n: {0: shift} for n in saes}}))
    attributes = dict(merged.attributes)
    added, old = attributes.pop("=added"), attributes[name]
    delta = {n: own + old.delta.get(n, 0) for n, own in added.delta.items()}
    poles = list(old.poles)
    if fractions := poles[side].fractions:  # new layers follow the mean of the measured ones
        mean = np.mean(list(fractions.values()), 0).tolist()
        fractions = dict.fromkeys(saes, mean) | fractions
        poles[side] = poles[side].model_copy(update={"fractions": fractions})
    cohens_d = {n: old.cohens_d.get(n, own * 0) for n, own in delta.items() if old.cohens_d}
    attributes[name] = replace(old, poles=poles, delta=delta, cohens_d=cohens_d)
    return replace(merged, attributes=attributes)
