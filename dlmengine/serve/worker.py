"""One scheduler on a thread of its own, which any other thread may hand rows to."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from dlmengine.engine import Engine
from dlmengine.errors import FaultError
from dlmengine.runtime import BatchLimits, Row, Scheduler
from dlmengine.steering import Pack

logger = logging.getLogger(__name__)

# Called on the worker's thread after each pass of its row, the last and a failed one included.
Callback = Callable[[Any], None]


class Worker:
    def __init__(self, engine: Engine, pack: Pack | None, limits: BatchLimits) -> None:
        self.engine, self.pack, self.limits = engine, pack, limits
        self.passes = self.running = self.waiting = 0
        self._is_broken = False  # for good, as after a device's fault: every row then fails
        self._is_closing = False
        self._commands: SimpleQueue[Callable[[Scheduler], None] | None] = SimpleQueue()
        self._callbacks: dict[Row, Callback] = {}
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def is_healthy(self) -> bool:
        return self._thread.is_alive() and not self._is_broken

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop after the present pass. Rows that are not done are dropped."""
        self._commands.put(None)
        self._thread.join()

    def add(self, rows: Sequence[Row], callback: Callback) -> None:
        """They join at the next pass that has room."""
        self._commands.put(partial(self._add, rows, callback))

    def abort(self, rows: Sequence[Row]) -> None:
        self._commands.put(partial(self._abort, rows))

    def _run(self) -> None:
        with self.engine.runner.scheduler(self.pack, self.limits) as scheduler:
            while not self._is_closing:
                try:
                    self._take_commands(scheduler, wait=True)
                    for ran in scheduler.run():
                        self.passes += 1
                        self._count(scheduler)
                        for row in ran:
                            self._notify(row, scheduler)
                        self._take_commands(scheduler, wait=False)
                        if self._is_closing:
                            return
                except Exception:
                    logger.exception("The model no longer runs at all. Restart the server.")
                    self._is_broken = True
                    for row in list(self._callbacks):
                        scheduler.abort(row)
                        row.fail(FaultError("The model no longer runs. See the server's log."))
                        self._callbacks.pop(row)(row)

    def _take_commands(self, scheduler: Scheduler, wait: bool) -> None:
        """With `wait`, sleep until there is a row to run."""
        while not self._is_closing and ((wait and not scheduler) or not self._commands.empty()):
            if (command := self._commands.get()) is None:
                self._is_closing = True
            else:
                command(scheduler)
            self._count(scheduler)

    def _count(self, scheduler: Scheduler) -> None:
        self.running, self.waiting = len(scheduler.running), len(scheduler.waiting)

    def _add(self, rows: Sequence[Row], callback: Callback, scheduler: Scheduler) -> None:
        for row in rows:
            self._callbacks[row] = callback
            if not self._tried(partial(scheduler.add, row), row, scheduler):
                self._notify(row, scheduler)

    def _abort(self, rows: Sequence[Row], scheduler: Scheduler) -> None:
        for row in rows:
            if self._callbacks.pop(row, None):
                scheduler.abort(row)

    def _notify(self, row: Row, scheduler: Scheduler) -> None:
        callback = self._callbacks[row]
        if not self._tried(partial(callback, row), row, scheduler):
            callback(row)  # now of its failure
        if row.is_done:
            del self._callbacks[row]

    def _tried(self, action: Callable[[], None], row: Row, scheduler: Scheduler) -> bool:
        try:
            action()
        except Exception as failure:
            scheduler.fail(row, failure)
            return False
        return True
