"""Rows that only read the model: each pass gives them log-probabilities, and draws nothing."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.rows import Row
from dlmengine.runtime.slots import SPARE_SLOT, UNSTEERED, Slot
from dlmengine.samplers import Policy
from dlmengine.tasks.task import Task


class Query(NamedTuple):
    ids: list[int]
    at: list[int]  # the positions to predict
    clock: int | None = None  # the step of the row's schedule that steers it; None is unsteered


# It yields the queries of each pass, and is sent each one's log-probabilities [len(at), V].
Program = Generator[list[Query], list[Tensor], None]


class QueryRow(Row):
    """The queries of one pass may have `task.size` tokens in all, which the scheduler reserves."""

    def __init__(self, task: Task, key: Any, program: Program) -> None:
        self.task, self.key, self.codec = task, key, task.codec
        # It makes no move. The slots read the length of the schedule from it.
        self.policy = Policy(task.ids, task.seed, task.sampling, task.codec.spec, task.rules)
        self.lanes, self.size, self.passes, self.is_done, self.error = 1, task.size, 0, False, None
        self._program, self.queries = program, next(program)

    def query_lanes(self, slot: Slot) -> list[Lane]:
        lanes, spec = [], self.codec.spec
        for query in self.queries:
            ids, read = np.array(query.ids), np.maximum(np.array(query.at) - spec.shift, 0)
            row, step = (UNSTEERED, 0) if query.clock is None else (slot.number, query.clock)
            no_cache, time = np.full(len(ids), SPARE_SLOT), float(np.mean(ids == spec.mask_id))
            lanes.append(Lane(ids, np.arange(len(ids)), read, True, no_cache, row, step, time))
        return lanes

    def answer(self, logits: Tensor) -> None:
        """`logits` has the queries' positions end to end."""
        self.passes += 1
        answers = logits.log_softmax(1).split([len(query.at) for query in self.queries])
        try:
            self.queries = self._program.send(list(answers))
        except StopIteration:
            self.is_done = True
