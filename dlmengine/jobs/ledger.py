"""A job's output, which is also its only record of what is done.

Every rank appends to the one file, in turns. Its locks are POSIX byte ranges, which end with their
process and hold across machines: a rank's slots for as long as it runs, and one more for a turn.
A process loses them all when it closes any descriptor of the file, so only one is ever opened.

A table cannot be appended to. Its rows gather in JSON Lines beside it, and it is written last.
"""

import errno
import fcntl
import hashlib
import json
import logging
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlmengine.errors import Error, InputError, LoadError
from dlmengine.io.files import replacing
from dlmengine.io.log import append_lines, drop_unfinished_line
from dlmengine.jobs.formats import check_writable, is_table, write_table
from dlmengine.jobs.layout import Layout
from dlmengine.jobs.ranks import SLOTS, Rank
from dlmengine.jobs.settings import Settings
from dlmengine.samplers.random import fresh_seed

logger = logging.getLogger(__name__)

SECONDS_FOR_RANK_ZERO = 600
ELSEWHERE = "Choose another --output, or start afresh with --overwrite."


@dataclass
class Tally:
    done: bytearray  # 1 at each index that has a row
    failed: int = 0
    first_error: str = ""

    def add(self, row: dict[str, Any]) -> None:
        self.done[row["index"]] = 1
        if "error" in row:
            self.failed += 1
            self.first_error = self.first_error or f"index {row['index']}: {row['error']}"

    def raise_failures(self) -> None:
        if self.failed:
            count = f"{self.failed:,} of {len(self.done):,} rows failed"
            raise Error(f"{count}. The first is {self.first_error}")


class Ledger:
    """Opening one refuses what it can before a model loads. Nothing is written until `begin`."""

    def __init__(self, output: Path, rank: Rank, overwrite: bool = False) -> None:
        self.output, self.rank, self.overwrite = output, rank, overwrite
        self.settings_path = Path(f"{os.path.realpath(output)}.job.json")
        self._beside = Path(f"{os.path.realpath(output)}.rows.jsonl")
        self.path, self._file = output, -1  # of the JSON Lines
        check_writable(output)
        with self._writing():
            folder = next(parent for parent in self.settings_path.parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"Cannot write {output}: {folder} is not a folder open to you.")
            if output.exists() and not output.is_file():
                raise InputError(f"--output {output} is not a file. To print rows, use --json.")
            if is_table(output) and not self._is_from_first_release():
                self.path = self._beside
            if not self.path.exists():
                self._check_table(None)
                return
            try:
                self._claim()
                with self._turn():
                    self._check_table(self._stored())
            except BaseException:
                self.close()
                raise

    @property
    def how_to_resume(self) -> str:
        without = ", without --overwrite," if self.overwrite else ""
        return f"Run the same command again{without} to resume."

    def begin(self, wanted: Settings) -> Settings:
        """Start the job, resume it or top it up, and return its settings, with the base seed."""
        deadline = time.monotonic() + SECONDS_FOR_RANK_ZERO
        with self._writing():
            self._claim()
            while (agreed := self._agree(wanted)) is None:
                if time.monotonic() > deadline:
                    raise Error(
                        f"Rank 0 has not written these settings to {self.settings_path}. "
                        "The output must be on a file system that every machine shares."
                    )
                time.sleep(0.1)
        return agreed

    def tally(self, total: int) -> Tally:
        """Read what is done, and drop a last line that a crash tore."""
        tally = Tally(bytearray(total))
        with self._writing(), self._turn(), open(self._file, "rb", closefd=False) as lines:
            if drop_unfinished_line(self._file):
                logger.info("The last line of %s was cut short, and will be made again.", self.path)
            size, start = self._size(), lines.seek(0)
            for number, line in enumerate(lines, 1):
                row = _parsed(line, total)
                if row is None and start + len(line) == size and line.startswith(b'{"'):
                    os.ftruncate(self._file, start)  # torn, and since given a newline by an editor
                elif line.strip():
                    if row is None or tally.done[row["index"]]:
                        fault = "is not a row of this job" if row is None else "repeats an index"
                        raise LoadError(
                            f"{self.path}, line {number} {fault}. Delete that line and run again."
                        )
                    tally.add(row)
                start += len(line)
        return tally

    def rows_from(self, start: int, total: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """The rows after byte `start`, each with the byte at which it ends."""
        with self._writing(), self._turn(), open(self._file, "rb", closefd=False) as lines:
            lines.seek(start)
            for line in lines:
                start += len(line)
                if line.endswith(b"\n") and (row := _parsed(line, total)):
                    yield start, row

    def rows(self, layout: Layout) -> Iterator[dict[str, Any]]:
        """The rows of a whole output that has passed `tally`, in the order of the input."""
        starts = array("q", [0]) * layout.total
        with open(self._file, "rb", closefd=False) as lines:
            start = lines.seek(0)
            for line in lines:
                if row := _parsed(line, layout.total):
                    starts[row["index"]] = start
                start += len(line)
            for index in layout.in_input_order():
                lines.seek(starts[index])
                yield json.loads(lines.readline())

    def append(self, rows: Sequence[dict[str, Any]]) -> None:
        with self._writing(self.how_to_resume), self._turn():
            if os.fstat(self._file).st_nlink == 0:
                raise Error(f"{self.path} was deleted or replaced while the job ran.")
            append_lines(self._file, rows)  # another rank may have died in its turn, in mid-line

    def finish(self, layout: Layout) -> None:
        """Write the table, if the output is one. Every row must be there."""
        if not is_table(self.output):
            return
        with self._writing(), self._turn():
            if not self._beside.exists():
                os.replace(os.path.realpath(self.output), self._beside)  # the first release's
            self.path, stored = self._beside, Settings.load(self.settings_path)
            self._check_table(stored, is_begun=True)
            with replacing(os.path.realpath(self.output)) as draft:
                write_table(draft, self.output.suffix, lambda: self.rows(layout))
                # Both, so that the table is known as ours on either side of a crash.
                known = [_digest(path) for path in (self.output, draft) if path.exists()]
                stored.model_copy(update={"tables": known}).save(self.settings_path)

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
            self._file = -1

    def _claim(self) -> None:
        if self._file >= 0:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        slots = self.rank.slots
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, len(slots), slots.start)
        except OSError as failure:
            if failure.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            raise Error(f"Another job is already writing {self.output}.") from None

    def _is_from_first_release(self) -> bool:
        """It wrote JSON Lines under any name."""
        if self._beside.exists() or not (self.settings_path.exists() and self.output.exists()):
            return False
        with self.output.open("rb") as file:
            return file.read(9) == b'{"index":'

    def _check_table(self, stored: Settings | None, is_begun: bool = False) -> None:
        """Only a table that this job wrote, and that nobody has edited, may be replaced."""
        if self.path == self.output or (self.overwrite and not is_begun):
            return
        if not self.output.exists() or not self.output.stat().st_size:
            return
        if stored is None:
            raise InputError(
                f"{self.output} exists, and there are no rows in {self.path.name} to resume it by. "
                + ELSEWHERE
            )
        if _digest(self.output) not in stored.tables:
            raise InputError(
                f"{self.output} is not as this job left it. Move it away and run again: "
                f"the job's rows are safe in {self.path.name}."
            )

    def _stored(self) -> Settings | None:
        """The settings of the rows that are to be kept."""
        if self.overwrite or self._size() == 0:
            return None
        if not self.settings_path.exists():
            raise InputError(
                f"{self.path} exists, and there is no {self.settings_path.name} to resume it by. "
                + ELSEWHERE
            )
        return Settings.load(self.settings_path)

    def _agree(self, wanted: Settings) -> Settings | None:
        """What every rank is to use, or None while it is for rank 0 to say."""
        with self._turn():
            stored = self._stored()
            if stored is not None:
                if changes := wanted.changes_from(stored):
                    raise InputError(
                        f"{self.output} was begun with other settings: {'; '.join(changes)}. "
                        + ELSEWHERE
                    )
                if wanted.n > stored.n:
                    more = {"n": wanted.n, "earlier_n": [*stored.earlier_n, stored.n]}
                    stored = stored.model_copy(update=more)
                    stored.save(self.settings_path)
                return stored
            if self.rank.is_launched and self.settings_path.exists():
                # There are no rows yet, but another rank may be making some under this seed.
                stored = Settings.load(self.settings_path)
                if stored.layout == wanted.layout and not wanted.changes_from(stored):
                    return stored
            if self.rank.number > 0:
                return None
            if wanted.seed is None:
                wanted = wanted.model_copy(update={"seed": fresh_seed()})
            # In this order, a crash between them leaves no old row under new settings.
            if self.path != self.output:
                Path(os.path.realpath(self.output)).unlink(missing_ok=True)
            os.ftruncate(self._file, 0)
            os.fsync(self._file)
            wanted.save(self.settings_path)
            return wanted

    def _size(self) -> int:
        return os.fstat(self._file).st_size

    @contextmanager
    def _turn(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, SLOTS)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, SLOTS)

    @contextmanager
    def _writing(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            message = f"Cannot write {self.output}: {failure.strerror}. {advice}"
            raise Error(message.strip()) from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parsed(line: bytes, total: int) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and isinstance(row.get("index"), int)
    return row if is_row and 0 <= row["index"] < total else None
