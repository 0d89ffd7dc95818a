"""The statistics of feature selection (the paper's C.5.2)."""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

CANDIDATES = 300
SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Moments:
    """Each column's mean and squared deviations, in float64. Adding two merges them."""

    count: int = 0
    mean: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    squares: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        mean = values.mean(0)
        return cls(
            len(values), mean.cpu().double(), (values - mean).square_().sum(0).cpu().double()
        )

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap.square() * (self.count * other.count / count)
        return Moments(
            count, self.mean + gap * (other.count / count), self.squares + other.squares + between
        )

    @property
    def variance(self) -> Tensor:
        return self.squares / max(self.count - 1, 1)


def cohens_d(first: Moments, second: Moments) -> Tensor:
    """Eq. 16. A feature that never varies has none."""
    spread = ((first.variance + second.variance) / 2).sqrt()
    return torch.where(spread > 0, (first.mean - second.mean) / spread, 0.0)


def significant_features(d: Tensor, first: np.ndarray, second: np.ndarray) -> Tensor:
    """The ids, by falling |d|, of those candidates that pass Mann-Whitney with Bonferroni.

    `first` and `second` are [texts, features] of means: one text's tokens are not independent.
    """
    candidates = d.abs().argsort(descending=True, stable=True)[:CANDIDATES]
    candidates = candidates[d[candidates] != 0]
    if len(candidates) == 0:
        return candidates
    columns = candidates.numpy()
    p = mannwhitneyu(first[:, columns], second[:, columns], method="asymptotic").pvalue
    return candidates[torch.from_numpy(p < SIGNIFICANCE / len(candidates))]
