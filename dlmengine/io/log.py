"""The resumable log of jobs and sweeps, and the locks that keep a second writer out."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dlmengine.errors import Error, LoadError, check_format

logger = logging.getLogger(__name__)

FORMAT = 1

Record = dict[str, Any]


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise Error(f"Cannot write {path}: {failure.strerror}. {advice}".strip()) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it. The system lets go when the process ends, however it ends."""
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Error(f"Another process is working in {folder}.") from None
    try:
        yield
    finally:
        lock.release()


class LogFile:
    """JSON Lines with one writer. A kill may cut the last line short, and it is written over."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def scan(self, is_valid: Callable[[Record], bool]) -> Iterator[tuple[int, int, Record]]:
        """Each whole record, after its line number and its byte offset."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            end, offset = _whole_length(file.fileno()), 0
            for number, line in enumerate(file, 1):
                if offset >= end:
                    return
                if line.strip():
                    if (record := _parsed(line)) is None or not is_valid(record):
                        raise LoadError(
                            f"{self.path}, line {number} is damaged, or from another file. "
                            "Delete that line and run again."
                        )
                    yield number, offset, record
                offset += len(line)

    def append(self, records: Iterable[Record]) -> None:
        """They are on disk when this returns."""
        with self.path.open("ab+") as file:
            if (end := _whole_length(file.fileno())) < file.tell():
                logger.info("The last line of %s was cut short, and is made again.", self.path)
                file.truncate(end)
            file.writelines(json.dumps(record).encode() + b"\n" for record in records)
            file.flush()
            os.fsync(file.fileno())


class Log:
    """A `LogFile` that is held in memory, by each record's `key`."""

    def __init__(self, path: Path) -> None:
        self._file, self.records = LogFile(path), dict[str, Record]()
        for _, _, record in self._file.scan(lambda record: isinstance(record.get("key"), str)):
            check_format(record.get("format"), FORMAT, path)
            self.records[record["key"]] = record

    def append(self, records: list[Record]) -> None:
        with writing(self._file.path):
            self._file.append({"format": FORMAT} | record for record in records)
        self.records.update((record["key"], record) for record in records)


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _whole_length(file: int) -> int:
    """The file's size without a last line that was cut short."""
    size = os.fstat(file).st_size
    start = max(size - 1, 0)
    while start > 0:  # back to where the last line starts
        block = max(start - 4096, 0)
        newline = os.pread(file, start - block, block).rfind(b"\n")
        start = block + newline + 1
        if newline >= 0:
            break
    last = os.pread(file, size - start, start)
    # An editor may since have given it a newline.
    is_cut = not last.endswith(b"\n") or (last.startswith(b'{"') and _parsed(last) is None)
    return start if is_cut else size
