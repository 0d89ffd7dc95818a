"""Keeping work on disk: names made from inputs, folder locks, and a log that survives a kill."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dlmengine.errors import Error, LoadError, check_format

LOG_FORMAT = 1


def digest(inputs: Any) -> str:
    """A short name for JSON data that may hold tensors and arrays."""

    def of_array(value: Tensor | np.ndarray) -> str:
        array = value.cpu().numpy() if isinstance(value, Tensor) else value
        return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()

    text = json.dumps(inputs, sort_keys=True, default=of_array)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
        self._size = 0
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
                self._size += len(line)

    def append(self, records: Sequence[dict[str, Any]]) -> None:
        lines = "".join(json.dumps({"format": LOG_FORMAT} | r) + "\n" for r in records).encode()
        try:
            with self.path.open("ab") as file:
                file.truncate(self._size)
                file.write(lines)
        except OSError as failure:
            raise Error(f"Cannot write {self.path}: {failure.strerror}.") from failure
        self._size += len(lines)
        self.records |= {record["key"]: record for record in records}
