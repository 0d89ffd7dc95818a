"""Files of JSON Lines that are appended to, and that a kill may leave with half a line."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlmengine.errors import Error, LoadError, check_format


def drop_unfinished_line(file: int) -> bool:
    """Return whether there was one."""
    size = end = os.fstat(file).st_size
    while end > 0:
        start = max(end - 4096, 0)
        newline = os.pread(file, end - start, start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        os.ftruncate(file, end)
    return end < size


def append_lines(file: int, records: Iterable[object]) -> None:
    """`file` is open for reading and appending. The records are on disk when this returns."""
    data = memoryview("".join(json.dumps(record) + "\n" for record in records).encode())
    drop_unfinished_line(file)
    while data:
        data = data[os.write(file, data) :]
    os.fsync(file)


LOG_FORMAT = 1


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it. The system lets go when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as failure:
        raise Error(f"Cannot write to {folder}: {failure.strerror}.") from failure
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"Another process is working in {folder}.") from None
        yield
    finally:
        os.close(handle)


class Log:
    """JSON Lines of records that each have a `key`. A torn last line is written over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, dict[str, Any]] = {}
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    record = json.loads(line)
                    self.records[record["key"]] = record
                except (ValueError, KeyError, TypeError):
                    raise LoadError(f"{path}, line {number} is damaged: delete it.") from None
                check_format(record.get("format"), LOG_FORMAT, path)

    def append(self, records: Sequence[dict[str, Any]]) -> None:
        try:
            with self.path.open("ab+") as file:
                append_lines(file.fileno(), ({"format": LOG_FORMAT} | r for r in records))
        except OSError as failure:
            raise Error(f"Cannot write {self.path}: {failure.strerror}.") from failure
        self.records |= {record["key"]: record for record in records}
