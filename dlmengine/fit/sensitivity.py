"""The sensitivity stage: Theorem 1's gain s and KL cost c, measured for each block of steps.

Each steered sample has an unsteered twin with the same prompt and seed, so their difference is the
steering's doing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dlmengine.engine import Engine, Request, Sample
from dlmengine.engine.tasks import Call, Task, batches
from dlmengine.progress import progress
from dlmengine.samplers.step import LOGITS_AT_ONCE
from dlmengine.steering import Pack
from dlmengine.steering.records import Sensitivity
from dlmengine.steering.schedule import Schedule

Score = Callable[[Sequence[Sample]], Sequence[float]]

# Halving the strength should halve the gain and quarter the KL, to within this share and the noise.
LINEAR_WITHIN = 0.2
HALVINGS = 2


class Outcome(NamedTuple):
    score: np.ndarray  # [samples]
    kl: np.ndarray  # [samples], in nats


class Twins:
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
        self.call = engine.core.call(seed=seed, pack=pack, keywords=sampling)
        self._done: dict[str, tuple[Sample, float]] = {}

    def run(
        self, steer: dict[str, float], rows: Sequence[tuple[int, Schedule]], score: Score
    ) -> Outcome:
        """`rows` has each sample's number and schedule."""
        keys = [repr((steer, row)) for row in rows]
        waiting = [
            (key, self.call.task(Request(self.prompts[i % len(self.prompts)], steer, schedule), i))
            for key, (i, schedule) in zip(keys, rows, strict=True)
            if key not in self._done
        ]
        tasks = [task for _, task in waiting]
        title = ", ".join(f"{pole}={strength:.3g}" for pole, strength in steer.items())
        with progress(f"Pairing {title or 'unsteered'}", len(tasks), "samples") as advance:
            for batch in batches(tasks, None, self.engine.device.type):
                found = generate_with_kl(self.engine, self.call, [tasks[i] for i in batch])
                self._done.update(zip((waiting[i][0] for i in batch), found, strict=True))
                advance(len(batch))
        samples, kl = zip(*(self._done[key] for key in keys), strict=True)
        return Outcome(np.array(score(samples)), np.array(kl))


@torch.inference_mode()
def generate_with_kl(
    engine: Engine, call: Call, tasks: Sequence[Task]
) -> list[tuple[Sample, float]]:
    """Each sample, and KL(steered ‖ unsteered) summed over the positions that it revealed.

    The predictions are tempered but not filtered, as top-k would make the KL infinite.
    """
    denoiser = engine.core.denoiser(call, tasks, eager=True)
    model, steering, temperature = (
        engine.core.model,
        denoiser.steering,
        call.sampling.temperature or 1,
    )
    kl = torch.zeros(len(tasks), dtype=torch.float64, device=engine.device)
    for shape in denoiser.shapes():
        stepper = denoiser.stepper
        before = stepper.view(shape)
        table_row = stepper.batch.table_row[: shape.rows]
        step = torch.minimum(before.step, stepper.batch.last_step[: shape.rows])[:, 0]
        if (
            steering is None
            or not (is_steered := steering.alpha[table_row, step].any((1, 2))).any()
        ):
            stepper.step(shape)
            continue
        plain = stepper.features(before, None)
        _, steered, revealed = stepper.step(shape)
        places = (revealed & is_steered[:, None]).nonzero()
        for part in places.split(max(LOGITS_AT_ONCE // model.spec.vocabulary, 1)):
            row, slot = part.T
            p, q = (
                (stepper.bar(model.head(features[row, slot]).double()) / temperature).log_softmax(1)
                for features in (steered, plain)
            )
            kl.index_add_(
                0, table_row[row], torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(1)
            )
    return list(zip(map(call.sample, tasks, denoiser.canvases()), kl.tolist(), strict=True))


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def scales_as(full: np.ndarray, half: np.ndarray, factor: float) -> bool:
    gap = full - factor * half
    return abs(gap.mean()) <= LINEAR_WITHIN * abs(full.mean()) + 2 * standard_error(gap)


def measure_sensitivity(
    twins: Twins, pole: str, score: Score, strength: float, blocks: int, samples: int
) -> tuple[Sensitivity, list[str]]:
    """Steer in one block at a time, at `strength` or the first half of it that proves linear."""
    alone = np.eye(blocks).tolist()
    baseline = twins.run({}, [(i, "uniform") for i in range(samples)], score).score

    # The check spreads its samples over the blocks; those at the strength kept are used again.
    spread = [(i, alone[i % blocks]) for i in range(samples)]
    warnings = []
    for halvings in range(HALVINGS + 1):
        full, half = (twins.run({pole: s}, spread, score) for s in (strength, strength / 2))
        gains = full.score - baseline, half.score - baseline
        if scales_as(*gains, factor=2) and scales_as(full.kl, half.kl, factor=4):
            break
        if halvings < HALVINGS:
            strength /= 2
    else:
        warnings.append(f"The response is not linear even at {strength:.3g}: s and c are rough.")

    by_block = [twins.run({pole: strength}, [(i, w) for i in range(samples)], score) for w in alone]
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
        sampler=twins.call.sampling.sampler,
    )
    if sum(measured.gain) < 2 * math.hypot(*measured.gain_error):
        warnings.append("The gain is within its noise: raise sensitivity_samples.")
    return measured, warnings
