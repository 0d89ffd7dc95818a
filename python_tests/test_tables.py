"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import subprocess
import sys

import pytest

from dlmengine.errors import InputError
from dlmengine.io.tables import MAX_ROW_CHARACTERS, read_input, read_rows

ROWS = [{"text": "Café, 東京", "label": "1"}, {"text": 'two\n"lines"', "label": "2"}]
CSV = 'text,label\n"Café, 東京",1\n"two\n""lines""",2\n'
JSONL = '{"text": "Café, 東京", "label": "1"}\n{"text": "two\\n\\"lines\\"", "label": "2"}\n'

ANY_FILE = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "letter case": lambda text: text.replace("text", "TEXT").replace("label", "Label"),
}
TABLES = {
    "semicolons": 'text;label\nCafé, 東京;1\n"two\n""lines""";2\n',
    "tabs": 'text\tlabel\nCafé, 東京\t1\n"two\n""lines"""\t2\n',
    "title": "Reviews of 2024,\n,\n" + CSV,
    "separator hint": "sep=,\n" + CSV,
    "empty rows": CSV + ",\n,\n",
    "spaces": 'text , label\n"Café, 東京", 1\n"two\n""lines""", "2"\n',
    "empty columns": 'text,label,,\n"Café, 東京",1,,\n"two\n""lines""",2,,\n',
    "two files joined": 'text,label\n"Café, 東京",1\n\ufefftext,label\n"two\n""lines""",2\n',
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, required=("text", "label"), **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(path, required, **options))

    return read


@pytest.mark.parametrize("saved", ANY_FILE)
@pytest.mark.parametrize(
    ("name", "clean"), [("a.csv", CSV), ("a.JSONL", JSONL)], ids=["csv", "json"]
)
def test_any_way_of_saving_gives_the_same_rows(read, name, clean, saved):
    assert [row for _, row in read(name, ANY_FILE[saved](clean))] == ROWS


@pytest.mark.parametrize("saved", TABLES)
def test_any_way_of_saving_a_table_gives_the_same_rows(read, saved):
    assert [row for _, row in read("a.csv", TABLES[saved])] == ROWS


def test_rows_are_numbered_by_the_line_they_start_on(read):
    assert [n for n, _ in read("a.csv", 'Title\ntext,label\n"a\nb",1\n\nc,2\n')] == [3, 6]
    assert [n for n, _ in read("a.jsonl", "\n" + JSONL)] == [2, 3]


def test_a_single_column_keeps_its_commas(read):
    rows = read("a.csv", 'Text\nwell, yes; no\n"a, b"\n', ["text"])
    assert rows == [(2, {"text": "well, yes; no"}), (3, {"text": "a, b"})]


def test_other_columns_keep_their_names_and_short_rows_are_filled(read):
    rows = read("a.csv", ",Text,SEED,Note\n0,a\n", ["text"], optional=["seed"])
    assert rows == [(2, {"column 1": "0", "text": "a", "seed": "", "Note": ""})]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(read, encoding):
    content = "text,label\nCafé,1\n".encode(encoding)
    with pytest.raises(InputError, match=r"a\.csv, line \d: .*--encoding"):
        read("a.csv", content)
    assert read("a.csv", content, encoding=encoding) == [(2, {"text": "Café", "label": "1"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.jsonl", JSONL.replace('"2"}', '"2'), "bad.jsonl, line 2: not JSON"),
        ("bad.jsonl", "[1, 2]", "line 1: there is no column 'label'"),
        ("bad.jsonl", "[" * 100_000, "line 1: not JSON"),
        ("bad.jsonl", JSONL + '{"text": "a", "y": 1}', "line 3: .* 'label'. Found: 'text', 'y'"),
        ("bad.csv", "Title\nbody;label\na;1\n", "no column 'text'. Found: 'body', 'label'"),
        ("bad.csv", "", "has no header"),
        ("bad.csv", "text,label,Text\n", "line 1: there are two columns named 'text'"),
        ("bad.csv", "text,label\na,1\nwell, yes,2\n", "line 3: 3 cells, but the header has 2"),
        ("bad.csv", 'text,label\na,1\n"open,2\nb,3\n', 'line 3: a cell that opens with "'),
        ("bad.csv", "text,label\n" + "a" * 200_000 + ",1", "line 2: .* passes 131,072 characters"),
        ("bad.jsonl", "a" * (MAX_ROW_CHARACTERS + 1), "line 1: a row may have 4,000,000"),
        ("bad.csv", "text,label\n" + '"a\n",' * 1_000_000, "line 2: a row may have 4,000,000"),
        ("bad.xlsx", CSV, "save it as .txt, .jsonl, .csv, .tsv or .parquet"),
        ("bad.txt", "a\nb\n", "is plain text: there is no column 'label'"),
        ("bad.json", '[\n\n"a",\n"b" "c"]', "line 4: not JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_gets_its_cause(read, name, content, message):
    limit = csv.field_size_limit()
    with pytest.raises(InputError, match=message):
        read(name, content)
    assert csv.field_size_limit() == limit


def test_a_missing_file_and_an_unknown_encoding_are_named(read, tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv: No such file"):
        list(read_rows(tmp_path / "gone.csv", ["text"]))
    with pytest.raises(InputError, match="--encoding 'klingon'"):
        read("a.csv", CSV, encoding="klingon")


def test_reading_needs_no_torch():
    code = "import sys, dlmengine.io.tables; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def read_any(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_text(content)
        return list(read_input(tmp_path / name, "prompt", **options))

    return read


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.txt", "a, b\n\nc\n", [1, 3]),
        ("a", "a, b\nc", [1, 2]),
        ("a.json", '["a, b", "c"]', [1, 1]),
        ("a.json", '\n[\n "a, b",\n\n {\n"Prompt": "c"}\n]\n', [3, 5]),
        ("a.json", '{"prompt": "a, b"}\n{"prompt": "c"}', [1, 2]),
        ("a.jsonl", '"a, b"\n{"PROMPT": "c"}', [1, 2]),
        ("a.jsonl", '[\n"a, b",\n"c"]', [2, 3]),
        ("a", '[{"prompt": "a, b"}, "c"]', [1, 1]),
        ("a.csv", "sep=,\n# Exported today\nprompt\na, b\nc", [4, 5]),
        ("a.csv", "\nMy prompts\n\nprompt\na, b\nc", [5, 6]),
    ],
)
def test_every_format_gives_the_same_rows(read_any, name, content, lines):
    assert read_any(name, content) == [(lines[0], {"prompt": "a, b"}), (lines[1], {"prompt": "c"})]


def test_pairs_and_other_columns_may_stand_in(read_any):
    others = {"alternatives": [("question", "reply"), ("messages",)]}
    pairs = [(1, {"prompt": ["a", "b"]}), (2, {"prompt": ["c", "d"]})]
    assert read_any("a.json", '[["a", "b"],\n["c", "d"]]') == pairs
    assert read_any("a.jsonl", '["a", "b"]\n["c", "d"]') == pairs
    assert read_any("a.jsonl", '["a", "b"]') == pairs[:1]
    assert read_any("a.json", '{\n"Messages": []\n}', **others) == [(1, {"messages": []})]
    assert read_any("a.csv", "Question,REPLY\na,b", **others) == [
        (2, {"question": "a", "reply": "b"})
    ]
    with pytest.raises(InputError, match="no column 'prompt', or 'reply', or 'messages'"):
        read_any("a.csv", "question,answer\na,b", **others)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,kind\na,b\nc,prompt\nd,e", "line 1: there is no column 'prompt'.* line 3"),
        ("a.csv", "Title\ntext;kind\nc;prompt\nd;e", "line 2: there is no column"),
        ("a.csv", "text\nfirst\nprompt\nlast", "line 1: there is no column"),
        ("a.csv", "text\nBe quick, prompt, and kind\nlast", "line 1: there is no column"),
        ("a.tsv", "text\tkind\nquick, prompt, kind\ta\nb\tc", "line 1: there is no column"),
        ("a", "Be quick, prompt, and kind\nlast", "line 1 may be a header or a text"),
        ("a.csv", "```csv\nprompt,id\na,1\n```", "line 1: there is no column"),
        ("a.csv", "prompt\na\nprompt\nb", "line 3 may be a row"),
        ("a.tsv", 'id\tprompt\n1\t"never\n2\tfine\n3\tseven"\n4\tok', 'line 2: a " opens'),
        ("a.tsv", 'prompt\tid\n"never\t1\nseven"\t2\n', 'line 2: a " opens'),
        ("a.tsv", 'prompt\n"never\nfine\nseven"\n', 'line 2: a " opens'),
    ],
)
def test_an_ambiguous_file_gets_its_line_named_and_loses_no_row(read_any, name, content, message):
    with pytest.raises(InputError, match=message):
        read_any(name, content)


def test_a_quoted_tsv_keeps_its_tabs_and_lines(read_any):
    for header, cell in (("prompt\tid", "if a:\n\tb"), ('"prompt"\t"id"', "a\t1\nb")):
        assert read_any("a.tsv", f'{header}\n"{cell}"\t2') == [(2, {"prompt": cell, "id": "2"})]
