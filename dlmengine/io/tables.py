"""Rows of JSON Lines, CSV, TSV and Parquet files, as people save them, read one at a time."""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from dlmengine.errors import Error, InputError
from dlmengine.io.files import reading

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 4_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIX = ".parquet"
HEADER_WITHIN = 50  # lines
NO_DELIMITER = "\0"  # `read_lines` lets none through

Lines = Iterable[tuple[int, str]]
Rows = Iterator[tuple[int, dict[str, Any]]]

# Bytes that did not decode, or the zeros of UTF-16 read as a narrower encoding.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_rows(
    path: Path, required: Sequence[str], encoding: str = "utf-8", optional: Sequence[str] = ()
) -> Rows:
    """Yield each row that is not empty, with the number of the line that it starts on.

    The `required` and `optional` columns are found in any letter case, and keyed as given.
    """
    suffix = path.suffix.lower()
    if suffix == PARQUET_SUFFIX:
        return _parquet_rows(path, required, optional)
    if suffix not in JSON_SUFFIXES + CSV_SUFFIXES:
        raise InputError(
            f"{path} must be named .jsonl, .csv, .tsv or .parquet, to tell how to read it."
        )
    parse = json_rows if suffix in JSON_SUFFIXES else csv_rows
    return parse(read_lines(path, encoding), path, required, optional)


def read_lines(file: Path | int, encoding: str, name: object = None) -> Iterator[tuple[int, str]]:
    """Number the lines of a file or a descriptor. Any kind of line end becomes a newline."""
    name = name or file
    advice = "Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8."
    try:
        # Bad bytes are let through so that the message can give their line.
        with open(
            file, encoding=encoding, errors="surrogateescape", closefd=isinstance(file, Path)
        ) as text:
            for number in count(1):
                line = text.readline(MAX_ROW_CHARACTERS + 1)
                if not line:
                    return
                if found := _NOT_TEXT.search(line):
                    fault = f"byte {ord(found[0]) & 0xFF:#04x} is not {encoding} text"
                    raise InputError(f"{name}, line {number}: {fault}. {advice}")
                if len(line) > MAX_ROW_CHARACTERS:
                    raise _too_long(name, number)
                yield number, line.removeprefix("\ufeff")  # joined files have a mark in each part
    except UnicodeError:
        raise InputError(f"{name} is not {encoding} text. {advice}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding.") from None
    except OSError as failure:
        raise InputError(f"Cannot read {name}: {failure.strerror}.") from None


def json_rows(
    lines: Lines, name: object, required: Sequence[str], optional: Sequence[str] = ()
) -> Rows:
    for number, line in lines:
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as failure:
            reason = getattr(failure, "msg", "too large or too deep")
            raise InputError(f"{where}: not JSON ({reason}). Give one object a line.") from None
        if not isinstance(row, dict):
            raise InputError(f"{where}: {line.strip():.40} is not a JSON object. Give one a line.")
        keys = _keys(list(row), required, optional, where)
        yield number, dict(zip(keys, row.values(), strict=True))


def _parquet_rows(path: Path, required: Sequence[str], optional: Sequence[str]) -> Rows:
    """Rows are numbered from 1."""
    parquet = import_pyarrow().parquet
    with reading(path), parquet.ParquetFile(path) as file:
        titles = file.schema_arrow.names
        keys = dict(zip(titles, _keys(titles, required, optional, str(path)), strict=True))
        parts = file.iter_batches(1024)
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            if any(value is not None for value in row.values()):
                yield number, {keys[title]: value for title, value in row.items()}


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise Error("Parquet files need pyarrow: pip install pyarrow") from None
    return pyarrow


@dataclass(frozen=True)
class Header:
    last_line: int
    cells: list[str]
    delimiter: str


def find_header(head: Sequence[str], required: Sequence[str]) -> Header | None:
    """The first row of `head` that has every required column, under whichever delimiter."""
    wanted = set(map(folded, required))
    found = [row for row in _readings(head) if wanted <= set(map(folded, row.cells))]
    return min(found, key=lambda row: (row.last_line, -len(row.cells)), default=None)


def csv_rows(
    lines: Lines, name: object, required: Sequence[str], optional: Sequence[str] = ()
) -> Rows:
    lines = iter(lines)
    head = list(islice(lines, HEADER_WITHIN))
    header = _header([line for _, line in head], name, required)
    titles = [cell.strip() or f"column {n}" for n, cell in enumerate(header.cells, 1)]
    keys = _keys(titles, required, optional, f"{name}, line {header.last_line}")
    unnamed = [key for key, cell in zip(keys, header.cells, strict=True) if not cell.strip()]

    for number, cells in _records(chain(head[header.last_line :], lines), header, name):
        if cells == header.cells or not "".join(cells).strip():
            continue  # joined files repeat their header
        if "".join(cells[len(keys) :]).strip():
            raise InputError(
                f"{name}, line {number}: {len(cells)} cells, but the header has {len(keys)}. "
                f"Put double quotes around a cell that holds {header.delimiter!r}."
            )
        row = dict(zip(keys, cells + [""] * len(keys), strict=False))
        yield number, {key: cell for key, cell in row.items() if cell or key not in unnamed}


def _header(head: Sequence[str], name: object, required: Sequence[str]) -> Header:
    header = find_header(head, required)
    if header is None:
        rows = list(_readings(head))
        if not rows:
            raise InputError(f"{name} has no header. It needs: {', '.join(required)}.")
        # With a title above it, the header is still among the first rows of several cells.
        likeliest = min(rows, key=lambda row: (sum(map(bool, row.cells)) < 2, row.last_line))
        raise _missing(likeliest.cells, required, name)
    above = head[: header.last_line - 1 - "".join(header.cells).count("\n")]
    if "".join(above).strip(",;\t\n "):
        logger.info("%s: skipping what is above the header on line %d.", name, len(above) + 1)
    return header


def _readings(head: Sequence[str]) -> Iterator[Header]:
    for delimiter in ",;\t":
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    # In a file of one column, a comma can only be part of the text.
                    yield Header(reader.line_num, cells, delimiter if cells[1:] else NO_DELIMITER)
        except csv.Error:
            continue  # either the wrong delimiter, or a bad row that `_records` will report


def _records(lines: Lines, header: Header, name: object) -> Iterator[tuple[int, list[str]]]:
    start, size = header.last_line + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise _too_long(name, start)
            yield line

    reader = csv.reader(measured(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = header.last_line + reader.line_num + 1, 0
    except csv.Error as failure:
        if "limit" in str(failure):
            # The limit is the csv module's, and raising it would change it for the whole process.
            reason = (
                f"a quote is never closed, or a cell passes {csv.field_size_limit():,} characters. "
                "JSON Lines takes longer texts."
            )
        else:
            reason = 'a cell that opens with " must end with one, and double any within it.'
        raise InputError(f"{name}, line {start}: {reason}") from None


def _keys(
    titles: Sequence[str], required: Sequence[str], optional: Sequence[str], where: str
) -> list[str]:
    known = {folded(column): column for column in (*optional, *required)}
    keys = [known.get(folded(title), title) for title in titles]
    if not set(required) <= set(keys):
        raise _missing(titles, required, where)
    seen: set[str] = set()
    for key in keys:
        if key in seen:
            raise InputError(f"{where}: there are two columns named {key!r:.80}.")
        seen.add(key)
    return keys


def folded(name: str) -> str:
    """One spelling for names that read alike: macOS stores é as two characters."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _missing(titles: Sequence[str], required: Sequence[str], where: object) -> InputError:
    present = set(map(folded, titles))
    absent = next(column for column in required if folded(column) not in present)
    found = ", ".join(f"{title!r:.40}" for title in titles[:30]) or "none"
    return InputError(f"{where}: there is no column {absent!r}. Found: {found}.")


def _too_long(name: object, number: int) -> InputError:
    return InputError(f"{name}, line {number}: a row may have {MAX_ROW_CHARACTERS:,} characters.")
