"""Theorem 1 on measured, and so noisy, gains s and costs c: the best schedule, and its worth.

A schedule α spends KL Σ c α² / 2 and gains Σ s α. At equal KL it gains cos θ of the most possible,
where θ is its angle to s / c in the inner product weighted by c. Uniform's cos θ is 1 / ρ.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dlmengine.steering.records import Sensitivity

Array = NDArray[np.float64]
DRAWS = 4000


class Estimate(NamedTuple):
    value: float
    low: float  # a 95% interval
    high: float


def cosine(weights: ArrayLike, gain: ArrayLike, cost: ArrayLike) -> Array:
    """cos θ (Corollary 2) over the last axis. A gain below zero counts as none."""
    u = np.asarray(weights, float) * np.sqrt(cost)
    v = np.maximum(gain, 0) / np.sqrt(cost)
    lengths = np.linalg.norm(u, axis=-1) * np.linalg.norm(v, axis=-1)
    return (u * v).sum(-1) / np.maximum(lengths, 1e-300)


def optimal_weights(measured: Sensitivity) -> list[float]:
    """s / c with a peak of 1, drawn toward uniform by the share of its spread that is noise."""
    gain, cost = np.array(measured.gain), np.array(measured.cost)
    flat = gain.sum() / cost.sum()
    variance = np.square(measured.gain_error) + np.square(flat * np.array(measured.cost_error))
    spread = (np.square(gain - flat * cost) / np.maximum(variance, 1e-300)).sum()
    # With no real differences between blocks, `spread` averages one less than their number.
    trust = 1 - (len(gain) - 1) / spread if spread > len(gain) - 1 else 0.0
    weights = np.maximum(flat + trust * (gain / cost - flat), 0)
    return (weights / weights.max()).tolist() if weights.max() > 0 else [1.0] * len(gain)


def equal_cost_factor(weights: Sequence[float], cost: Sequence[float]) -> float:
    """By how much to raise a uniform strength for `weights` to spend the same KL."""
    return math.sqrt(sum(cost) / sum(c * w * w for c, w in zip(cost, weights, strict=True)))


def efficiency(weights: Sequence[float], measured: Sensitivity) -> Estimate:
    """cos θ of a schedule with one weight for each measured block.

    Redrawing the estimates within their errors gives a ball around s / √c that holds the truth 95%
    of the time, and the interval covers every direction through that ball. Noise widens θ on
    average, so the value is net of that.
    """
    gain, cost = np.array(measured.gain), np.array(measured.cost)
    noise = np.random.default_rng(0).standard_normal((2, DRAWS, len(gain)))
    drawn = (gain + noise[0] * measured.gain_error) * np.exp(noise[1] * measured.cost_error / cost)
    signal = max(float(np.linalg.norm(np.maximum(gain, 0) / np.sqrt(cost))), 1e-100)
    strayed = np.linalg.norm((drawn - gain) / np.sqrt(cost), axis=1) / signal
    radius = float(np.quantile(strayed, 0.95))
    margin = math.asin(radius) if radius < 1 else math.pi
    angle = math.acos(min(float(cosine(weights, gain, cost)), 1))
    sideways = float(np.square(strayed).mean()) * (1 - 1 / len(gain))
    net = math.sqrt(max(angle**2 - sideways, 0))
    # Whatever s is, a schedule does no worse than if all the gain lay in its weakest block.
    worst = float(cosine(weights, np.eye(len(gain)), cost).min())
    low = max(math.cos(min(angle + margin, math.pi)), worst)
    return Estimate(max(math.cos(net), low), low, math.cos(max(angle - margin, 0)))


def advantage(measured: Sensitivity) -> Estimate:
    """ρ (Eq. 6): the best schedule's gain over uniform's, at equal KL."""
    uniform = efficiency([1.0] * len(measured.gain), measured)
    return Estimate(1 / uniform.value, 1 / uniform.high, 1 / uniform.low)


def verdict(measured: Sensitivity) -> str:
    rho = advantage(measured)
    figure = f"ρ = {rho.value:.2f}, 95% interval {rho.low:.2f} to {rho.high:.2f}"
    if rho.low > 1:
        return (
            f"The best schedule gains about {rho.value - 1:.0%} more than a uniform one at equal "
            f"KL ({figure})."
        )
    return (
        f"No schedule is shown to beat a uniform one here, and none can gain more than "
        f"{rho.high - 1:.0%} ({figure})."
    )
