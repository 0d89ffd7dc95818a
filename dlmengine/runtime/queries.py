"""Rows that only read the model: each pass gives them log-probabilities, and draws nothing."""

from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.layers.devices import Upload, download
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.rows import Row
from dlmengine.runtime.slots import SPARE_SLOT, UNSTEERED, Slot
from dlmengine.samplers import Policy
from dlmengine.samplers.batch import logits_in_chunks
from dlmengine.samplers.tokens import OPEN
from dlmengine.tasks.task import Task


class Query(NamedTuple):
    ids: list[int]
    at: list[int]  # the positions to predict
    clock: int | None = None  # the step of the row's schedule that steers it; None is unsteered
    labels: list[int] | None = None  # if given, the one token to score at each position


# It yields the queries of each pass, and is sent each one's log-probabilities on the CPU:
# [len(at), V], or [len(at)] for its labels.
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

    def answer(self, answers: list[Tensor]) -> None:
        self.passes += 1
        try:
            self.queries = self._program.send(answers)
        except StopIteration:
            self.is_done = True


def labels_of(rows: Sequence[QueryRow]) -> Upload:
    """Each position's token to score, and the positions at which every token is scored."""
    queries = [query for row in rows for query in row.queries]
    labels = np.concatenate([query.labels or [OPEN] * len(query.at) for query in queries])
    return Upload({"labels": labels.clip(0), "whole": np.flatnonzero(labels == OPEN)})


def answers(
    model: Backbone, rows: Sequence[QueryRow], features: Tensor, labels: Upload
) -> list[list[Tensor] | None]:
    """What each row is sent, after one read of the device. None if a logit is not finite."""
    parts = []
    for start, logits in logits_in_chunks(model, features):
        sent, stop, log_p = labels.on(logits.device), start + len(logits), logits.log_softmax(1)
        first, end = labels.arrays["whole"].searchsorted([start, stop])
        parts.append(logits.sum(1).isfinite())
        parts.append(log_p.gather(1, sent["labels"][start:stop, None])[:, 0])
        parts.append(log_p.index_select(0, sent["whole"][first:end] - start))
    home = download(parts)
    is_finite, labelled, whole = (torch.cat(home[n::3]) for n in range(3))

    queries = [query for row in rows for query in row.queries]
    wholes = iter(whole.split([len(query.at) for query in queries if not query.labels]))
    each = zip(queries, labelled.split([len(query.at) for query in queries]), strict=True)
    found = (own if query.labels else next(wholes) for query, own in each)
    by_row = [list(islice(found, len(row.queries))) for row in rows]
    finite = is_finite.split([sum(len(query.at) for query in row.queries) for row in rows])
    return [own if ok.all() else None for own, ok in zip(by_row, finite, strict=True)]
