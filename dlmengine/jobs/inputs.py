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

from dlmengine.errors import Error, InputError
from dlmengine.io import tables
from dlmengine.limits import MAX_LENGTH, MAX_PROMPT_CHARACTERS, MAX_SEED, whole_number
from dlmengine.steering.spelling import schedule_field, steer_field
from dlmengine.tasks.requests import Request

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
OPTIONAL = ["steer", "schedule", "seed", "length"]
KEPT_IN_MEMORY = 1 << 18  # bytes; more goes to a temporary file


class Entry(NamedTuple):
    line: int
    request: Request
    meta: dict[str, Any]


class Inputs:
    """Can be read many times. `digest` ignores how the file was saved."""

    def __init__(
        self, rows: Iterable[tuple[int, dict[str, Any]]], name: str | None, column: str = "prompt"
    ) -> None:
        self.name, self.count = name, 0
        self._spool = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        digest = hashlib.sha256()
        try:
            for line, row in rows:
                with self.naming(line):
                    packed = _packed(row, column)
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
    def read(cls, source: str, encoding: str = "utf-8", column: str = "prompt") -> "Inputs":
        """`column` is the one that holds the prompts."""
        name = "standard input" if source == STANDARD_INPUT else source
        inputs = cls(_rows(source, name, encoding, column), name, column)
        if not inputs.count:
            inputs.close()
            raise InputError(f"There are no {column}s in {name}.")
        return inputs

    def __iter__(self) -> Iterator[Entry]:
        start = self._spool.seek(0)
        while record := self._spool.readline():
            start += len(record)
            line, packed = record.split(b" ", 1)
            fields, meta = json.loads(packed)
            yield Entry(int(line), Request(**fields), meta)
            self._spool.seek(start)  # another reading may have moved it

    @contextmanager
    def naming(self, line: int) -> Iterator[None]:
        """Say which row an error is about."""
        try:
            yield
        except InputError as error:
            if self.name is None:
                raise
            unit = "row" if self.name.lower().endswith(tables.PARQUET_SUFFIX) else "line"
            raise InputError(f"{self.name}, {unit} {line}: {error}") from None

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush of a copy that nobody needs
            self._spool.close()


def _rows(source: str, name: str, encoding: str, column: str) -> tables.Rows:
    path, required = Path(source), [column]
    suffix = path.suffix.lower()
    if suffix == tables.PARQUET_SUFFIX:
        rows = tables.read_rows(path, required, encoding, OPTIONAL)
        return ((n, _unambiguous(row, f"{name}, row {n}")) for n, row in rows)
    if suffix in tables.JSON_SUFFIXES + tables.CSV_SUFFIXES:
        return tables.read_rows(path, required, encoding, OPTIONAL)

    file = sys.stdin.fileno() if source == STANDARD_INPUT else path
    rest = tables.read_lines(file, encoding, name)
    first = next((numbered for numbered in rest if numbered[1].strip()), (0, ""))
    lines = chain([first], rest)
    # The name does not tell the format, so the first line does.
    if suffix != ".txt" and re.match(r'\s*\{\s*"', first[1]):
        return tables.json_rows(lines, name, required, OPTIONAL)
    header = tables.find_header([first[1]], required)
    if header and (suffix != ".txt" or header.delimiter == "\t"):  # as spreadsheets save .txt
        logger.info("Reading %s as a table, since its first line is a header.", name)
        return tables.csv_rows(lines, name, required, OPTIONAL)
    return ((n, {column: line.removesuffix("\n")}) for n, line in lines if line.strip())


def _unambiguous(row: dict[str, Any], where: str) -> dict[str, Any]:
    """A Parquet struct gives each row the keys of all, and null would steer with those too."""
    if isinstance(row.get("steer"), dict) and None in row["steer"].values():
        raise InputError(
            f"{where}: a null in steer may mean the recommended strength, or none. "
            "Save that column as text, such as 'sports=2, formal'."
        )
    return row


def _packed(row: dict[str, Any], column: str) -> bytes:
    """Check all that needs no model, and return the request's fields and the rest as JSON."""
    prompt = row[column]
    if not isinstance(prompt, str | list):
        raise InputError(
            f"A prompt is text or token ids, not {json.dumps(prompt, default=repr):.80}."
        )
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
    meta = {key: value for key, value in row.items() if key not in (column, *OPTIONAL)}
    try:
        return json.dumps([fields, meta], allow_nan=False, default=_as_json).encode()
    except (ValueError, RecursionError):
        fault = "A field is NaN, infinite, binary or too deep, so JSON cannot hold it."
        raise InputError(fault) from None


def _as_json(value: object) -> str:
    """Parquet's dates, times and decimals are carried as text."""
    if isinstance(value, bytes):
        raise ValueError(value)
    return str(value)


def _count(name: str, value: object, most: int) -> int:
    # pandas writes 7.0 in a column that has gaps. With more digits, some may have been lost.
    found = re.fullmatch(r"(-?\d{1,30})|(\d{1,15})\.0", str(value).strip())
    return whole_number(name, int(found[1] or found[2]) if found else value, 0, most)
