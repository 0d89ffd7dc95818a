"""Files of JSON Lines that are appended to, and that a kill may leave with half a line."""

import json
import os
from collections.abc import Iterable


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
