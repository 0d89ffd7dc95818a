"""How an attribute's signal, in Cohen's d, is spread over features and noise levels (D.3, C.4)."""

import numpy as np
from numpy.typing import ArrayLike

from dlmengine.steering.optimal import Array


def cumulative_effect(d: ArrayLike, top: int = 50) -> Array:
    """The running sum of |d| over the `top` strongest features."""
    return np.sort(abs(np.asarray(d, float)))[::-1][:top].cumsum()


def effective_dimension(d: ArrayLike) -> float:
    """(Σ |d|)² / Σ d²: the number of equally strong features that are spread as widely."""
    size = abs(np.asarray(d, float))
    return float(size.sum() ** 2 / np.square(size).sum()) if size.any() else 0.0


def effect_by_noise(d_by_level: ArrayLike) -> Array:
    """The mean |d| at each noise level, given [levels, features]."""
    return abs(np.asarray(d_by_level, float)).mean(1)


def noise_variation(d_by_level: ArrayLike) -> Array:
    """Eq. 14 for each feature of [levels, features]: the deviation of its |d| over their mean."""
    size = abs(np.asarray(d_by_level, float))
    return size.std(0) / np.maximum(size.mean(0), 1e-300)
