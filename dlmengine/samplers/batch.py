"""Rows and their plans as padded tensors: all the state that a step reads or writes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.backbones.base import noise_level
from dlmengine.samplers.plan import Plan, Row
from dlmengine.samplers.random import seed_key


class Shape(NamedTuple):
    """The sizes of one step. It works on the first `rows` rows."""

    rows: int
    length: int
    candidates: int
    is_padded: bool = True


class Batch(NamedTuple):
    """Rows are padded on the right, so a token's index is its unpadded position."""

    canvas: Tensor  # [B, L]
    generated: Tensor  # [B, L]: masked at the start
    opens: Tensor  # [B, L]
    key: Tensor  # [B, 1]: the hashed seed
    last_step: Tensor  # [B, 1]
    table_row: Tensor  # [B]: the row of the α table
    moves: Tensor  # [T, 3, B, 1]: step, count and visible length; a finished row has count 0
    clock: Tensor  # [T, 2, B, 1]: σ and dt / t
    tick: Tensor  # [1]: the move that is next
    is_broken: Tensor  # [B]: whether a logit was ever not finite

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


def make_batch(
    rows: Sequence[Row],
    plans: Sequence[Plan],
    order: Sequence[int],
    spec: Spec,
    shape: Shape,
    ticks: int,
) -> Batch:
    """Lay out the rows in the given order. Spare rows and ticks are idle."""
    canvas = np.full((shape.rows, shape.length), spec.pad_id, np.int64)
    opens = np.zeros_like(canvas)
    seeds, last_steps, table_rows = np.zeros((3, shape.rows, 1), np.int64)
    moves = np.zeros((ticks, 3, shape.rows, 1), np.int64)
    moves[:, 0], moves[:, 2] = -1, shape.length
    clock = np.ones((ticks, 2, shape.rows, 1))
    for b, index in enumerate(order):
        row, plan = rows[index], plans[index]
        canvas[b, : len(row.ids)], opens[b, : len(row.ids)] = row.ids, plan.opens
        seeds[b], last_steps[b], table_rows[b] = row.seed, row.steps - 1, index
        moves[: len(plan.moves), :, b, 0] = [(m.step, m.count, m.visible) for m in plan.moves]
        clock[: len(plan.moves), :, b, 0] = [(m.time, m.rate) for m in plan.moves]
    clock[:, 0] = noise_level(torch.from_numpy(clock[:, 0])).numpy()

    as_tensor = torch.from_numpy
    return Batch(
        canvas=as_tensor(canvas),
        generated=as_tensor(canvas == spec.mask_id),
        opens=as_tensor(opens),
        key=seed_key(as_tensor(seeds)),
        last_step=as_tensor(last_steps),
        table_row=as_tensor(table_rows[:, 0]),
        moves=as_tensor(moves),
        clock=as_tensor(clock),
        tick=as_tensor(np.zeros(1, np.int64)),
        is_broken=as_tensor(np.zeros(shape.rows, bool)),
    )


def shape_at(plans: Sequence[Plan], tick: int) -> Shape:
    """The least that holds the rows still running, which come first."""
    moves = [plan.moves[tick] for plan in plans if tick < len(plan.moves)]
    lengths = {move.visible for move in moves}
    return Shape(len(moves), max(lengths), max(m.candidates for m in moves), len(lengths) > 1)
