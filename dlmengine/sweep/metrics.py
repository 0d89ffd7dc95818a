"""The summary of scored texts over the samples of one condition (the paper's C.9)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.stats import bootstrap

from dlmengine.judges.text import distinct_bigrams, repetition

RESAMPLES = 1000


class Scored(BaseModel):
    text: str
    confidence: dict[str, float]  # by pole
    perplexity: float | None  # None for a text of one token


class Summary(BaseModel):
    samples: int
    confidence: dict[str, float]  # each pole's mean
    control: float  # the geometric mean over the target poles
    control_interval: tuple[float, float]
    arithmetic: float
    perplexity: float  # the median: one garbled sample would swamp a mean
    perplexity_interval: tuple[float, float]
    distinct: float
    repetition: float


class Gates(NamedTuple):
    most_perplexity: float
    least_distinct: float

    def passed_by(self, summary: Summary) -> bool:
        return summary.perplexity < self.most_perplexity and summary.distinct >= self.least_distinct


def interval(
    values: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]
) -> tuple[float, float]:
    """A 95% bootstrap interval. `statistic` reduces axis 1 of [resamples, samples, ...]."""
    low, high = bootstrap(
        (np.arange(len(values)),),
        lambda picks, axis: statistic(values[np.atleast_2d(picks)]).reshape(picks.shape[:-1]),
        n_resamples=RESAMPLES,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def summarize(samples: Sequence[Scored], targets: Sequence[str]) -> Summary:
    scores = np.array([[sample.confidence[pole] for pole in targets] for sample in samples])
    # A text too short to score counts as a very bad one.
    perplexities = np.array([sample.perplexity or 1e6 for sample in samples])

    def geometric(resampled: np.ndarray) -> np.ndarray:
        return resampled.mean(1).prod(-1) ** (1 / len(targets))

    return Summary(
        samples=len(samples),
        confidence={
            pole: float(np.mean([sample.confidence[pole] for sample in samples]))
            for pole in samples[0].confidence
        },
        control=float(geometric(scores[None])[0]),
        control_interval=interval(scores, geometric),
        arithmetic=float(scores.mean()),
        perplexity=float(np.median(perplexities)),
        perplexity_interval=interval(perplexities, lambda resampled: np.median(resampled, 1)),
        distinct=float(np.mean([distinct_bigrams(sample.text) for sample in samples])),
        repetition=float(np.mean([repetition(sample.text) for sample in samples])),
    )


def interference(steered: Summary, unsteered: Summary, others: Sequence[str]) -> float | None:
    """The mean shift in confidence over `others`, one pole for each attribute not steered (F.3)."""
    shifts = [abs(steered.confidence[pole] - unsteered.confidence[pole]) for pole in others]
    return float(np.mean(shifts)) if shifts else None
