"""A job's prompts: read once, checked, and kept aside so that they cannot change under the job."""

import hashlib
import json
import logging
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dlmengine import tables
from dlmengine.engine.requests import Request
from dlmengine.errors import Error, InputError
from dlmengine.limits import MAX_LENGTH, MAX_PROMPT_CHARACTERS, MAX_SEED, whole_number
from dlmengine.steering.spelling import schedule_field, steer_field

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
REQUIRED, OPTIONAL = ["prompt"], ["steer", "schedule", "seed", "length"]
KEPT_IN_MEMORY = 1 << 18  # bytes; more goes to a temporary file


class Entry(NamedTuple):
    line: int
    request: Request
    meta: dict[str, Any]


class Inputs:
    """Can be read many times, one reading at a time. `digest` ignores how the file was saved."""

    def __init__(self, rows: Iterable[tuple[int, dict[str, Any]]], name: str | None) -> None:
        self.name, self.count = name, 0
        self._spool = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        digest = hashlib.sha256()
        try:
            for line, row in rows:
                with self.naming(line):
                    packed = _packed(row)
                digest.update(packed)
                self._spool.write(b"%d %s\n" % (line, packed))
                self.count += 1
            self._spool.flush()
        except OSError as failure:
            self.close()
            folder = tempfile.gettempdir()
            raise Error(f"Cannot copy the input to {folder}: {failure.strerror}.") from None
        except BaseException:
            self.close()
            raise
        self.digest = digest.hexdigest()

    @classmethod
    def of(cls, prompts: Sequence[str]) -> "Inputs":
        return cls(enumerate(({"prompt": prompt} for prompt in prompts), 1), None)

    @classmethod
    def read(cls, source: str, encoding: str = "utf-8") -> "Inputs":
        name = "standard input" if source == STANDARD_INPUT else source
        inputs = cls(_rows(source, name, encoding), name)
        if not inputs.count:
            inputs.close()
            raise InputError(f"There are no prompts in {name}.")
        return inputs

    def __iter__(self) -> Iterator[Entry]:
        self._spool.seek(0)
        for record in self._spool:
            line, packed = record.split(b" ", 1)
            fields, meta = json.loads(packed)
            yield Entry(int(line), Request(**fields), meta)

    @contextmanager
    def naming(self, line: int) -> Iterator[None]:
        """Say which row an error is about."""
        try:
            yield
        except InputError as error:
            if self.name is None:
                raise
            raise InputError(f"{self.name}, line {line}: {error}") from None

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush of a copy that nobody needs
            self._spool.close()


def _rows(source: str, name: str, encoding: str) -> tables.Rows:
    path = Path(source)
    suffix = path.suffix.lower()
    if suffix in tables.JSON_SUFFIXES + tables.CSV_SUFFIXES:
        return tables.read_rows(path, REQUIRED, encoding, OPTIONAL)

    file = sys.stdin.fileno() if source == STANDARD_INPUT else path
    rest = tables.read_lines(file, encoding, name)
    first = next((numbered for numbered in rest if numbered[1].strip()), (0, ""))
    lines = chain([first], rest)
    # The name does not tell the format, so the first line does.
    if suffix != ".txt" and re.match(r'\s*\{\s*"', first[1]):
        return tables.json_rows(lines, name, REQUIRED, OPTIONAL)
    header = tables.find_header([first[1]], REQUIRED)
    if header and (suffix != ".txt" or header.delimiter == "\t"):  # as spreadsheets save .txt
        logger.info("Reading %s as a table, since its first line is a header.", name)
        return tables.csv_rows(lines, name, REQUIRED, OPTIONAL)
    return ((n, {"prompt": line.removesuffix("\n")}) for n, line in lines if line.strip())


def _packed(row: dict[str, Any]) -> bytes:
    """Check all that needs no model, and return the request's fields and the rest as JSON."""
    prompt = row["prompt"]
    if not isinstance(prompt, str | list):
        raise InputError(f"A prompt is text or token ids, not {json.dumps(prompt):.80}.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS:,} characters at most.")
    fields: dict[str, Any] = {"prompt": prompt}
    for key in OPTIONAL:
        value = row.get(key)
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if key == "steer":
            fields[key] = steer_field(value)
        elif key == "schedule":
            fields[key] = schedule_field(value)
        else:
            fields[key] = _count(key, value, MAX_SEED if key == "seed" else MAX_LENGTH)
    meta = {key: value for key, value in row.items() if key not in REQUIRED + OPTIONAL}
    try:
        return json.dumps([fields, meta], allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise InputError("A field is NaN, infinite or too deep, so JSON cannot hold it.") from None


def _count(name: str, value: object, most: int) -> int:
    # pandas writes 7.0 in a column that has gaps. With more digits, some may have been lost.
    found = re.fullmatch(r"(-?\d{1,30})|(\d{1,15})\.0", str(value).strip())
    return whole_number(name, int(found[1] or found[2]) if found else value, 0, most)
