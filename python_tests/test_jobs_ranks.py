"""Batch jobs as real processes, which are killed, starved of disk, and started by torchrun."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from support import DATA, random_pack
from test_cli import run
from test_jobs import OUT, as_row, written
from test_verify import write_classifier

from dlmengine import Engine
from dlmengine.jobs import Inputs, Job, JobLog, Rank, ranks

# Token ids, so that no process spends seconds importing a tokenizer.
PROMPTS = [[1 + i % 50] * (1 + i % 3) for i in range(200)]
JOB = ["generate", "--model", str(DATA / "mdlm"), "--input", "in.jsonl", "--output", str(OUT)]
JOB += ["--device", "cpu", "--length", "8", "--steps", "8", "--batch-size", "1"]
PATIENCE = 300  # seconds


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("in.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in PROMPTS))


@contextmanager
def started(*launcher, flags=(), **options):
    command = [sys.executable, *launcher, "-m", "dlmengine", *JOB, *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def lines(path=OUT):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_rows(process, count, path=OUT):
    deadline = time.monotonic() + PATIENCE
    while lines(path) < count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_as_if_unbroken():
    seed = json.loads(Path(f"{OUT}.job.json").read_text())["seed"]
    engine = Engine.load(DATA / "mdlm", device="cpu")
    samples = engine.generate(PROMPTS, seed=seed, length=8, steps=8)
    assert written() == [as_row(i, sample) for i, sample in enumerate(samples)]


def as_rank(monkeypatch, number, count):
    for name, value in {"RANK": number, "WORLD_SIZE": count, "LOCAL_RANK": number}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.slow
def test_a_job_survives_a_full_disk_then_ctrl_c_then_kill_9():
    def fill_at_2000_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    with started("-B", preexec_fn=fill_at_2000_bytes) as process:
        said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and "Traceback" not in said
    assert "Cannot write out.jsonl: File too large. Run the same command again" in said
    kept = OUT.read_bytes().rpartition(b"\n")[0]

    # A shell that runs the tests in the background has them ignore Ctrl-C.
    with started(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for_rows(process, lines() + 3)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode != 0 and "Traceback" not in said
    assert "Stopped. Run the same command again to resume." in said

    with started() as process:
        wait_for_rows(process, lines() + 3)
        process.send_signal(signal.SIGSTOP)
        for flags in ([], ["--overwrite"]):
            assert "Another job is already writing out.jsonl" in run(*JOB, *flags).status
        process.kill()
    assert lines() < len(PROMPTS)

    assert run(*JOB, "--batch-size", 32).status == 0
    assert OUT.read_bytes().startswith(kept)
    assert_as_if_unbroken()


def torchrun_with_a_rank_killed(output, flags=()):
    path = Path(f"{output}.rank1.jsonl")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 "
        f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    )
    with started(*torchrun.split(), flags=flags) as process:
        wait_for_rows(process, 10, path)
        workers = {w.environ().get("RANK"): w for w in psutil.Process(process.pid).children()}
        os.kill(workers["1"].pid, signal.SIGKILL)
        assert lines(path) < len(PROMPTS) // 2
        said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, said
    assert "rows already" in said and not list(Path().glob("*.rank*"))


@pytest.mark.slow
def test_torchrun_resumes_after_one_of_two_ranks_is_killed():
    torchrun_with_a_rank_killed(OUT)
    assert_as_if_unbroken()


def test_a_verified_table_has_unique_rows_under_any_ranks(tiny_with_tokenizer, monkeypatch):
    model = tiny_with_tokenizer["mdlm"]
    judge = write_classifier(Path("judge"), model, ["positive", "negative"])
    random_pack().save("pack.safetensors")
    flags = ["--model", model, "--pack", "pack.safetensors", "--steer", "negative", "--seed", 1]
    flags += ["--verify", 0.6, "--judge", judge, "--unique", "--length", 1, "--steps", 1]
    flags += ["--top-k", 3, "--batch-size", 32, "--json"]
    for count in (2, 3):
        for number in reversed(range(count)):
            as_rank(monkeypatch, number, count)
            rows = run(*JOB, *flags, "--output", f"{count}.csv").rows
            assert len(rows) == (0 if number else len(PROMPTS))
    texts = Counter(row["text"] for row in rows if "duplicate" not in row)
    assert set(texts.values()) == {1} and set(texts) == {row["text"] for row in rows}
    assert {row["tries"] for row in rows if "duplicate" in row} == {4}
    assert Path("2.csv").read_bytes() == Path("3.csv").read_bytes()


def test_the_number_of_ranks_may_change_and_torn_or_merged_lines_do_no_harm(monkeypatch):
    for number, count in ((0, 3), (2, 3), (1, 2)):
        as_rank(monkeypatch, number, count)
        assert run(*JOB, "--batch-size", 32).status == 0 and not lines()
        with open(f"{OUT}.rank{number}.jsonl", "a") as log:
            log.write('{"index": 199, "pro')
    # As a crash in the middle of a merge leaves it.
    OUT.write_text(Path(f"{OUT}.rank2.jsonl").read_text().splitlines(keepends=True)[0])
    as_rank(monkeypatch, 0, 1)
    assert run(*JOB, "--batch-size", 32).status == 0 and not list(Path().glob("*.rank*"))
    assert_as_if_unbroken()


def test_ranks_keep_other_jobs_out_and_the_last_to_leave_merges(monkeypatch):
    engine = Engine.load(DATA / "mdlm", device="cpu")
    with closing(Inputs.read("in.jsonl")) as inputs:
        job = Job(engine, engine.options(keywords={"length": 8, "steps": 8}), inputs)
        with closing(JobLog(OUT, Rank(1, 2, 1))) as slow:
            slow.begin(job._settings())
            assert "Another job is already writing" in run(*JOB, "--overwrite").status
            for number, count in ((1, 2), (0, 3)):
                as_rank(monkeypatch, number, count)
                assert "Another job is already writing" in run(*JOB).status
            as_rank(monkeypatch, 0, 2)
            assert "begun with other settings" in run(*JOB, "-n", 2, "--steps", 4).status
            assert run(*JOB, "--batch-size", 32).status == 0 and not lines()
            job.write(slow)
    assert_as_if_unbroken()


def test_only_the_last_rank_exits_on_failed_rows(monkeypatch):
    random_pack().save("pack.safetensors")
    Path("in.jsonl").write_text('{"prompt": [1], "steer": "sports=1e9"}\n{"prompt": [2]}\n')
    flags = ["--model", DATA / "llada", "--pack", "pack.safetensors", "--dtype", "float16"]
    statuses = []
    for number in (0, 1):
        as_rank(monkeypatch, number, 2)
        statuses.append(run(*JOB, *flags).status)
    assert statuses[0] == 0 and "1 of 2 rows failed" in statuses[1]


def test_torchrun_refuses_what_a_restart_cannot_repeat(monkeypatch):
    as_rank(monkeypatch, 0, 1)
    assert "a restart would repeat --overwrite" in run(*JOB, "--overwrite").status
    assert "not standard input" in run("generate", "--input", "-", "--output", OUT).status
    assert "need an --output" in run("generate").status
    assert not OUT.exists()


def test_a_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(ranks, "choose_device", lambda asked: torch.device("cuda", 0))
    asked = (None, "cuda", "cpu", "cuda:1")
    assert list(map(Rank(11, 16, 3).device, asked)) == ["cuda:3", "cuda:3", "cpu", "cuda:1"]
    assert Rank().device(None) is None
