"""The dynamics stage: when the selected features grow during unsteered generation (C.6, Eq. 4)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import states_of
from dlmengine.io.progress import progress
from dlmengine.layers.batching import like_lengths
from dlmengine.runtime import Row
from dlmengine.runtime.runner import tokens_a_pass
from dlmengine.sae.model import normalize
from dlmengine.samplers.random import row_seed
from dlmengine.steering import Pack
from dlmengine.tasks.requests import Request, Sample
from dlmengine.tasks.task import Options, Task, make_task

CONFIDENT = 0.8
LEAST_CONFIDENT_SAMPLES = 10
SNAPSHOTS_PER_BLOCK = 4
SEED_OFFSET = 1


class Trajectory(NamedTuple):
    """What the model saw at evenly spaced steps, from the first canvas to the finished text."""

    sample: Sample
    canvases: list[Tensor]
    times: list[float]


class Activity(NamedTuple):
    """One layer's activations at the generated positions, summed where masked and where not."""

    sums: Tensor  # [samples, snapshots, 2, K]
    counts: Tensor  # [samples, snapshots, 2]


def trajectories(
    engine: Engine, options: Options, tasks: Sequence[Task], snapshots: int
) -> list[Trajectory]:
    """Snapshot i precedes tick ⌈i · ticks / (snapshots - 1)⌉, as `stretch` divides the clock."""
    rows = [Row(task, []) for task in tasks]

    def snapshot(row: Row) -> None:
        due, ids = snapshots, row.policy.canvas
        if not row.is_done:
            due = min(row.move.clock * (snapshots - 1) // row.policy.ticks + 1, snapshots - 1)
            ids = row.policy.shown(row.move)
        # A skipped step changes nothing, so its snapshot is the same as this one.
        row.key += [torch.tensor(ids)] * (due - len(row.key))

    for ran in chain(
        [rows], engine.runner.run(options.pack, rows, engine.runner.limits_for(tasks))
    ):
        for row in ran:
            row.check()
            snapshot(row)
    times = np.linspace(1, 0, snapshots).tolist()
    return [Trajectory(row.sample(), row.key, times) for row in rows]


def trajectories_in_batches(
    engine: Engine, options: Options, tasks: Sequence[Task], snapshots: int
) -> Iterator[tuple[list[int], list[Trajectory]]]:
    """A batch at a time, with the tasks' indices, since each holds many canvases."""
    for batch in like_lengths([task.size for task in tasks], tokens_a_pass(engine.device)):
        yield batch, trajectories(engine, options, [tasks[i] for i in batch], snapshots)


def track(
    engine: Engine, pack: Pack, settings: FitSettings
) -> tuple[list[Sample], dict[int, Activity]]:
    total, snapshots = settings.dynamics_samples, settings.blocks * SNAPSHOTS_PER_BLOCK + 1
    options = engine.options(seed=row_seed(settings.seed, SEED_OFFSET), keywords=settings.sampling)
    prompts, spec = settings.prompts, engine.model.spec
    tasks = [make_task(options, Request(prompts[i % len(prompts)]), i) for i in range(total)]
    block = None if spec.block is None else options.sampling.block
    samples: list[Sample] = []
    sums = {
        n: torch.zeros(total * snapshots * 2, len(at.features)) for n, at in pack.layers.items()
    }
    counts = torch.zeros(total * snapshots * 2)
    with progress("Tracking features", total, "samples") as advance:
        for batch, found in trajectories_in_batches(engine, options, tasks, snapshots):
            rows = [canvas for one in found for canvas in one.canvases]
            padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            given = torch.tensor([tasks[i].given for i in batch])
            ends = torch.tensor([len(tasks[i].ids) for i in batch])  # a last block may run past
            times = [time for one in found for time in one.times]
            for states in states_of(engine, rows, times, pack.layers, block):
                row, position = states.text.cpu(), states.position.cpu()
                is_generated = (position >= given[row // snapshots]) & (
                    position < ends[row // snapshots]
                )
                slot = (len(samples) * snapshots + row) * 2 + (
                    padded[row, position] != spec.mask_id
                )
                counts.index_add_(0, slot, is_generated.float())
                for n, x in states.by_layer.items():
                    at = pack.layers[n]
                    h = F.linear(normalize(x.cpu(), at.normalization)[0], at.w_enc, at.b_enc)
                    sums[n].index_add_(0, slot, h.relu() * is_generated[:, None])
            samples += [one.sample for one in found]
            advance(len(batch))
    shape = (total, snapshots, 2)
    return samples, {n: Activity(s.view(*shape, -1), counts.view(shape)) for n, s in sums.items()}


def block_fractions(curves: Tensor, blocks: int) -> list[float] | None:
    """Each block's share of the growth of `curves` [snapshots, features]; None if nothing grows."""
    edges = curves[:: (len(curves) - 1) // blocks]
    growth = edges.diff(dim=0).clamp(min=0).sum(1)
    return (growth / growth.sum()).tolist() if growth.sum() > 0 else None


def measure_dynamics(
    engine: Engine,
    pack: Pack,
    settings: FitSettings,
    judge: Callable[[Sequence[str]], Mapping[str, Sequence[float]]],
) -> tuple[dict[str, Tensor], dict[str, dict[str, object]]]:
    """Return curves for the report, and each pole's fractions and warnings.

    The curves are "{pole}.{layer}.mean" [snapshots, its features], and "{pole}.{layer}.by_mask"
    [snapshots, 2]: their mean at masked positions and at revealed ones, NaN where there are none.
    """
    samples, activity = track(engine, pack, settings)
    confidence = judge([sample.text or "" for sample in samples])
    curves: dict[str, Tensor] = {}
    poles: dict[str, dict[str, object]] = {}
    for name, attribute in pack.attributes.items():
        for sign, pole in zip((1, -1), attribute.poles, strict=True):
            bar = settings.attributes[name].confident.get(pole.name, CONFIDENT)
            scores, warnings = torch.tensor(confidence[pole.name]), []
            passed = int((scores >= bar).sum())
            kept = scores.argsort(descending=True)[: max(passed, LEAST_CONFIDENT_SAMPLES)]
            if passed < LEAST_CONFIDENT_SAMPLES:
                warnings.append(
                    f"Only {passed} of {len(samples)} unsteered samples reached a confidence of "
                    f"{bar}, so the adaptive schedule rests on the {len(kept)} most confident."
                )
            fractions = {}
            for n, delta in attribute.delta.items():
                sums = activity[n].sums[kept][..., delta * sign > 0].sum(0)
                counts = activity[n].counts[kept].sum(0)
                # Where a model writes block by block, the places yet to come count as inactive.
                mean = sums.sum(1) / counts.sum(1).max().clamp(min=1)
                curves[f"{pole.name}.{n}.mean"] = mean
                curves[f"{pole.name}.{n}.by_mask"] = sums.mean(2) / counts
                shares = block_fractions(mean, settings.blocks)
                if shares is None:
                    warnings.append(f"No feature grows at layer {n}, so adaptive is uniform there.")
                fractions[n] = shares or [1 / settings.blocks] * settings.blocks
            poles[pole.name] = {"fractions": fractions, "confident": passed, "warnings": warnings}
    return curves, poles
