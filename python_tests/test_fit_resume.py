"""What a fit refuses before it loads the model, and what it takes up again."""

import logging
from types import SimpleNamespace

import pytest
import torch
from fit_support import corpus_rows, small_settings, write_rows
from support import DATA
from typer.testing import CliRunner

from dlmengine import Engine, Error
from dlmengine.cli import app
from dlmengine.fit import memory, pipeline
from dlmengine.fit.dictionaries import given_saes
from dlmengine.fit.run import Run


@pytest.fixture
def command(tiny_with_tokenizer, tmp_path):
    def command(rows):
        arguments = ["fit", "--model", tiny_with_tokenizer["llada"], "--device", "cpu", "--quick"]
        arguments += ["--corpus", write_rows(tmp_path / "c.jsonl", rows), "--poles", "early,late"]
        arguments += ["--out", tmp_path / "run"]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return command


@pytest.mark.parametrize(
    ("rows", "free", "message"),
    [
        (corpus_rows(8) * 9, 10**11, "8 different texts.*dlmengine learn POLE --examples FILE"),
        (corpus_rows(labels=("early", "other")), 10**11, r"no row labelled 'late'.*'other' \(60\)"),
        (corpus_rows(), 10**8, "needs about .* GB with the model's"),
    ],
)
def test_a_fit_is_refused_before_the_model_loads(command, monkeypatch, rows, free, message):
    monkeypatch.setattr(Engine, "load", None)
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    with pytest.raises(Error, match=message):
        command(rows)


def test_an_sae_on_another_layer_than_its_own_is_reported_at_once(tiny_engine, caplog):
    source = DATA / "sae" / "saelens_topk"
    assert list(given_saes(tiny_engine("llada"), [f"1={source}"])) == [1] and not caplog.text
    assert list(given_saes(tiny_engine("llada"), [f"2={source}"])) == [2]
    assert "output of layer 1, by its files, and is put on layer 2" in caplog.text


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_says_how_to_resume(command, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "read_corpus", interrupt)
    with caplog.at_level(logging.INFO, "dlmengine"):
        assert command(corpus_rows()).exit_code == 130
    assert "run the same command to resume" in caplog.text


@pytest.fixture
def stage(tiny_engine, tmp_path):
    """Runs a stage that notes its dtype in a log, and returns the log."""
    engine = tiny_engine("llada")

    def stage(dtype, is_cut_short=False):
        def work(folder):
            with (folder / "log").open("a") as log:
                print(dtype, file=log)
            if is_cut_short:
                interrupt()

        loaded = SimpleNamespace(**vars(engine), dtype=getattr(torch, dtype), digest=engine.digest)
        run = Run.start(tmp_path, loaded, small_settings(engine, ""))
        return (run.stage("saes", [], work, "counted sinks") / "log").read_text().split()

    return stage


def test_work_begun_in_another_dtype_waits_and_is_not_mixed_in(stage, caplog):
    for dtype in ("float32", "bfloat16", "float32", "bfloat16"):
        with pytest.raises(KeyboardInterrupt):
            stage(dtype, is_cut_short=True)
    assert "saes was begun in float32" in caplog.text
    assert stage("float32") == ["float32"] * 3
    assert stage("bfloat16") == ["float32"] * 3
    assert "saes was made in float32" in caplog.text


def test_other_weights_count_as_another_dtype(stage, tiny_engine, monkeypatch, caplog):
    with pytest.raises(KeyboardInterrupt):
        stage("float32", is_cut_short=True)
    monkeypatch.setattr(tiny_engine("llada"), "loading", {"weights": "int8"})
    assert stage("float32") == ["float32"]
    monkeypatch.setattr(tiny_engine("llada"), "loading", {"mask_id": 5})
    with pytest.raises(Error, match="was begun with mask_id None, not 5"):
        stage("float32")


def test_work_begun_by_an_earlier_method_is_kept_apart(stage, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        stage("float32", is_cut_short=True)
    next(tmp_path.glob("stages/*/begun.json")).unlink()  # which the first release did not write
    assert stage("float32") == ["float32"]
    assert "an earlier dlmengine, which counted sinks" in caplog.text
    assert len(list(tmp_path.glob("stages/*/log"))) == 2
