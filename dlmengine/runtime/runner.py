"""What outlives a run: packs and graphs on the device. It sizes each run, and starts it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import torch

from dlmengine.backbones import Backbone
from dlmengine.loading.device import free_memory
from dlmengine.runtime.capture import Capturer
from dlmengine.runtime.graphs import Graphs
from dlmengine.runtime.rows import Row
from dlmengine.runtime.scheduler import BatchLimits, Scheduler, Taps
from dlmengine.runtime.slots import Slots, cache_bytes_per_token
from dlmengine.steering import Pack
from dlmengine.steering.resident import ResidentPack
from dlmengine.tasks.task import Task

# Without a batch size, this many rows or this many tokens run at once, whichever is less.
BATCH_ROWS = 64
BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}
HELD_PER_RUN = 8  # with an exact cache, a pass runs few of the tokens that its rows hold
PACKS_KEPT = 8
GRAPH_SETS_KEPT = 2

MakeCapturer = Callable[[torch.device], Capturer]


class Runner:
    """`probe` makes a task of one token, which runs unless the model itself is broken."""

    def __init__(
        self, model: Backbone, probe: Callable[[], Task], capturer: MakeCapturer | None = None
    ) -> None:
        self.model, self.capturer, self._probe = model, capturer, probe
        self.idle_graphs: deque[Graphs] = deque(maxlen=GRAPH_SETS_KEPT)
        self._lock = threading.Lock()
        self._resident = lru_cache(PACKS_KEPT)(partial(ResidentPack, device=model.device))

    def limits(
        self, count: int, longest: int, batch_size: int | None, is_cached: bool
    ) -> BatchLimits:
        """For `count` tasks, of which the largest has the size `longest`."""
        rows, device = min(count, batch_size or BATCH_ROWS), self.model.device
        if batch_size is not None:
            return BatchLimits(rows, rows * longest)
        is_exact = is_cached and self.model.spec.block is not None
        tokens = min(rows * longest, tokens_a_pass(device) * (HELD_PER_RUN if is_exact else 1))
        if is_cached:  # leave half of the free memory to the passes
            tokens = min(tokens, free_memory(device) // 2 // cache_bytes_per_token(self.model))
        return BatchLimits(rows, max(tokens, longest))

    def limits_for(self, tasks: Sequence[Task], batch_size: int | None = None) -> BatchLimits:
        longest = max((task.size for task in tasks), default=0)
        return self.limits(len(tasks), longest, batch_size, any(t.sampling.cache for t in tasks))

    @contextmanager
    def scheduler(
        self, pack: Pack | None, limits: BatchLimits, taps: Taps | None = None
    ) -> Iterator[Scheduler]:
        """An empty one, for rows that steer with `pack`. No two in use share a buffer."""
        resident = None if pack is None else self._resident(pack)
        if self.capturer is None or taps is not None:
            yield Scheduler(Slots(self.model, resident), limits, self.check_model, taps=taps)
            return
        with self._lock:
            graphs = next((g for g in self.idle_graphs if g.slots.resident is resident), None)
            if graphs is not None:
                self.idle_graphs.remove(graphs)
        graphs = graphs or Graphs(Slots(self.model, resident), self.capturer)
        try:
            yield Scheduler(graphs.slots, limits, self.check_model, graphs)
        finally:
            with self._lock:
                self.idle_graphs.append(graphs)

    def run(
        self, pack: Pack | None, rows: Iterable[Row], limits: BatchLimits, taps: Taps | None = None
    ) -> Iterator[list[Row]]:
        """`Scheduler.run`, for a caller that adds no rows of its own."""
        with self.scheduler(pack, limits, taps) as scheduler:
            yield from scheduler.run(rows)

    def finished(
        self, pack: Pack | None, tasks: Sequence[Task], batch_size: int | None = None
    ) -> Iterator[Row]:
        """Each task's row as it ends, well or not, with the task's index as its key."""
        rows = (Row(tasks[i], i) for i in longest_first(tasks))
        for ran in self.run(pack, rows, self.limits_for(tasks, batch_size)):
            yield from (row for row in ran if row.is_done)

    def check_model(self) -> None:
        """Run one small pass, and let whatever it raises through."""
        row = Row(self._probe())
        with self.scheduler(None, BatchLimits(1, row.size), Taps()) as scheduler:
            scheduler.add(row)
            scheduler.features(scheduler.admit()).cpu()


def tokens_a_pass(device: torch.device) -> int:
    """A laptop's GPU has no more memory than its CPU, and is as busy with so many tokens."""
    return BATCH_TOKENS.get(device.type, BATCH_TOKENS["cpu"])


def longest_first(tasks: Sequence[Task]) -> list[int]:
    """Their indices, in an order that leaves no long task to finish alone."""
    return sorted(range(len(tasks)), key=lambda i: -len(tasks[i].ids))
