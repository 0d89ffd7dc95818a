import csv

import pyarrow as pa
import pytest
import torch
from fit_support import corpus_rows, small_settings, write_rows
from pyarrow import parquet

from dlmengine import Error
from dlmengine.fit import corpus as corpora
from dlmengine.fit.pipeline import fit


@pytest.fixture
def read(tiny_engine):
    def read(path, attribute=(), **changes):
        settings = small_settings(tiny_engine("llada"), path, attribute, **changes)
        return corpora.read_corpus(settings, torch.device("cpu"))

    return read


def test_judges_saes_and_features_never_share_a_text(read, tmp_path):
    found = read(write_rows(tmp_path / "c.jsonl", corpus_rows() * 2))
    texts = found.attributes["letters"]
    judged = {text for part in texts.judging.values() for text in part}
    assert list(texts.judging) == ["early", "late", "other"]
    assert [len(part) for part in texts.fitting.values()] == [45, 45]
    assert not judged & {*found.training, *found.held_out, *texts.fitting["early"]}
    assert not set(found.training) & set(found.held_out)
    assert any(set(text) <= set("klmnop ") for text in found.training)


def test_only_a_bounded_sample_is_kept(read, tmp_path):
    found = read(write_rows(tmp_path / "c.jsonl", corpus_rows(3000)), general_texts=100)
    assert len(found.training) + len(found.held_out) <= 100
    assert all(len(part) <= 500 for part in found.attributes["letters"].judging.values())


def test_a_row_limit_samples_the_whole_of_a_sorted_file(read, tmp_path):
    rows = sorted(corpus_rows(400, ("early", "late")), key=lambda row: row["label"])
    found = read(write_rows(tmp_path / "c.jsonl", rows), {"most_rows": 300}).attributes["letters"]
    judged = [len(part) for part in found.judging.values()]  # a quarter of each label's rows
    assert 73 <= sum(judged) <= 75 and min(judged) > 30


def test_every_format_and_spelling_gives_the_same_corpus(read, tmp_path, monkeypatch):
    rows = corpus_rows()
    expected = read(write_rows(tmp_path / "c.jsonl", rows))

    with (tmp_path / "c.csv").open("w", newline="", encoding="utf-8-sig") as file:
        lines = [[row["text"], f" {row['label'].title()}"] for row in rows]
        csv.writer(file, delimiter=";").writerows([["My corpus"], [], ["Text", "LABEL"], *lines])
    assert read(tmp_path / "c.csv") == expected

    codes = {"early": 1, "late": 0, "other": 2}
    table = {"Text": [r["text"] for r in rows], "label": [float(codes[r["label"]]) for r in rows]}
    parquet.write_table(pa.table(table), tmp_path / "c.parquet")
    names = {"names": {str(code): name for name, code in codes.items()}}
    assert read(tmp_path / "c.parquet", names) == expected

    asked = []
    monkeypatch.setattr(
        corpora, "download", lambda *a, **k: asked.append((a, k)) or tmp_path / "c.parquet"
    )
    assert read("hf://datasets/owner/name/data/c.parquet", names) == expected
    assert asked == [(("owner/name", "data/c.parquet"), {"repo_type": "dataset"})]


def test_an_accent_matches_however_it_is_stored(read, tmp_path):
    spellings = ["\u00e9t\u00e9", "e\u0301te\u0301", "E\u0301T\u00c9"]
    rows = [
        row | {"label": spellings[i // 3 % 3]} if row["label"] == "early" else row
        for i, row in enumerate(corpus_rows())
    ]
    found = read(write_rows(tmp_path / "c.jsonl", rows), {"poles": [spellings[0], "late"]})
    assert list(found.attributes["letters"].judging) == [spellings[0], "late", "other"]


def test_labels_from_a_score_or_a_judge(read, tmp_path, monkeypatch):
    scores = {"early": 1, "late": "-1.5", "other": 0.2}
    rows = [{"text": row["text"], "rating": scores[row["label"]]} for row in corpus_rows()]
    path = write_rows(tmp_path / "c.jsonl", rows)

    def judge(texts):
        return {"early": [1.0 if text < "g" else 0.5 if text < "q" else 0.0 for text in texts]}

    monkeypatch.setattr(corpora, "Judge", lambda *_: judge)
    spec = {"model": "any", "labels": {"early": "a", "late": "b"}}
    for attribute in (
        {"score_column": "rating", "thresholds": [1, -1]},
        {"label_by_judge": True, "thresholds": [0.9, 0.1], "judge": spec},
    ):
        fitting = read(path, attribute).attributes["letters"].fitting
        assert set("".join(fitting["early"])) == set("abcdef ")
        assert set("".join(fitting["late"])) == set("uvwxyz ")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "class": "early"}], "label.*class"),
        (corpus_rows(labels=("early", "other")), r"no row labelled 'late'.*'other' \(60\)"),
        ([{"text": " ", "label": "early"}, {"text": None, "label": "late"}], "column is empty"),
        (corpus_rows(49), "49 different texts labelled 'early'.*50 or more"),
        ([{"text": ["a"], "label": "early"}], "line 1: text must be text"),
    ],
)
def test_a_bad_corpus_is_refused_before_any_training(tiny_engine, tmp_path, rows, message):
    engine = tiny_engine("llada")
    settings = small_settings(engine, write_rows(tmp_path / "c.jsonl", rows))
    with pytest.raises(Error, match=message):
        fit(engine, settings, tmp_path / "run")
    assert not list(tmp_path.glob("run/stages/saes*"))


def test_a_few_empty_texts_are_counted_aloud(read, tmp_path, caplog):
    read(write_rows(tmp_path / "c.jsonl", [*corpus_rows(), {"text": "", "label": "late"}]))
    assert "left out 1 rows whose text is empty" in caplog.text
