"""One scheduler on a thread of its own, which any other thread may hand rows to."""

import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from dlmengine.engine.core import Core
from dlmengine.engine.requests import Request
from dlmengine.errors import Error
from dlmengine.runtime import Room, Row, Scheduler
from dlmengine.steering import Pack

logger = logging.getLogger(__name__)

# Called on the worker's thread after each pass of its row, the last and a failed one included.
Watch = Callable[[Any], None]


class FaultError(Error):
    """A failure that is not the request's doing. The log has its cause."""


class Worker:
    def __init__(self, core: Core, pack: Pack | None, room: Room) -> None:
        self.core, self.pack, self.room = core, pack, room
        self.passes = self.running = self.waiting = 0
        self._is_broken = False  # for good, as after a device's fault: every row then fails
        self._orders: SimpleQueue[Callable[[Scheduler], None] | None] = SimpleQueue()
        self._watches: dict[Row, Watch] = {}
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def is_well(self) -> bool:
        return self._thread.is_alive() and not self._is_broken

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop after the present pass. Rows that are not done are dropped."""
        self._orders.put(None)
        self._thread.join()

    def add(self, rows: Sequence[Row], watch: Watch) -> None:
        """They join at the next pass that has room."""
        self._orders.put(partial(self._add, rows, watch))

    def abort(self, rows: Sequence[Row]) -> None:
        self._orders.put(partial(self._abort, rows))

    def _run(self) -> None:
        with self.core.scheduler(self.pack, self.room) as scheduler:
            while self._take_orders(scheduler):
                try:
                    ran: Sequence[Row] = scheduler.step()
                except Exception as failure:
                    ran = self._step_apart(scheduler, failure)
                self.passes += bool(ran)
                self._count(scheduler)
                for row in ran:
                    self._tell(row, scheduler)

    def _take_orders(self, scheduler: Scheduler) -> bool:
        """Sleep while there is nothing to run. False: it is time to stop."""
        while not scheduler or not self._orders.empty():
            if not scheduler:  # one shortage of memory must not shrink the batch for good
                scheduler.budget = self.room.tokens
            if (order := self._orders.get()) is None:
                return False
            order(scheduler)
            self._count(scheduler)
        return True

    def _count(self, scheduler: Scheduler) -> None:
        self.running, self.waiting = len(scheduler.running), len(scheduler.waiting)

    def _add(self, rows: Sequence[Row], watch: Watch, scheduler: Scheduler) -> None:
        for row in rows:
            self._watches[row] = watch
            if not self._tried(partial(scheduler.add, row), row, scheduler):
                self._tell(row, scheduler)

    def _abort(self, rows: Sequence[Row], scheduler: Scheduler) -> None:
        for row in rows:
            if self._watches.pop(row, None):
                scheduler.abort(row)

    def _tell(self, row: Row, scheduler: Scheduler) -> None:
        watch = self._watches[row]
        if not self._tried(partial(watch, row), row, scheduler):
            watch(row)  # now of its failure
        if row.is_done:
            del self._watches[row]

    def _step_apart(self, scheduler: Scheduler, cause: Exception) -> list[Row]:
        """After a pass has raised: run each row alone, so that only the one to blame fails."""

        def run_alone(row: Row) -> None:
            scheduler.reveal([row], scheduler.features([row]))

        rows = list(scheduler.running)
        for row in rows:
            if row.is_done:  # its own sampler raised, and cannot be resumed
                self._fail(row, cause, scheduler)
            else:
                self._tried(partial(run_alone, row), row, scheduler)
        if scheduler.waiting and all(row.error is None for row in rows):
            try:
                scheduler.admit()
            except Exception as failure:
                self._fail(scheduler.waiting[0], failure, scheduler)
        return [row for row in self._watches if row.is_done or row in rows]

    def _tried(self, action: Callable[[], None], row: Row, scheduler: Scheduler) -> bool:
        try:
            action()
        except Exception as failure:
            self._fail(row, failure, scheduler)
            return False
        return True

    def _fail(self, row: Row, failure: Exception, scheduler: Scheduler) -> None:
        scheduler.abort(row)
        if isinstance(failure, Error):
            row.fail(failure)
            return
        row.fail(FaultError(f"The server failed with a {type(failure).__name__}. See its log."))
        if not self._is_broken:
            logger.error("A row failed.\n%s", "".join(traceback.format_exception(failure)))
            self._is_broken = not self._model_runs()

    def _model_runs(self) -> bool:
        try:
            write_one_token(self.core)
        except Exception:
            logger.error("The model no longer runs at all. Restart the server.")
            return False
        return True


def write_one_token(core: Core) -> None:
    task = core.call(keywords={"length": 1}).task(Request([core.model.spec.end_ids[0]]), 0)
    for row in core.finished(None, [task]):
        row.check()
