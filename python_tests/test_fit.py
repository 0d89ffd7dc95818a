"""The whole pipeline, and sweeps of what it makes."""

import json
import logging
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from fit_support import SMALL, corpus_rows, small_settings, write_rows
from support import DATA, MODELS
from test_cli import run
from test_verify import write_classifier
from typer.testing import CliRunner

from dlmengine import Engine, Error, Pack
from dlmengine.cli import app
from dlmengine.fit import words
from dlmengine.fit.pipeline import fit
from dlmengine.fit.run import Run
from dlmengine.io.log import locked
from dlmengine.judges import models as judges
from dlmengine.steering.schedule import SCHEDULES
from dlmengine.sweep.run import METHODS, instruction, load_table, sweep, sweep_settings

pytestmark = pytest.mark.network  # for the judge's embedder


@pytest.fixture(scope="module", autouse=True)
def quick_judges():
    """The embedder is real. GPT-2, which test_evaluate.py covers, would take most of the time."""

    def perplexity(texts):
        return [100 / len(set(text)) for text in texts]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judges, "Embedder", cache(judges.Embedder))
        patch.setattr(judges, "Perplexity", lambda device: perplexity)
        # A random model's text may be one word, which has no bigram at any strength.
        patch.setattr("dlmengine.fit.calibration.LEAST_DISTINCT", 0)
        yield


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("corpus") / "letters.jsonl", corpus_rows())


@pytest.fixture(scope="module")
def fitted(tiny_engine, corpus, tmp_path_factory):
    @cache
    def fitted(family):
        engine, out = tiny_engine(family), tmp_path_factory.mktemp(family)
        fit(engine, small_settings(engine, corpus, sensitivity=True), out)
        return out

    return fitted


@pytest.mark.parametrize("family", MODELS)
def test_a_fit_gives_a_pack_with_every_schedule_and_baseline(tiny_engine, fitted, family):
    engine, pack = tiny_engine(family), Pack.load(fitted(family))
    assert pack.poles == ["early", "late"]
    assert pack.model == engine.identity
    assert pack.made[0]["settings"]["attributes"]["letters"]["corpus"] == "letters.jsonl"
    assert list(Run.open(fitted(family)).saes()) == list(pack.layers)

    def tokens(**steering):
        samples = engine.generate(["a"] * 4, seed=0, length=8, steps=4, **steering)
        return [sample.tokens for sample in samples]

    for schedule in SCHEDULES:
        assert tokens(steer={"late": 50}, schedule=schedule, pack=pack) != tokens()
    for kind in ("contrastive", "probe", "pca"):
        assert tokens(steer={"late": 50}, pack=pack.baseline(kind)) != tokens()


def test_a_rerun_redoes_only_what_changed(tiny_engine, corpus, tmp_path, caplog):
    engine = tiny_engine("llada")
    fit(engine, small_settings(engine, corpus), tmp_path)
    first = (tmp_path / "pack.safetensors").read_bytes()

    def redone(**changes):
        caplog.clear()
        with caplog.at_level(logging.INFO, "dlmengine"):
            fit(engine, small_settings(engine, corpus, **changes), tmp_path)
        return [line.partition(":")[0] for line in caplog.messages if ": done in" in line]

    assert redone(features_per_pole=2) == ["dynamics", "calibration", "pack"]
    assert redone() == []
    assert (tmp_path / "pack.safetensors").read_bytes() == first
    assert redone(layers="auto")[0] == "probes"


def test_features_that_promote_an_avoided_word_give_way(tiny_engine, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "WORDS_SCREENED", 2)  # the tiny vocabulary has few more than 50
    engine = tiny_engine("llada")

    def promoted(**changes):
        pack = fit(engine, small_settings(engine, corpus, **changes), tmp_path)
        rows = torch.cat([layer.w_dec for layer in pack.layers.values()])
        return [word for row in words.promoted_words(engine, rows, 2) for word in row]

    before = promoted()
    letter = next(word for word in before if len(word) == 1 and word.isalpha())
    after = promoted(avoid_words=[letter.swapcase()])
    assert not any(letter.lower() in word.lower() for word in after)
    assert len(after) == len(before)


KILLED_IN_TRAINING = """
import os, signal, sys
from dlmengine.cli import main
from dlmengine.fit import dictionaries, memory
from dlmengine.sae.train import Trainer

step = Trainer.step
Trainer.step = lambda t, x: os.kill(os.getpid(), signal.SIGKILL) if t.done == 10 else step(t, x)
dictionaries.SECONDS_BETWEEN_CHECKPOINTS, memory.BUFFER_BATCHES = 0, 2
main()
"""


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_pack(
    tiny_with_tokenizer, corpus, tmp_path, monkeypatch, caplog
):
    lines = [f"{k} = {json.dumps(v)}" for k, v in SMALL.items() if k != "sampling"]
    (tmp_path / "small.toml").write_text("\n".join([*lines, "[sampling]", "length=8", "steps=4"]))
    command = ["fit", "--model", str(tiny_with_tokenizer["dream"]), "--corpus", str(corpus)]
    command += ["--poles", "early,late", "--quick", "--config", str(tmp_path / "small.toml")]
    command += ["--device", "cpu", "--out"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_TRAINING, *command, tmp_path / "killed"],
        capture_output=True,
        text=True,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "takes roughly" in killed.stderr

    monkeypatch.setattr("dlmengine.fit.memory.BUFFER_BATCHES", 2)
    with caplog.at_level(logging.INFO, "dlmengine"):
        for name in ("killed", "whole"):
            result = CliRunner().invoke(
                app, [*command, str(tmp_path / name)], catch_exceptions=False
            )
            assert "dlmengine generate" in result.stdout
    assert "saes: resuming at step 8" in caplog.messages
    resumed, whole = (Run.open(tmp_path / name).saes() for name in ("killed", "whole"))
    for layer, sae in whole.items():
        torch.testing.assert_close(resumed[layer].w_enc, sae.w_enc)
    assert Pack.load(tmp_path / "killed").poles == ["early", "late"]


def test_given_saes_replace_training_and_a_poor_one_is_named(tiny_engine, corpus, tmp_path, caplog):
    engine, source = tiny_engine("mdlm"), str(DATA / "sae" / "saelens_topk_layer_norm")
    fit(engine, small_settings(engine, corpus, saes=[source], gate="native"), tmp_path)
    assert "layer 1 explains little" in caplog.text
    assert Run.open(tmp_path).result("saes") is None
    pack = Pack.load(tmp_path)
    assert (list(pack.layers), pack.gate) == ([1], "native")
    assert engine.generate("a", steer="late", pack=pack, length=4, steps=2)[0].steer["late"] > 0
    with pytest.raises(Error, match=r"layer 7 at width 32.*3 layers"):
        fit(engine, small_settings(engine, corpus, saes=[f"7={source}"]), tmp_path)


def test_a_folder_in_use_or_of_another_model_is_refused(tiny_engine, corpus, fitted, tmp_path):
    engine = tiny_engine("dream")
    settings = small_settings(engine, corpus)
    with pytest.raises(Error, match=r"another model \(llada\)"):
        fit(engine, settings, fitted("llada"))
    with locked(tmp_path), pytest.raises(Error, match="Another process"):
        fit(engine, settings, tmp_path)
    (tmp_path / "pack.safetensors").write_bytes(b"someone's")
    with pytest.raises(Error, match="holds a pack"):
        fit(engine, settings, tmp_path)


def test_a_run_refuses_an_edited_model_or_judge(
    tiny_with_tokenizer, tiny_engine, corpus, fitted, tmp_path, monkeypatch
):
    folder, engine = shutil.copytree(fitted("llada"), tmp_path / "run"), tiny_engine("llada")
    settings = small_settings(engine, corpus)
    config = shutil.copytree(tiny_with_tokenizer["llada"], tmp_path / "llada") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 77.0}))
    with pytest.raises(Error, match="begun with other weights, config"):
        fit(Engine.load(config.parent, device="cpu"), settings, folder)
    with pytest.raises(Error, match="fitted with other weights, config"):
        Run.open(folder).load_engine(str(config.parent), "cpu")
    monkeypatch.setattr(judges.Judge, "digests", {judges.EMBEDDER: "retrained"})
    with pytest.raises(Error, match="another version of the judge"):
        fit(engine, settings, folder)


def test_a_fit_with_no_sound_strength_fails(tiny_engine, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("dlmengine.fit.calibration.MOST_PERPLEXITY", 0)
    engine = tiny_engine("llada")
    with pytest.raises(Error, match="No strength of 'early' is sound"):
        fit(engine, small_settings(engine, corpus), tmp_path)
    assert not (tmp_path / "pack.safetensors").exists()


def test_a_sweep_takes_any_pack_with_a_judge_and_refuses_to_mix(tiny_with_tokenizer, tmp_path):
    model = shutil.copytree(tiny_with_tokenizer["llada"], tmp_path / "llada")
    judge = write_classifier(tmp_path / "judge", tiny_with_tokenizer["roberta"], ["calm", "wild"])
    pack = DATA / "release_2/learned.safetensors"
    flags = ["sweep", pack, "--model", model, "--device", "cpu", "-n", 2, "--out", tmp_path]
    assert "no judge for 'calm'. Name one with --judge" in run(*flags).status
    flags += ["--judge", judge]
    assert f"Judge of calm: {judge}" in run(*flags).out
    uniform = [p.strength for p in load_table(tmp_path).points if p.method == "uniform"]
    assert uniform == [0.4, 0.65, 1, 1.6, 2.5]

    samples = (tmp_path / "samples.jsonl").read_bytes()
    for folder, change, message in (
        (judge, {"layer_norm_eps": 0.1}, "another version of the judge"),
        (model, {"rope_theta": 77.0}, "other weights, config"),
    ):
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
        assert message in run(*flags).status
    assert (tmp_path / "samples.jsonl").read_bytes() == samples


def test_a_sweep_keeps_its_samples_resumes_and_reselects(
    tiny_engine, fitted, tmp_path, monkeypatch
):
    engine, single = tiny_engine("llada"), Pack.load(fitted("llada"))
    letters = single.attributes["letters"]
    twin = replace(
        letters,
        poles=[pole.model_copy(update={"name": pole.name + "2"}) for pole in letters.poles],
        judge=letters.judge.model_copy(update={"labels": {"early2": "other", "late2": "late"}}),
    )
    pack = single.merge(replace(single, attributes={"twin": twin}))
    changes = {"samples": 3, "strengths": [1, 30], "prompts": ["a"], "sampling": SMALL["sampling"]}
    changes |= {"most_perplexity": 1e9, "least_distinct": 0}

    def run(**more):
        return sweep(engine, pack, sweep_settings(engine, pack, changes | more), tmp_path)

    table = run()
    assert load_table(tmp_path) == table
    assert table.judges["letters"] == f"a logistic head on {judges.EMBEDDER}"
    both = [point for point in table.points if point.targets == ["early", "early2"]]
    assert [point.method for point in both if point.is_chosen] == ["unsteered", *METHODS]
    uniform = [point for point in both if point.method == "uniform"]
    assert max(uniform, key=lambda point: point.summary.control).is_chosen
    assert {point.interference is None for point in both} == {True}
    assert all(p.interference is not None for p in table.points if len(p.targets) == 1)

    assert all(text[0] == "a" for p in both if p.method == "prompt" for text in p.texts)

    log = tmp_path / "samples.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole[:-40])
    assert [point.texts for point in run().points] == [point.texts for point in table.points]
    assert log.read_bytes().count(b"\n") == whole.count(b"\n")

    monkeypatch.setattr(engine.model, "embed", None)
    assert not any(point.passes for point in run(most_perplexity=1).points)
    with pytest.raises(Error, match="Did you mean 'probe'"):
        run(methods=["prob"])


def test_the_sweep_command_prints_the_table_and_its_judges(fitted):
    arguments = ["sweep", str(fitted("sedd")), "-n", "2", "--methods", "uniform,optimal,pca"]
    result = CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)
    for expected in ("unsteered", "optimal", "pca", judges.EMBEDDER, "raises perplexity"):
        assert expected in result.stdout
    assert len(load_table(fitted("sedd") / "sweep").points) == 1 + 3 * 20  # the recipe's strengths


def test_instructions_are_those_of_table_23():
    assert instruction(["informal", "sports"]) == "Write about sports informally: "
    assert instruction(["sports", "positive"]) == "Write in positive sentiment about sports: "


def test_a_fit_reads_rounded_weights_and_says_so(tiny_with_tokenizer, corpus, tmp_path):
    engine = Engine.load(tiny_with_tokenizer["llada"], device="cpu", weights="int8")
    pack = fit(engine, small_settings(engine, corpus, avoid_words=["zz"]), tmp_path)
    assert pack.made[0]["dtype"] == "float32 with int8 weights"
    assert Run.open(tmp_path).load_engine(device="cpu").pack.poles == ["early", "late"]
