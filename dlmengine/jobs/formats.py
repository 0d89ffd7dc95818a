"""A job's rows as a table: CSV, TSV or Parquet, with `scores` and `meta` spread into columns."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from dlmengine.errors import InputError
from dlmengine.io.tables import (
    CSV_SUFFIXES,
    OTHER_SUFFIXES,
    PARQUET_SUFFIX,
    escape_formula,
    folded,
    import_pyarrow,
)

ROWS_AT_ONCE = 4_096

Row = dict[str, Any]
Column = tuple[str, str | None]  # a row's field, and the key within it if it is spread

_SPREAD = {"scores": "score_", "meta": ""}  # with each one's prefix
_LAST = ("scores", "verified", "tries", "repetitive", "duplicate", "error", "meta")


def is_table(output: Path) -> bool:
    return output.suffix.lower() in (*CSV_SUFFIXES, PARQUET_SUFFIX)


def check_writable(output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix == PARQUET_SUFFIX:
        import_pyarrow()
    elif suffix in OTHER_SUFFIXES and not Path(f"{output}.job.json").exists():
        raise InputError(f"A job cannot write {suffix}. Choose .jsonl, .csv, .tsv or .parquet.")


def write_table(path: Path, suffix: str, read: Callable[[], Iterable[Row]]) -> None:
    """`read` gives the rows in order. It is called twice, so that they are never all held."""
    kinds: dict[Column, set[str]] = {}
    for row in read():
        for column, value in _cells(row).items():
            kinds.setdefault(column, set()).add(_kind(value))
    columns = sorted(kinds, key=lambda c: _LAST.index(c[0]) if c[0] in _LAST else -1)
    rows = ([cells.get(column) for column in columns] for cells in map(_cells, read()))
    if suffix.lower() == PARQUET_SUFFIX:
        _write_parquet(path, _titles(columns), [kinds[column] for column in columns], rows)
    else:
        _write_csv(path, _titles(columns), "\t" if suffix.lower() == ".tsv" else ",", rows)


def _cells(row: Row) -> dict[Column, Any]:
    cells: dict[Column, Any] = {}
    for field, value in row.items():
        if field in _SPREAD:
            cells |= {(field, key): inner for key, inner in (value or {}).items()}
        elif field != "verified" or value is not None:
            cells[field, None] = value
    return cells


def _titles(columns: list[Column]) -> list[str]:
    """The user's columns keep their names, unless a column of ours has it."""
    titles = [field if key is None else _SPREAD[field] + key for field, key in columns]
    ours = {
        folded(title) for title, (field, _) in zip(titles, columns, strict=True) if field != "meta"
    }
    for place, (field, _) in enumerate(columns):
        title = titles[place]
        if field == "meta" and folded(title) in ours:
            while title in titles:
                title = f"meta_{title}"
            titles[place] = title
    return [_as_text(title) for title in titles]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON can hold half a surrogate pair


def _write_csv(path: Path, titles: list[str], delimiter: str, rows: Iterator[list[Any]]) -> None:
    def cell(value: Any) -> Any:
        is_bare = value is None or isinstance(value, int | float)
        return value if is_bare else escape_formula(_as_text(value))

    # Excel reads UTF-8 only after a byte-order mark. Where it splits at semicolons, or at
    # spaces, quotes keep a formula from starting in the middle of a text.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(cell, titles))
        writer.writerows(map(cell, row) for row in rows)


def _kind(value: Any) -> str:
    if isinstance(value, list) and all(_kind(item) == "int" for item in value):
        return "ids"
    if type(value) is int and abs(value) > 2**53:  # no float holds it
        return "long" if abs(value) < 2**63 else "str"
    return type(value).__name__


def _write_parquet(
    path: Path, titles: list[str], kinds: list[set[str]], rows: Iterator[list[Any]]
) -> None:
    arrow = import_pyarrow()
    natural = [
        ({"bool"}, arrow.bool_()),
        ({"int", "long"}, arrow.int64()),
        ({"int", "float"}, arrow.float64()),
        ({"ids"}, arrow.list_(arrow.int64())),
    ]
    present = [found - {"NoneType"} for found in kinds]
    types = [next((t for fit, t in natural if p and p <= fit), arrow.string()) for p in present]
    schema = arrow.schema(zip(titles, types, strict=True))
    with arrow.parquet.ParquetWriter(path, schema) as writer:
        while part := list(islice(rows, ROWS_AT_ONCE)):
            columns = [
                [v if v is None else _as_text(v) for v in values] if t == arrow.string() else values
                for t, values in zip(types, zip(*part, strict=True), strict=True)
            ]
            writer.write_table(arrow.table(columns, schema=schema))
