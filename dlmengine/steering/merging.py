"""The layers and attributes of two packs as those of one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.steering.building import Parts
from dlmengine.steering.records import DENSE, NEVER_CLAMPED, Feature, Layer


def merged(first: Parts, second: Parts, names: str) -> Parts:
    """An SAE's feature is held once. Vectors stay apart, as their ids only count them."""
    ids = [j for layer in first[0].values() for key, j in layer.features if key in DENSE]
    second = _renumbered(second[0], max(ids, default=-1) + 1), second[1]
    layers = {
        n: _joined([own[n] for own, _ in (first, second) if n in own], names)
        for n in sorted(first[0].keys() | second[0].keys())
    }

    def spread(values: dict[int, Tensor], own: dict[int, Layer]) -> dict[int, Tensor]:
        return {n: _respread(v, own[n].features, layers[n].features) for n, v in values.items()}

    attributes = {
        name: replace(a, delta=spread(a.delta, own), cohens_d=spread(a.cohens_d, own))
        for own, by_name in (first, second)
        for name, a in by_name.items()
    }
    return layers, attributes


def _renumbered(layers: dict[int, Layer], start: int) -> dict[int, Layer]:
    return {
        n: replace(layer, features=[(key, j + start * (key in DENSE)) for key, j in layer.features])
        for n, layer in layers.items()
    }


def _joined(layers: list[Layer], names: str) -> Layer:
    if len({layer.normalization for layer in layers}) > 1:
        raise InputError(f"{names} normalise one layer's states differently.")
    place = {f: i for i, f in enumerate(f for layer in layers for f in layer.features)}
    w_enc, b_enc, w_dec, threshold = (
        torch.cat([getattr(layer, part) for layer in layers])[list(place.values())]
        for part in ("w_enc", "b_enc", "w_dec", "threshold")
    )
    joined = Layer(list(place), w_enc, b_enc, w_dec, threshold, layers[0].normalization)
    b_enc[joined.dense_rows] = NEVER_CLAMPED
    return joined


def _respread(values: Tensor, old: Sequence[Feature], new: Sequence[Feature]) -> Tensor:
    by_feature = dict(zip(old, values.tolist(), strict=True))
    return values.new_tensor([by_feature.get(feature, 0.0) for feature in new])
