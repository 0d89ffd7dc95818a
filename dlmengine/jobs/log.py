"""A job's files. Its rows are also its only record of what is done.

One process appends to the output, or to a log beside it if the output is a table. Under torchrun
each rank has a log of its own, and the last to finish merges them.
"""

import glob
import json
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dlmengine.errors import Error, InputError, LoadError
from dlmengine.io.files import replacing, write_json
from dlmengine.io.hashing import file_digest
from dlmengine.io.log import LogFile, Record, writing
from dlmengine.io.migrations import move_rows_from_table
from dlmengine.jobs.formats import check_writable, is_table, write_table
from dlmengine.jobs.ranks import Rank
from dlmengine.jobs.settings import Settings
from dlmengine.judges.text import text_digest
from dlmengine.samplers.random import fresh_seed

ELSEWHERE = "Choose another --output, or start afresh with --overwrite."


class JobLog:
    """Opening one refuses what it can before a model loads. `begin` starts the job."""

    settings: Settings  # once begun

    def __init__(self, output: Path, rank: Rank, overwrite: bool = False) -> None:
        self.output, self.rank, self.overwrite = output, rank, overwrite
        self._target = target = Path(os.path.realpath(output))
        self._settings_path = Path(f"{target}.job.json")
        self._main = LogFile(Path(f"{target}.rows.jsonl") if is_table(output) else target)
        self._own = (
            LogFile(Path(f"{target}.rank{rank.number}.jsonl")) if rank.count > 1 else self._main
        )
        self._locks = target.with_name(f".{target.name}.locks")
        self._shared_lock = FileLock(self._locks / "shared")
        self._rank_lock = FileLock(self._locks / f"{rank.number}-of-{rank.count}", timeout=0)
        self._alone = ExitStack()
        self.stored: Settings | None = None  # those of the rows that are to be kept

        check_writable(output)
        with writing(output):
            folder = next(parent for parent in target.parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"Cannot write {output}: {folder} is not a folder open to you.")
            if output.exists() and not output.is_file():
                raise InputError(f"--output {output} is not a file. To print rows, use --json.")
        if not self._settings_path.exists() and not self._has_output():
            return
        try:
            with self._exclusive():
                self._claim()
                self.stored = self._load_stored()
        except BaseException:
            self.close()
            raise

    @property
    def how_to_resume(self) -> str:
        without = ", without --overwrite," if self.overwrite else ""
        return f"Run the same command again{without} to resume."

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keep the other ranks out of the files that they share."""
        with writing(self.output, self.how_to_resume):
            self._locks.mkdir(parents=True, exist_ok=True)
            with self._shared_lock:
                yield

    def begin(self, wanted: Settings) -> None:
        """Start the job, resume it or top it up. The first rank to arrive draws the seed."""
        with self._exclusive():
            self._claim()
            stored = self._load_stored()
            if stored is None and self.rank.is_launched and self._settings_path.exists():
                # There are no rows yet, but another rank may be making some under this seed.
                begun = Settings.load(self._settings_path)
                is_in_use = self._logs()[1:] and self._running()
                if is_in_use or not wanted.changes_from(begun):
                    stored = begun
            if stored is None:
                # In this order, a crash between them leaves no old row under new settings.
                for path in (self._target, *(log.path for log in self._logs())):
                    path.unlink(missing_ok=True)
                kept: Record = {"seed": fresh_seed() if wanted.seed is None else wanted.seed}
            elif changes := wanted.changes_from(stored):
                raise InputError(
                    f"{self.output} was begun with other settings: {'; '.join(changes)}. "
                    + ELSEWHERE
                )
            else:
                kept = stored.model_dump(include={"seed", "named", "tables"})
                kept["earlier_n"] = stored.earlier_n + [stored.n] * (wanted.n > stored.n)
            self.settings = wanted.model_copy(update=kept)
            write_json(self._settings_path, self.settings.model_dump(mode="json"))
            self._own.append([])

    def done(self) -> bytearray:
        """1 at each index that has a row, in any rank's log."""
        done = bytearray(self.settings.total)
        with self._exclusive():
            for log in self._logs():
                for _, row in self._scan(log):
                    done[row["index"]] = 1
        return done

    def append(self, rows: Sequence[Record], is_merged: bool) -> None:
        log = self._main if is_merged else self._own
        if not log.path.exists():
            raise Error(f"{log.path} was deleted while the job ran.")
        with writing(self.output, self.how_to_resume):
            log.append(rows)

    def is_last_rank(self) -> bool:
        """Once this rank's share is written: whether all are. If not, this rank leaves."""
        with self._exclusive():
            if not self._running() and 0 not in self.done():
                self._alone.enter_context(self._exclusive())  # a rank that starts late must wait
                return True
            self.close()
            return False

    def merge(self) -> set[bytes] | None:
        """Move the ranks' rows to the main log. Under `unique`, return the digests of its texts.

        A rank does not see the others' texts, so a row whose text is taken is left to be made
        again.
        """
        texts = set[bytes]() if self.settings.unique else None
        is_merged = bytearray(self.settings.total)

        def take(row: Record) -> bool:
            is_merged[row["index"]] = 1
            if texts is None or "error" in row:
                return True
            count = len(texts)
            texts.add(text_digest(row["text"], row["tokens"]))
            return len(texts) > count

        with self._exclusive():
            for _, row in self._scan(self._main):
                take(row)
            logs = self._logs()[1:]
            rows = self._read(logs, range(self.settings.total)) if logs else ()
            self._main.append(row for row in rows if not is_merged[row["index"]] and take(row))
            for log in logs:
                log.path.unlink()
        return texts

    def rows(self) -> Iterator[Record]:
        """The merged rows, in the order of the input."""
        return self._read([self._main], self.settings.indices_in_input_order())

    def write_table(self) -> None:
        """If the output is one. Every row must be merged."""
        if not is_table(self.output):
            return
        self._check_table(self.settings)
        with replacing(self._target) as draft:
            write_table(draft, self.output.suffix, self.rows)
            # Both, so that the table is known as ours on either side of a crash.
            tables = [file_digest(path) for path in (self._target, draft) if path.exists()]
            write_json(
                self._settings_path, self.settings.model_dump(mode="json") | {"tables": tables}
            )

    def close(self) -> None:
        self._rank_lock.release(force=True)
        self._alone.close()

    def _logs(self) -> list[LogFile]:
        pattern = f"{glob.escape(self._target.name)}.rank[0-9]*.jsonl"
        return [self._main, *map(LogFile, sorted(self._target.parent.glob(pattern)))]

    def _scan(self, log: LogFile) -> Iterator[tuple[int, Record]]:
        """Each row, after its byte offset."""
        seen = bytearray(self.settings.total)

        def is_row(row: Record) -> bool:
            return isinstance(row.get("index"), int) and 0 <= row["index"] < len(seen)

        for number, offset, row in log.scan(is_row):
            if seen[row["index"]]:
                raise LoadError(
                    f"{log.path}, line {number} repeats an index. Delete that line and run again."
                )
            seen[row["index"]] = 1
            yield offset, row

    def _read(self, logs: Sequence[LogFile], indices: Iterable[int]) -> Iterator[Record]:
        """The rows that `logs` have, in the order of `indices`, holding 8 bytes for each."""
        places = array("q", [-1]) * self.settings.total
        for which, log in enumerate(logs):
            for offset, row in self._scan(log):
                places[row["index"]] = offset * len(logs) + which
        with ExitStack() as stack:
            files = [stack.enter_context(log.path.open("rb")) for log in logs]
            for index in indices:
                if places[index] >= 0:
                    offset, which = divmod(places[index], len(logs))
                    files[which].seek(offset)
                    yield json.loads(files[which].readline())

    def _claim(self) -> None:
        """Only the other ranks of one launch may be running."""
        if self._rank_lock.is_locked:
            return
        others = set(self._running()) - {
            f"{n}-of-{self.rank.count}" for n in range(self.rank.count) if n != self.rank.number
        }
        if others:
            raise Error(f"Another job is already writing {self.output}.")
        self._rank_lock.acquire()

    def _running(self) -> list[str]:
        """The lock files that other processes hold."""
        held = []
        for path in self._locks.glob("*-of-*"):
            if not (self._rank_lock.is_locked and str(path) == self._rank_lock.lock_file):
                try:
                    with FileLock(path, timeout=0):
                        pass
                except Timeout:
                    held.append(path.name)
        return held

    def _has_output(self) -> bool:
        return any(map(_has_content, [self._target, *(log.path for log in self._logs())]))

    def _load_stored(self) -> Settings | None:
        if self.overwrite or not self._has_output():
            return None
        if is_table(self.output) and self._settings_path.exists():
            move_rows_from_table(self._target, self._main.path)
        if not any(_has_content(log.path) for log in self._logs()):
            lacking = f"are no rows in {self._main.path.name}"
        elif not self._settings_path.exists():
            lacking = f"is no {self._settings_path.name}"
        else:
            stored = Settings.load(self._settings_path)
            self._check_table(stored)
            return stored
        raise InputError(f"{self.output} exists, and there {lacking} to resume it by. {ELSEWHERE}")

    def _check_table(self, stored: Settings) -> None:
        """Only a table that this job wrote, and that nobody has edited, may be replaced."""
        is_written = is_table(self.output) and _has_content(self._target)
        if is_written and file_digest(self._target) not in stored.tables:
            raise InputError(
                f"{self.output} is not as this job left it. Move it away and run again: "
                f"the job's rows are safe in {self._main.path.name}."
            )


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
