"""All of a row's denoising that can be known before the network runs.

A plan has one move for each forward pass. A step that would reveal nothing gets no move, which
leaves the law unchanged, so the rows of a batch may be at different steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dlmengine.backbones import Spec
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.samplers.settings import Sampling

LAST_TIME = 1e-5  # MDLM's and SEDD's ε
DREAM_LAST_TIME = 1e-3


@dataclass(frozen=True)
class Row:
    ids: list[int]  # the whole canvas, with a mask wherever a token is wanted
    seed: int
    steps: int


class Move(NamedTuple):
    step: int  # equal to the row's number of steps for noise removal
    count: int  # type: ignore[assignment]  # the most tokens that it reveals
    candidates: int  # the most positions that it chooses among
    visible: int  # how many positions the model is shown
    time: float
    rate: float = 0.0  # the analytic sampler's dt / t


class Plan(NamedTuple):
    opens: np.ndarray  # for each position, the first move that may reveal it
    moves: list[Move]
    widest: int  # bounds `candidates` for almost any seed, so that a new seed needs no new graph


def plan_row(row: Row, sampling: Sampling, spec: Spec) -> Plan:
    masks = np.flatnonzero(np.array(row.ids) == spec.mask_id)
    planner = {"ancestral": _ancestral, "analytic": _analytic, "confidence": _confidence}
    plan = planner[sampling.sampler](row, masks, sampling, spec)
    opens = np.zeros(len(row.ids), np.int64)
    opens[masks] = plan.opens
    return plan._replace(opens=opens)


def _ancestral(row: Row, masks: np.ndarray, sampling: Sampling, spec: Spec) -> Plan:
    """A mask survives to time t with probability t, whatever the logits: draw that time first."""
    is_dream = spec.family == "dream"
    dt = (1 - (DREAM_LAST_TIME if is_dream else LAST_TIME)) / row.steps
    key = seed_key(torch.tensor(row.seed, device="cpu"))
    times = uniform(key, Purpose.REVEAL, 0, torch.from_numpy(masks)).numpy()
    # Dream's last step reveals all that is left; the others leave it to noise removal.
    due = np.minimum(((1 - times) / dt).astype(np.int64), row.steps - is_dream)
    steps, opens, counts = np.unique(due, return_inverse=True, return_counts=True)
    moves = [
        Move(step, count, count, len(row.ids), 1 - step * dt)
        for step, count in zip(steps.tolist(), counts.tolist(), strict=True)
    ]
    mean = len(masks) * (1 / row.steps + DREAM_LAST_TIME)
    rarely_passed = min(math.ceil(mean + 6 * math.sqrt(mean) + 8), len(masks))
    return Plan(opens, moves, max(rarely_passed, int(counts.max())))


def _analytic(row: Row, masks: np.ndarray, sampling: Sampling, spec: Spec) -> Plan:
    """SEDD's reveals depend on its scores, so every step runs while masks remain."""
    dt, count = (1 - LAST_TIME) / row.steps, len(masks)
    moves = [
        Move(step, count, count, len(row.ids), 1 - step * dt, dt / (1 - step * dt))
        for step in range(row.steps + 1)
    ]
    return Plan(np.zeros(count, np.int64), moves, count)


def _confidence(row: Row, masks: np.ndarray, sampling: Sampling, spec: Spec) -> Plan:
    """Blocks of masks, left to right, each with its share of the steps."""
    total, block = len(masks), sampling.block or len(masks)
    closing = int(spec.frame is not None)
    given = np.flatnonzero(np.array(row.ids[: len(row.ids) - closing]) != spec.mask_id)
    reveal_counts = _dream_counts if spec.family == "dream" else _even_counts

    opens = np.zeros(total, np.int64)
    moves: list[Move] = []
    done = step = 0
    for end in [*range(block, total, block), total]:
        steps = row.steps * end // total - step
        if steps == 0:
            continue  # there are more blocks than steps, so this one joins the next
        visible = len(row.ids)
        if sampling.lookahead is not None:
            last_mask = masks[min(end + sampling.lookahead, total) - 1]
            visible = int(given.max(initial=last_mask)) + 1 + closing
        opens[done:end] = len(moves)
        for count in reveal_counts(end - done, steps):
            if count:
                moves.append(Move(step, count, end - done, visible, 1 - done / total))
            done, step = done + count, step + 1
    return Plan(opens, moves, max(move.candidates for move in moves))


def _even_counts(masks: int, steps: int) -> list[int]:
    return [masks // steps + (step < masks % steps) for step in range(steps)]


def _dream_counts(masks: int, steps: int) -> list[int]:
    """In float32 throughout, since the authors' rounding decides some of the counts."""
    times = torch.linspace(1, DREAM_LAST_TIME, steps + 1, dtype=torch.float32, device="cpu").numpy()
    counts = []
    for share in (1 - times[1:] / times[:-1])[:-1]:
        counts.append(int(np.float32(masks) * share))
        masks -= counts[-1]
    return [*counts, masks]
