"""The two promises: what earlier releases wrote is still written, and what they stored opens."""

import json
import logging
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from support import DATA, mixed_requests
from typer.testing import CliRunner

from dlmengine import Pack
from dlmengine.analysis import write_report
from dlmengine.bench.run import bench
from dlmengine.cli import app
from dlmengine.fit.run import Run
from dlmengine.io.migrations import earlier_sampling
from dlmengine.io.tables import read_input
from dlmengine.sweep.run import load_table

RELEASE, SECOND = DATA / "release_1", DATA / "release_2"
PACK = Pack.load(RELEASE / "pack.safetensors")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def command(tiny_with_tokenizer, tmp_path):
    """Runs the command line in a copy of what the release stored."""

    def run(*arguments):
        model = ["--model", str(tiny_with_tokenizer["llada"]), "--device", "cpu"]
        result = CliRunner().invoke(app, [*arguments, *model])
        assert result.exit_code == 0, result.exception

    with chdir(shutil.copytree(RELEASE, tmp_path / "stored")):
        yield run


@pytest.mark.parametrize(
    "case", lines(SECOND / "samples.jsonl"), ids=lambda case: f"{case['family']}{case['settings']}"
)
def test_seeds_give_the_latest_releases_samples(tiny_engine, case):
    settings = earlier_sampling(case["family"]) | case["settings"]
    samples = tiny_engine(case["family"]).generate(mixed_requests(), pack=PACK, **settings)
    assert [[sample.tokens, sample.text, sample.seed] for sample in samples] == case["samples"]


def test_a_half_done_job_resumes_to_the_same_rows(command):
    job = ["--input", "prompts.jsonl", "--pack", "pack.safetensors", "--steer", "sports", "-n", "2"]
    command("generate", *job, "--length", "6", "--steps", "3", "--output", "job.jsonl")
    found, whole = (
        sorted(lines(name), key=lambda row: row["index"])
        for name in ("job.jsonl", "job.whole.jsonl")
    )
    assert len(found) == len(whole) == 6
    for new, old in zip(found, whole, strict=True):
        assert {key: new[key] for key in old} == old


@pytest.mark.parametrize("name", ["job.jsonl", "job.csv", "job.tsv", "job.parquet", "ranks.jsonl"])
def test_the_second_releases_jobs_resume_to_the_same_rows(command, name, monkeypatch):
    def table(path):
        return sorted((row for _, row in read_input(path, "prompt")), key=lambda row: row["index"])

    monkeypatch.chdir(shutil.copytree(SECOND, "second"))
    job = [
        "--input",
        "prompts.jsonl",
        "--pack",
        "learned.safetensors",
        "--steer",
        "calm",
        "-n",
        "2",
    ]
    for rank in range(2):  # with no --length or --steps, which the record has
        if name == "ranks.jsonl":
            for key, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2}.items():
                monkeypatch.setenv(key, str(value))
        command("generate", *job, "--output", name)
    whole = table(f"whole/{name}")
    assert len(whole) == 8
    assert [{key: row[key] for key in whole[0]} for row in table(name)] == whole
    assert json.loads(Path(f"{name}.job.json").read_text())["checkpoint"]


@pytest.mark.network
def test_the_second_releases_sweep_keeps_its_samples_and_resumes(command):
    out = shutil.copytree(SECOND / "sweep", Path("sweep"))
    whole, flags = lines(out / "samples.jsonl"), ["--strengths", "2", "-n", "2"]
    flags += ["--methods", "uniform,adaptive", "--dtype", "bfloat16"]
    command("sweep", "run/pack.safetensors", *flags)
    assert lines(out / "samples.jsonl") == whole
    assert load_table(out).points == load_table(SECOND / "sweep").points
    (out / "samples.jsonl").write_bytes((SECOND / "sweep/samples.jsonl").read_bytes()[:-40])
    command("sweep", "run/pack.safetensors", *flags)
    assert [row["key"] for row in lines(out / "samples.jsonl")] == [row["key"] for row in whole]


def test_a_run_opens_whole(command):
    run = Run.open("run")
    assert list(run.saes()) == [1] and len(run.corpus().training) > 100
    assert len(run.contrast("early/late")["1.significant"]) > 0
    assert all(pole.sensitivity for pole in Pack.load("run").attributes["early/late"].poles)
    assert "contrastive" not in {point.method for point in load_table(Path("run/sweep")).points}
    assert write_report("run").read_text().count("<img") > 10


@pytest.mark.network
def test_a_finished_fit_redoes_nothing(command, caplog):
    corpus = ["--corpus", "letters.jsonl", "--poles", "early,late", "--config", "fit.toml"]
    with caplog.at_level(logging.INFO, "dlmengine"):
        command("fit", *corpus, "--quick", "--out", "run")
    redone = [line.partition(":")[0] for line in caplog.messages if ": done in" in line]
    assert "calibration: unchanged" in caplog.messages and set(redone) <= {"pack"}


def test_a_sweep_keeps_its_samples(command):
    command("sweep", "run", "--methods", "uniform,probe", "--strengths", "2,8", "-n", "2")
    assert lines("run/sweep/samples.jsonl") == lines(RELEASE / "run/sweep/samples.jsonl")
    assert load_table(Path("run/sweep")) == load_table(RELEASE / "run/sweep")


def test_a_bench_report_runs_again_and_loses_no_field():
    def fields(value):
        if not isinstance(value, dict):
            return {()}
        return {(key, *rest) for key, inner in value.items() for rest in fields(inner)}

    stored = json.loads((RELEASE / "bench.json").read_text())
    again = bench(**stored["arguments"] | {"model": str(DATA / "llada"), "device": "cpu"})
    assert fields(again) >= fields(stored)
