"""A job's prompts: read once, checked, and kept aside so that they cannot change under the job."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from dlmengine.errors import Error, InputError
from dlmengine.io import tables
from dlmengine.limits import MAX_LENGTH, MAX_PROMPT_CHARACTERS, MAX_SEED, whole_number
from dlmengine.patterns.schemas import regex_of
from dlmengine.steering.spelling import schedule_field, steer_field
from dlmengine.tasks.requests import Request

OPTIONAL = ["steer", "schedule", "seed", "length", "regex", "schema"]
KEPT_IN_MEMORY = 1 << 18  # bytes; more goes to a temporary file


class Entry(NamedTuple):
    line: int
    request: Request
    meta: dict[str, Any]


class Inputs:
    """Can be read many times. `digest` ignores how the file was saved."""

    def __init__(
        self,
        rows: Iterable[tuple[int, dict[str, Any]]],
        name: str | None,
        column: str = "prompt",
        is_steered: bool = False,
    ) -> None:
        self.name, self.count = name, 0
        self._spool = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        digest, is_parquet = hashlib.sha256(), (name or "").lower().endswith(tables.PARQUET_SUFFIX)
        try:
            for line, row in rows:
                with self.naming(line):
                    packed = _packed(row, column, is_steered, is_parquet)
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
    def read(
        cls, source: str, encoding: str = "utf-8", column: str = "prompt", is_steered: bool = False
    ) -> "Inputs":
        """`column` holds the prompts. `is_steered` says that the command names a steering."""
        rows = tables.read_input(source, column, encoding, OPTIONAL)
        inputs = cls(rows, source, column, is_steered)
        if not inputs.count:
            inputs.close()
            raise InputError(f"There are no {column}s in {tables.source_name(source)}.")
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
            raise InputError(f"{tables.location(self.name, line)}: {error}") from None

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush of a copy that nobody needs
            self._spool.close()


def _packed(row: dict[str, Any], column: str, is_steered: bool, is_parquet: bool) -> bytes:
    """Check all that needs no model, and return the request's fields and the rest as JSON."""
    prompt = row[column]
    if not isinstance(prompt, str | list):
        raise InputError(
            f"A prompt is text or token ids, not {json.dumps(prompt, default=repr):.80}."
        )
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS:,} characters at most.")
    # In a job's output, `steer` says how the row was made, so the command's takes its place.
    is_replaced = is_steered and tables.is_job_output(row)
    own = [key for key in OPTIONAL if key != "steer" or not is_replaced]
    fields: dict[str, Any] = {"prompt": prompt}
    for key in own:
        value = row.get(key)
        # pandas writes NaN for an empty cell.
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            continue
        if key == "steer":
            # A Parquet struct gives each row the keys of all, and null would steer with those too.
            if is_parquet and isinstance(value, dict) and None in value.values():
                raise InputError(
                    "a null in steer may mean the recommended strength, or none. "
                    "Save that column as text, such as 'sports=2, formal'."
                )
            fields[key] = steer_field(value)
        elif key == "schedule":
            fields[key] = schedule_field(value)
        elif key == "schema":
            if is_parquet and not isinstance(value, str):
                raise InputError("a Parquet struct mixes the rows' keys. Save schema as JSON text.")
            if "regex" in fields:
                raise InputError("regex and schema each give the text's form: give one.")
            regex_of(value)
            fields[key] = value
        elif key == "regex":
            fields[key] = value
        else:
            fields[key] = _count(key, value, MAX_SEED if key == "seed" else MAX_LENGTH)
    meta = {key: value for key, value in row.items() if key not in (column, *own)}
    try:
        # Strict JSON has neither NaN nor infinity: they are carried as null and as text.
        text = json.dumps(meta, default=_as_json)
        meta = json.loads(text, parse_constant=lambda name: None if name == "NaN" else name)
        return json.dumps([fields, meta], allow_nan=False, default=_as_json).encode()
    except (ValueError, RecursionError):
        raise InputError("A field is binary or too deep, so JSON cannot hold it.") from None


def _as_json(value: object) -> str:
    """Parquet's dates, times and decimals are carried as text."""
    if isinstance(value, bytes):
        raise ValueError(value)
    return str(value)


def _count(name: str, value: object, most: int) -> int:
    # pandas writes 7.0 in a column that has gaps. With more digits, some may have been lost.
    found = re.fullmatch(r"(-?\d{1,30})|(\d{1,15})\.0", str(value).strip())
    return whole_number(name, int(found[1] or found[2]) if found else value, 0, most)
