"""The one reader of users' files: text, JSON, CSV, TSV and Parquet, as people save them."""

import csv
import json
import logging
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

from dlmengine.errors import Error, InputError
from dlmengine.io.files import PathLike, reading

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
MAX_ROW_CHARACTERS = 4_000_000
MAX_JSON_CHARACTERS = 100_000_000  # of a JSON list, which is held whole
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIX = ".parquet"
OTHER_SUFFIXES = (".xlsx", ".xls", ".ods", ".feather", ".arrow", ".pkl", ".gz", ".zip", ".zst")
HEADER_WITHIN = 50  # lines
NO_DELIMITER = "\0"  # `read_lines` lets none through

Lines = Iterable[tuple[int, str]]
Rows = Iterator[tuple[int, dict[str, Any]]]

# Bytes that did not decode, or the zeros of UTF-16 read as a narrower encoding.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[[\s\[]*(["{]|$))')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# Text that already has an apostrophe there gets one more, so that taking one off is always right.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d+)?")


class _Columns(NamedTuple):
    choices: Sequence[Sequence[str]]  # a row needs every column of one of these
    optional: Sequence[str]

    def are_among(self, titles: Iterable[str]) -> bool:
        present = set(map(folded, titles))
        return any(present.issuperset(map(folded, choice)) for choice in self.choices)

    def keys(self, titles: Sequence[str], where: object) -> list[str]:
        """The titles, with the named columns spelled as the caller spells them."""
        if not self.are_among(titles):
            raise InputError(f"{where}: {self.missing(titles)}")
        known = {folded(column): column for column in chain(self.optional, *self.choices)}
        keys = [known.get(folded(title), title) for title in titles]
        if twice := [key for key, times in Counter(keys).items() if times > 1]:
            raise InputError(f"{where}: there are two columns named {twice[0]!r:.80}.")
        return keys

    def missing(self, titles: Sequence[str]) -> str:
        present = set(map(folded, titles))
        absent = ([repr(c) for c in choice if folded(c) not in present] for choice in self.choices)
        found = ", ".join(f"{title!r:.40}" for title in titles[:30]) or "none"
        return f"there is no column {', or '.join(map(' and '.join, absent))}. Found: {found}."


def read_input(
    source: PathLike,
    column: str,
    encoding: str = "utf-8",
    optional: Sequence[str] = (),
    alternatives: Sequence[Sequence[str]] = (),
) -> Rows:
    """Yield each row that is not empty, with the line that it starts on. "-" is standard input.

    A line of plain text, or a JSON item that is not an object, comes as {column: item}. A table or
    an object needs `column`, or all the columns of one of `alternatives`. Named columns match in
    any letter case, and are keyed as given here.
    """
    return _read(source, _Columns([(column,), *alternatives], optional), encoding)


def read_rows(
    path: Path, required: Sequence[str], encoding: str = "utf-8", optional: Sequence[str] = ()
) -> Rows:
    """`read_input` for a table that needs several columns. Of Parquet, it reads no others."""
    columns = _Columns([required], optional)
    if path.suffix.lower() == PARQUET_SUFFIX:
        return _parquet_rows(path, columns, named_only=True)
    return _read(path, columns, encoding)


def source_name(source: PathLike) -> str:
    return "standard input" if os.fspath(source) == STANDARD_INPUT else os.fspath(source)


def location(source: PathLike, number: int) -> str:
    """Where a row is, for a message."""
    unit = "row" if Path(source).suffix.lower() == PARQUET_SUFFIX else "line"
    return f"{source_name(source)}, {unit} {number}"


def _read(source: PathLike, columns: _Columns, encoding: str) -> Rows:
    path, name = Path(source).expanduser(), source_name(source)
    suffix = path.suffix.lower()
    if suffix in OTHER_SUFFIXES:
        raise InputError(f"Cannot read {name}: save it as .txt, .jsonl, .csv, .tsv or .parquet.")
    if suffix == PARQUET_SUFFIX:
        yield from _parquet_rows(path, columns)
        return

    file = sys.stdin.fileno() if os.fspath(source) == STANDARD_INPUT else path
    rest = read_lines(file, encoding, name)
    first = next((numbered for numbered in rest if numbered[1].strip()), (0, ""))
    lines = chain([first], rest)
    # Where the name does not tell the format, the first line does.
    if suffix in CSV_SUFFIXES:
        yield from _csv_rows(lines, name, columns, suffix)
    elif suffix in JSON_SUFFIXES or (suffix != ".txt" and _OPENS_JSON.match(first[1])):
        for number, item in _json_items(lines, name, suffix):
            row = item if isinstance(item, dict) else {columns.choices[0][0]: item}
            keys = columns.keys(list(row), f"{name}, line {number}")
            yield number, dict(zip(keys, row.values(), strict=True))
    elif any(
        columns.are_among(row.cells) and (suffix != ".txt" or (row.cells[1:] and delimiter == "\t"))
        for delimiter in ",;\t"  # spreadsheets save tab-separated tables as .txt
        for row in _split([first], delimiter)
    ):
        logger.info("Reading %s as a table, since its first line is a header.", name)
        yield from _csv_rows(lines, name, columns, suffix)
    else:
        (key,) = columns.keys(columns.choices[0][:1], f"{name} is plain text")
        yield from ((n, {key: line.removesuffix("\n")}) for n, line in lines if line.strip())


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


def _json_items(lines: Lines, name: str, suffix: str) -> Iterator[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one JSON list."""
    filled = (numbered for numbered in lines if numbered[1].strip())
    head = list(islice(filled, 2))
    if not head:
        return
    first = head[0][1].strip()
    is_lines = suffix in (".jsonl", ".ndjson")
    try:
        json.loads(first)
        is_lines = is_lines or len(head) > 1
    except (ValueError, RecursionError):
        is_lines = suffix != ".json" and first != "{" and not first.startswith("[")
    if is_lines:
        yield from ((n, _parse_json(line.strip(), name, n)) for n, line in chain(head, filled))
        return

    parts, size, last = [], 0, 0
    for number, line in chain(head, filled):
        parts.append("\n" * (number - last - 1) + line)
        size, last = size + len(line), number
        if size > MAX_JSON_CHARACTERS:
            raise InputError(f"{name} passes {MAX_JSON_CHARACTERS:,} characters: use JSON Lines.")
    text = "".join(parts)
    whole = _parse_json(text, name, 1)
    if not isinstance(whole, list):
        yield head[0][0], whole
        return
    number, start, end = 1, 0, text.index("[") + 1
    for item in whole:
        previous, start = start, _BETWEEN_ITEMS.match(text, end).end()  # type: ignore[union-attr]
        number += text.count("\n", previous, start)
        end = json.JSONDecoder().raw_decode(text, start)[1]
        yield number, item


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as failure:
        line = first_line + getattr(failure, "lineno", 1) - 1
        reason = getattr(failure, "msg", "too large or too deep")
        raise InputError(
            f"{name}, line {line}: not JSON ({reason}). Give one list, or one item a line."
        ) from None


def _parquet_rows(path: Path, columns: _Columns, named_only: bool = False) -> Rows:
    """Rows are numbered from 1."""
    parquet = import_pyarrow().parquet
    with reading(path), parquet.ParquetFile(path) as file:
        titles, named = file.schema_arrow.names, set(chain(columns.optional, *columns.choices))
        keys = dict(zip(titles, columns.keys(titles, path), strict=True))
        parts = file.iter_batches(
            1024, columns=[title for title in titles if keys[title] in named or not named_only]
        )
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            if any(value is not None for value in row.values()):
                yield number, {keys[title]: value for title, value in row.items()}


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise Error("Parquet files need pyarrow: pip install pyarrow") from None
    return pyarrow


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _csv_rows(lines: Lines, name: str, columns: _Columns, suffix: str) -> Rows:
    lines = iter(lines)
    head = list(islice(lines, HEADER_WITHIN))
    header = _find_header(head, name, columns, is_named=suffix in CSV_SUFFIXES)
    titles = [cell.strip() or f"column {n}" for n, cell in enumerate(header.cells, 1)]
    is_ours = is_job_output(titles)
    titles = list(map(_unescape_formula, titles)) if is_ours else titles
    keys = columns.keys(titles, f"{name}, line {header.first_line}")
    unnamed = [key for key, cell in zip(keys, header.cells, strict=True) if not cell.strip()]
    # In a file of one column, a comma can only be part of the text.
    delimiter = header.delimiter if keys[1:] else NO_DELIMITER
    # Many programs write TSV with no quoting, where a text may open with a stray quote.
    is_tsv = delimiter == "\t" or (suffix == ".tsv" and not keys[1:])
    may_be_unquoted = is_tsv and '"' not in dict(head)[header.first_line]

    body = chain((line for line in head if line[0] > header.last_line), lines)
    for number, cells in _records(body, header.last_line, delimiter, name):
        where = f"{name}, line {number}"
        if cells == header.cells and not keys[1:]:
            raise InputError(
                f"{where} may be a row, or the header of a joined file. Delete it, or save the "
                "rows as .txt, with no header."
            )
        if cells == header.cells or not "".join(cells).strip():
            continue  # joined files repeat their header
        if may_be_unquoted and any(
            "\n" in cell and (not keys[1:] or re.search(r"[^\t\n]\t", cell)) for cell in cells
        ):
            raise InputError(
                f'{where}: a " opens a cell that takes in the lines below, which look like rows. '
                "If it is part of the text, double it and put quotes around the cell. If the "
                "cell is meant, put quotes around the header's names."
            )
        if "".join(cells[len(keys) :]).strip():
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {len(keys)}. "
                f"Put double quotes around a cell that holds {delimiter!r}."
            )
        cells = list(map(_unescape_formula, cells)) if is_ours else cells
        row = dict(zip(keys, cells + [""] * len(keys), strict=False))
        yield number, {key: cell for key, cell in row.items() if cell or key not in unnamed}


def _find_header(
    head: Sequence[tuple[int, str]], name: str, columns: _Columns, is_named: bool
) -> _Record:
    """The first row that has the columns, under whichever delimiter, unless it may be data."""
    rows = [row for delimiter in ",;\t" for row in _split(head, delimiter)]
    if not rows:
        raise InputError(f"{name} has no header. It needs: {', '.join(columns.choices[0])}.")
    found = [row for row in rows if columns.are_among(row.cells)]
    if not found:
        # With a title above it, the header is still among the first rows of several cells.
        likeliest = min(rows, key=lambda row: (row.filled < 2, row.first_line))
        raise InputError(f"{name}: {columns.missing(likeliest.cells)}")
    header = min(found, key=lambda row: (row.last_line, -len(row.cells)))
    alike = [row for row in rows if row.delimiter == header.delimiter]
    above, below = alike[: alike.index(header)], alike[alike.index(header) + 1 :]
    as_wide = sum(len(row.cells) == len(header.cells) for row in below)
    is_grid = header.filled == 1 or 2 * as_wide >= len(below)
    if not above:
        if is_named or is_grid:
            return header
        raise InputError(
            f"{name}, line {header.first_line} may be a header or a text, as the lines below have "
            "other numbers of cells. Name the file .csv or .txt to say which."
        )
    # A title has fewer cells than the header. Over one column, it needs a blank line or a mark.
    is_apart = header.filled == 1 and above[-1].last_line + 1 < header.first_line

    def may_be_data(row: _Record) -> bool:
        if row.cells[0].startswith("```"):  # the fence that closes it would become a row
            return True
        is_comment = header.filled == 1 and row.cells[0].startswith(("# ", "sep="))
        return row.filled >= header.filled and not (is_apart or is_comment)

    data = next(filter(may_be_data, above), None)
    if data is not None or not is_grid:
        data = data or above[0]
        raise InputError(
            f"{name}, line {data.first_line}: {columns.missing(data.cells)} If the header is line "
            f"{header.first_line}, delete the lines above it."
        )
    logger.info("%s: skipping what is above the header on line %d.", name, header.first_line)
    return header


def _split(head: Sequence[tuple[int, str]], delimiter: str) -> Iterator[_Record]:
    reader = csv.reader((line for _, line in head), delimiter=delimiter, skipinitialspace=True)
    read = 0
    with suppress(csv.Error):  # either the wrong delimiter, or a bad row that `_records` reports
        for cells in reader:
            if "".join(cells).strip():
                yield _Record(head[read][0], head[reader.line_num - 1][0], cells, delimiter)
            read = reader.line_num


def _records(
    lines: Lines, after: int, delimiter: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    start, size = after + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise _too_long(name, start)
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = after + reader.line_num + 1, 0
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


def is_job_output(columns: Collection[str]) -> bool:
    """Whether a table or a row with these columns is one that a job wrote."""
    return all(column in columns for column in ("index", "prompt", "text", "tokens", "steer"))


def escape_formula(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _unescape_formula(text: str) -> str:
    return text[1:] if escape_formula(text[1:]) == text != "" else text


def folded(name: str) -> str:
    """One spelling for names that read alike: macOS stores é as two characters."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _too_long(name: object, number: int) -> InputError:
    return InputError(f"{name}, line {number}: a row may have {MAX_ROW_CHARACTERS:,} characters.")
