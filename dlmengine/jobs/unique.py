"""The texts that a job has written, whichever run or rank wrote them."""

import logging
import time
from collections.abc import Callable

from dlmengine.jobs.ledger import Ledger
from dlmengine.judges.text import Texts, text_digest

logger = logging.getLogger(__name__)

# Unique rows settle in order, so ranks take turns. Each owns runs of this many, to wait seldom.
TURN_ROWS = 32
SECONDS_BETWEEN_NOTES = 60


class WrittenTexts(Texts):
    def __init__(self, ledger: Ledger, total: int, owns: Callable[[int], bool]) -> None:
        super().__init__()
        self._ledger, self._owns, self._done = ledger, owns, bytearray(total)
        self._read = self._first_unknown = 0
        self._noted = time.monotonic()
        self._catch_up()

    def has_all_before(self, index: int) -> bool:
        """This rank's own earlier rows have settled by the time that it asks."""
        if self._is_known(index):
            return True
        self._catch_up()
        if time.monotonic() > self._noted + SECONDS_BETWEEN_NOTES:
            logger.info("Waiting for another rank to write row %d.", self._first_unknown)
            self._noted = time.monotonic()
        return self._is_known(index)

    def _is_known(self, index: int) -> bool:
        while (at := self._first_unknown) < index and (self._done[at] or self._owns(at)):
            self._first_unknown, self._noted = at + 1, time.monotonic()
        return self._first_unknown >= index

    def _catch_up(self) -> None:
        for end, row in self._ledger.rows_from(self._read, len(self._done)):
            self._read, self._done[row["index"]] = end, 1
            if "error" not in row and "duplicate" not in row:
                self.digests.add(text_digest(row["text"], row["tokens"]))
