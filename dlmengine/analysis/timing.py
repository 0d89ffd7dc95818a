"""When an attribute's features form during denoising (§3.3, D.1 and D.4).

A curve has a row for each snapshot: evenly spaced steps, from the first canvas to the last.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from dlmengine.steering.optimal import Array


def emergence(activations: ArrayLike) -> Array:
    """How far the mean of [snapshots, features] has moved from its start, with a peak of 1.

    Features that never move give zeros.
    """
    mean = np.asarray(activations, np.float64).mean(1)
    moved = abs(mean - mean[0])
    return moved / moved.max() if moved.any() else moved


def commitment_time(curve: ArrayLike, share: float) -> float:
    """The share of the trajectory at which an emergence curve first reaches `share`, or NaN."""
    values = np.asarray(curve, float)
    reached = np.flatnonzero(values >= share)
    if len(reached) == 0:
        return math.nan
    snapshot = int(reached[0])
    if snapshot == 0:
        return 0.0
    overshoot = (values[snapshot] - share) / (values[snapshot] - values[snapshot - 1])
    return float((snapshot - overshoot) / (len(values) - 1))


def masked_share(by_mask: ArrayLike) -> Array:
    """From mean activations [snapshots, 2] at masked and at revealed positions, the former's share.

    Above a half the features anticipate, and below it they react. NaN where neither fires.
    """
    masked, revealed = np.asarray(by_mask, float).T
    total = masked + revealed
    return masked / np.where(total > 0, total, np.nan)
