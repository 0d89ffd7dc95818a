"""The sensitivity stage: Theorem 1's gain s and KL cost c, measured for each block of steps.

Each steered sample has an unsteered one with the same prompt and seed, so their difference is the
steering's doing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.engine import Engine
from dlmengine.io.progress import progress
from dlmengine.layers.devices import double
from dlmengine.runtime import Row
from dlmengine.runtime.scheduler import Taps
from dlmengine.samplers.batch import LOGITS_AT_ONCE, barred
from dlmengine.steering import Pack
from dlmengine.steering.records import Sensitivity
from dlmengine.steering.schedule import Schedule
from dlmengine.tasks.requests import Request, Sample
from dlmengine.tasks.task import Options, Task, make_task

Score = Callable[[Sequence[Sample]], Sequence[float]]

# Halving the strength should halve the gain and quarter the KL, to within this share and the noise.
LINEAR_WITHIN = 0.2
HALVINGS = 2


class Outcome(NamedTuple):
    score: np.ndarray  # [samples]
    kl: np.ndarray  # [samples], in nats


class PairedRuns:
    """Runs the same prompts and seeds under any steering, and remembers what it has run."""

    def __init__(
        self,
        engine: Engine,
        pack: Pack,
        prompts: Sequence[Any],
        sampling: dict[str, Any],
        seed: int,
    ) -> None:
        self.engine, self.prompts = engine, prompts
        self.options = engine.options(seed=seed, pack=pack, keywords=sampling)
        self._done: dict[str, tuple[Sample, float]] = {}

    def run(
        self, steer: dict[str, float], rows: Sequence[tuple[int, Schedule]], score: Score
    ) -> Outcome:
        """`rows` has each sample's number and schedule."""
        keys = [repr((steer, row)) for row in rows]
        waiting = [
            (
                key,
                make_task(
                    self.options, Request(self.prompts[i % len(self.prompts)], steer, schedule), i
                ),
            )
            for key, (i, schedule) in zip(keys, rows, strict=True)
            if key not in self._done
        ]
        tasks = [task for _, task in waiting]
        title = ", ".join(f"{pole}={strength:.3g}" for pole, strength in steer.items())
        with progress(f"Pairing {title or 'unsteered'}", len(tasks), "samples") as advance:
            for index, sample, spent in generate_with_kl(self.engine, self.options, tasks):
                self._done[waiting[index][0]] = sample, spent
                advance(1)
        samples, kl = zip(*(self._done[key] for key in keys), strict=True)
        return Outcome(np.array(score(samples)), np.array(kl))


def generate_with_kl(
    engine: Engine, options: Options, tasks: Sequence[Task]
) -> Iterator[tuple[int, Sample, float]]:
    """Each task's index and sample, and KL(steered ‖ unsteered) summed over what it revealed."""
    mask, kl = engine.model.spec.mask_id, [0.0] * len(tasks)
    compared: dict[Row, tuple[np.ndarray, Tensor, Tensor]] = {}

    def compare(row: Row, steered: Tensor, plain: Tensor) -> None:
        is_masked = row.policy.canvas[row.move.at] == mask
        compared[row] = row.move.at[is_masked], steered[is_masked], plain[is_masked]

    rows = (Row(task, index) for index, task in enumerate(tasks))
    limits = engine.runner.limits_for(tasks)
    for ran in engine.runner.run(options.pack, rows, limits, Taps(compare=compare)):
        for row in ran:
            row.check()
            if row in compared:
                masks, steered, plain = compared.pop(row)
                new = row.policy.canvas[masks] != mask
                kl[row.key] += _divergence(engine.model, row, steered[new], plain[new])
            if row.is_done:
                yield row.key, row.sample(), kl[row.key]


@torch.inference_mode()
def _divergence(model: Backbone, row: Row, steered: Tensor, plain: Tensor) -> float:
    """The predictions are tempered but not filtered, as top-k would make the KL infinite."""
    temperature, total = row.task.sampling.temperature or 1, 0.0
    for pair in torch.stack([steered, plain], 1).split(LOGITS_AT_ONCE // model.spec.vocabulary):
        if len(pair):
            logits = barred(double(model.head(pair.flatten(0, 1))), row.policy.barred)
            p, q = (logits / temperature).log_softmax(1).unflatten(0, (-1, 2)).unbind(1)
            total += float(torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum())
    return total


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def scales_as(full: np.ndarray, half: np.ndarray, factor: float) -> bool:
    gap = full - factor * half
    return abs(gap.mean()) <= LINEAR_WITHIN * abs(full.mean()) + 2 * standard_error(gap)


def measure_sensitivity(
    paired: PairedRuns, pole: str, score: Score, strength: float, blocks: int, samples: int
) -> tuple[Sensitivity, list[str]]:
    """Steer in one block at a time, at `strength` or the first half of it that proves linear."""
    alone = np.eye(blocks).tolist()
    baseline = paired.run({}, [(i, "uniform") for i in range(samples)], score).score

    # The check spreads its samples over the blocks; those at the strength kept are used again.
    spread = [(i, alone[i % blocks]) for i in range(samples)]
    warnings = []
    for halvings in range(HALVINGS + 1):
        full, half = (paired.run({pole: s}, spread, score) for s in (strength, strength / 2))
        gains = full.score - baseline, half.score - baseline
        if scales_as(*gains, factor=2) and scales_as(full.kl, half.kl, factor=4):
            break
        if halvings < HALVINGS:
            strength /= 2
    else:
        warnings.append(f"The response is not linear even at {strength:.3g}: s and c are rough.")

    by_block = [
        paired.run({pole: strength}, [(i, w) for i in range(samples)], score) for w in alone
    ]
    gain = [(outcome.score - baseline) / strength for outcome in by_block]
    cost = [2 * outcome.kl / strength**2 for outcome in by_block]  # KL = c α² / 2
    # A block in which nothing is revealed has no cost, and no gain either.
    least_cost = max(max(float(c.mean()) for c in cost) * 1e-6, 1e-30)
    measured = Sensitivity(
        gain=[float(g.mean()) for g in gain],
        gain_error=list(map(standard_error, gain)),
        cost=[max(float(c.mean()), least_cost) for c in cost],
        cost_error=list(map(standard_error, cost)),
        strength=strength,
        samples=samples,
        sampler=paired.options.sampling.sampler,
    )
    if sum(measured.gain) < 2 * math.hypot(*measured.gain_error):
        warnings.append("The gain is within its noise: raise sensitivity_samples.")
    return measured, warnings
