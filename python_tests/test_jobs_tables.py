"""Jobs that read Parquet, and write CSV, TSV or Parquet."""

import csv
import datetime
import json
import re
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import test_jobs
from pyarrow import parquet
from test_jobs import files, written

job, batches = test_jobs.job, test_jobs.batches  # fixtures

NOTES = ['a, "b"\nc', "é東😀", " padded ", "NA", "", "007", "-1.5", "a;b\tc", "x\r\ny"]
FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =1", "\t=1", "'=1"]


def write_input(rows):
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))


def read_back(name):
    """As docs/batch-jobs.md says to."""
    if name.endswith(".parquet"):
        return pd.read_parquet(name)
    separator = "\t" if name.endswith(".tsv") else ","
    frame = pd.read_csv(name, sep=separator, keep_default_na=False)
    return frame.replace(r"^'(?='*(?:\s*[=+\-@]|[\t\r]))", "", regex=True)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_pandas_reads_every_value_back_in_the_inputs_order(job, name):
    notes = NOTES + FORMULAS
    write_input(
        {"prompt": note, "length": 1 + i % 3, "note": note, "id": 2**60 + i, "Text": i / 4}
        for i, note in enumerate(notes)
    )
    rows = job(f"--input in.jsonl --output {name} --steer sports --json").rows
    frame = read_back(name)
    for field in ("index", "prompt", "text", "completion", "seed", "passes", "finish_reason"):
        assert frame[field].tolist() == [row[field] for row in rows]
    assert frame["prompt"].tolist() == frame["note"].tolist() == notes
    assert frame["id"].tolist() == [2**60 + i for i in range(len(notes))]
    assert frame["meta_Text"].tolist() == [i / 4 for i in range(len(notes))]
    assert list(map(json.loads, frame["steer"])) == [row["steer"] for row in rows]
    as_list = list if name.endswith(".parquet") else json.loads
    assert list(map(as_list, frame["tokens"])) == [row["tokens"] for row in rows]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv", "out.parquet"])
def test_a_jobs_output_reads_back_as_input(job, name):
    texts = [*FORMULAS, "'quoted", "a\tb\nc", "-1.5"]
    write_input({"prompt": text} for text in texts)
    first = job(f"--input in.jsonl --output {name} --steer sports --json").rows
    again = job(f"--input {name} --output again.jsonl --json").rows
    assert {row["prompt"]: row["text"] for row in again} == {r["prompt"]: r["text"] for r in first}
    other = job(f"--input {name} --output other.jsonl --steer formal=2 --json").rows
    assert [row["steer"] for row in other] == [{"formal": 2}] * len(texts)


def test_no_cell_of_a_csv_is_a_formula(job):
    write_input({"prompt": text, text: text} for text in FORMULAS)
    job("--input in.jsonl --output out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {f"'{text}" for text in FORMULAS} <= set(cells)
    assert not any(re.match(r"\s*[=+\-@]", cell) for cell in cells)


def test_a_column_of_mixed_kinds_becomes_text_in_parquet(job):
    values = [1, "a", {"b": [None]}, None, 2**70]
    write_input({"prompt": "a", "mixed": value} for value in values)
    job("--input in.jsonl --output out.parquet")
    found = parquet.read_table("out.parquet")["mixed"].to_pylist()
    assert found == ["1", "a", '{"b": [null]}', None, str(2**70)]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_stopped_job_resumes_to_the_same_table(job, batches, name):
    def stop(tasks):
        if len(batches) == 9:
            raise KeyboardInterrupt

    job(f"--seed 1 --output whole-{name}")
    batches.clear()
    batches.before = stop
    assert job(f"--seed 1 --output {name} --batch-size 4").status != 0
    assert not Path(name).exists() and len(written(Path(f"{name}.rows.jsonl"))) == 8
    batches.before = lambda tasks: None
    assert job(f"--output {name}").status == 0
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_a_crash_as_the_table_is_replaced_loses_nothing(job, monkeypatch):
    job("--output out.csv")
    before = Path("out.csv").read_bytes()
    with monkeypatch.context() as patch:
        real = Path.replace
        patch.setattr(Path, "replace", lambda a, b: 1 / 0 if b.suffix == ".csv" else real(a, b))
        with pytest.raises(ZeroDivisionError):
            job("--output out.csv -n 2")
    assert Path("out.csv").read_bytes() == before
    assert job("--output out.csv -n 2").status == 0
    frame = read_back("out.csv")
    assert frame["index"].tolist() == [index for p in range(12) for index in (p, 12 + p)]


def test_a_table_that_the_job_did_not_write_is_left_alone(job):
    Path("out.csv").write_text("my notes")
    assert "no rows in out.csv.rows.jsonl" in job("--output out.csv").status
    assert files() == {"out.csv": b"my notes"}
    assert job("--output out.csv --overwrite").status == 0
    whole = files()
    Path("out.csv").write_bytes(whole["out.csv"] + b"my notes")
    assert "is not as this job left it" in job("--output out.csv -n 2").status
    Path("out.csv").rename("edited.csv")
    assert job("--output out.csv").status == 0 and files() == whole


def test_json_lines_that_the_first_release_left_under_a_tables_name_resume(job):
    job()
    whole = written()
    Path("out.csv").write_text("".join(json.dumps(row) + "\n" for row in whole[:5]))
    Path("out.jsonl.job.json").rename("out.csv.job.json")
    for _ in range(2):
        assert job("--output out.csv").status == 0
        assert read_back("out.csv")["text"].tolist() == [row["text"] for row in whole]


def test_a_format_that_cannot_be_written_is_refused_before_any_work(job, batches, monkeypatch):
    assert "cannot write .xlsx" in job("--output out.xlsx").status
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in job("--output out.parquet").status
    assert not batches and not files()


def test_parquet_input_is_the_same_job_as_json_lines(job):
    rows = [
        {"Prompt": "a", "steer": "sports=2", "seed": 7, "day": datetime.date(2024, 2, 1)},
        dict.fromkeys(["Prompt", "steer", "seed", "day"]),
        {"Prompt": "b", "steer": None, "seed": None, "day": None},
    ]
    pd.DataFrame(rows).to_parquet("in.parquet")
    write_input([rows[0] | {"day": "2024-02-01"}, rows[2]])
    found = job("--input in.parquet --seed 1 --json").rows
    assert found == job("--input in.jsonl --seed 1 --json --output other.jsonl").rows


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "there is no column 'prompt'. Found: 'text'"),
        ({"prompt": ["a", "b"], "length": [1, -1]}, "in.parquet, row 2: length must be"),
        ({"prompt": ["a"], "image": [b"\xff"]}, "row 1: A field is binary"),
        ({"prompt": [b"a"]}, "row 1: A prompt is text or token ids"),
        ({"prompt": ["a", "b"], "steer": [{"sports": 2}, {"formal": 1}]}, "row 1: a null in steer"),
        (None, "Cannot read in.parquet"),
    ],
)
def test_bad_parquet_is_named(job, columns, message):
    Path("in.parquet").write_text("prompt\na")
    if columns:
        parquet.write_table(pa.table(columns), "in.parquet")
    assert message in job("--input in.parquet").status
