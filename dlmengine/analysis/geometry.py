"""How attributes' decoder rows lie to one another (Proposition 1, A.3), and across models (D.5)."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dlmengine.errors import InputError
from dlmengine.steering import Pack
from dlmengine.steering.optimal import Array


class Coupling(NamedTuple):
    """Two attributes at one layer. The last two are NaN if either has only shared features."""

    layer: int
    first: str
    second: str
    shared: int  # features that both shift
    realised: float  # |cos| between their edits, before the clamp
    disjoint: float  # the same without the shared features
    bound: float  # Proposition 1's limit on `disjoint`, whatever the strengths and the clamp


class Alignment(NamedTuple):
    """Over one attribute's features in one pack, the cosine of each one's best match in another."""

    attribute: str
    layers: tuple[int, int]
    mean: float
    best: float


def own_features(pack: Pack, attribute: str, layer: int) -> NDArray[np.bool_]:
    """Which of the layer's features the attribute shifts."""
    delta = pack.attributes[attribute].delta.get(layer)
    return np.zeros(len(pack.layers[layer].features), bool) if delta is None else delta.numpy() != 0


def feature_overlap(pack: Pack, layer: int) -> NDArray[np.int64]:
    """[attributes, attributes]: how many features both shift. The diagonal has each one's count."""
    own = np.array([own_features(pack, name, layer) for name in pack.attributes], np.int64)
    return own @ own.T


def decoder_cosines(first: ArrayLike, second: ArrayLike) -> Array:
    """[m, n], given rows [m, width] and [n, width]. A row of zeros is orthogonal to all."""
    a, b = (np.asarray(rows, float) for rows in (first, second))
    lengths = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return a @ b.T / np.maximum(lengths, 1e-300)


def interference_bound(first: ArrayLike, second: ArrayLike) -> float:
    """Eq. 7 for two sets of decoder rows. It is infinite if a set is linearly dependent."""
    a, b = (np.asarray(rows, float) for rows in (first, second))
    if any(np.linalg.matrix_rank(rows) < len(rows) for rows in (a, b)):
        return math.inf
    # √σ_min of a Gram matrix is σ_min of the rows themselves, which is better conditioned.
    return float(np.linalg.norm(a @ b.T, 2) / (np.linalg.norm(a, -2) * np.linalg.norm(b, -2)))


def couplings(pack: Pack) -> list[Coupling]:
    """One for each layer and each pair of the attributes that it steers."""
    found = []
    for layer, at in pack.layers.items():
        rows = at.w_dec.double().numpy()
        steered = [name for name in pack.attributes if own_features(pack, name, layer).any()]
        for first, second in combinations(steered, 2):
            a, b = (pack.attributes[name].delta[layer].numpy() for name in (first, second))
            only_a, only_b = (a != 0) & (b == 0), (b != 0) & (a == 0)
            disjoint = bound = math.nan
            if only_a.any() and only_b.any():
                disjoint = _coupling((a * only_a) @ rows, (b * only_b) @ rows)
                bound = interference_bound(rows[only_a], rows[only_b])
            shared, realised = int(((a != 0) & (b != 0)).sum()), _coupling(a @ rows, b @ rows)
            found.append(Coupling(layer, first, second, shared, realised, disjoint, bound))
    return found


def _coupling(first: Array, second: Array) -> float:
    return abs(decoder_cosines(first[None], second[None]).item())


def feature_alignment(first: Pack, second: Pack) -> list[Alignment]:
    """Eq. 18 for the attributes that two packs share. Their layers are paired in order of depth."""
    if first.width != second.width or len(first.layers) != len(second.layers):
        raise InputError(
            f"Alignment needs packs of one width and as many layers, but these have widths "
            f"{first.width} and {second.width}, and layers {list(first.layers)} and "
            f"{list(second.layers)}."
        )
    names = [name for name in first.attributes if name in second.attributes]
    if not names:
        raise InputError("Alignment needs packs that have an attribute of the same name.")
    found = []
    for name in names:
        for layers in zip(sorted(first.layers), sorted(second.layers), strict=True):
            a, b = (
                pack.layers[n].w_dec.numpy()[own_features(pack, name, n)]
                for pack, n in zip((first, second), layers, strict=True)
            )
            if len(a) and len(b):
                matches = decoder_cosines(a, b).max(1)
                found.append(Alignment(name, layers, float(matches.mean()), float(matches.max())))
    return found
