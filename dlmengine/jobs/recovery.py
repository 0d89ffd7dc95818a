"""Running batches so that one bad row, or too little memory, does not end the job."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence

import torch

from dlmengine.engine.requests import Sample
from dlmengine.engine.tasks import Task
from dlmengine.errors import NumericError

logger = logging.getLogger(__name__)

NO_ROOM = "This row alone does not fit in the device's memory."


class Recovery:
    def __init__(self, run: Callable[[Sequence[Task]], list[Sample]]) -> None:
        self._run = run
        # Counted in tokens, so that one long row does not shrink the batches of short ones.
        self._most_tokens = sys.maxsize

    def outcomes(self, tasks: Sequence[Task]) -> Iterator[Sequence[Sample | str]]:
        """Yield each task's sample, or why it has none: in order, and in as few parts as work."""
        longest = max(len(task.row.ids) for task in tasks)
        half = (len(tasks) + 1) // 2
        if len(tasks) == 1 or len(tasks) * longest <= self._most_tokens:
            outcome = self._attempt(tasks)
            if not isinstance(outcome, str):
                yield outcome
                return
            if len(tasks) == 1:
                yield [outcome]
                return
            if outcome == NO_ROOM:
                self._most_tokens = half * longest
                logger.warning("Out of memory with %d rows: going on with %d.", len(tasks), half)
        yield from self.outcomes(tasks[:half])
        yield from self.outcomes(tasks[half:])

    def _attempt(self, tasks: Sequence[Task]) -> list[Sample] | str:
        """Return only a failure's words: its traceback would keep the batch's tensors alive."""
        try:
            return self._run(tasks)
        except NumericError as failure:
            return str(failure)
        except (torch.OutOfMemoryError, MemoryError):
            return NO_ROOM
        except RuntimeError as failure:
            # The CPU's allocator has no error type. Any other fault is not the row's: stop, so
            # that a rerun makes the rows that a broken device would have marked as failed.
            if "can't allocate memory" not in str(failure):
                raise
            return NO_ROOM
