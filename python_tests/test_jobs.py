"""Batch jobs in one process: their input, their resuming, and rows that fail."""

import gc
import json
import shutil
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support import random_pack
from test_cli import run

from dlmengine import Pack, Request
from dlmengine.jobs import Inputs, Job, JobLog, Rank
from dlmengine.runtime import Scheduler

PROMPTS = [f"{'a' * (i * 7 % 10)} {i}" for i in range(12)]
OUT = Path("out.jsonl")


@pytest.fixture
def job(tiny_with_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_pack().save("pack.safetensors")
    Path("in.txt").write_text("\n".join(PROMPTS))
    usual = {"--pack": "pack.safetensors", "--input": "in.txt", "--output": OUT, "--length": 4}
    usual |= {"--model": tiny_with_tokenizer["roberta"], "--device": "cpu"}

    def job(flags=""):
        rest = [word for pair in usual.items() if pair[0] not in flags.split() for word in pair]
        return run("generate", *rest, *flags.split())

    return job


@pytest.fixture
def batches(monkeypatch):
    """The tasks of each pass that runs. `before` may raise in its place."""

    class Batches(list):
        before = staticmethod(lambda tasks: None)

    seen, real = Batches(), Scheduler.features

    def recording(scheduler, rows, **options):
        seen.before([row.task for row in rows])
        seen.append([row.task for row in rows])
        return real(scheduler, rows, **options)

    monkeypatch.setattr(Scheduler, "features", recording)
    return seen


def written(path=OUT):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["index"])


def as_row(index, sample):
    return {"index": index, **vars(sample), "repetitive": sample.repetitive}


def files():
    return {path.name: path.read_bytes() for path in Path().glob("out*")}


SAME_ROWS = {
    "in.jsonl": '{"prompt": "a, b", "steer": {"sports": 2, "formal": null}, "schedule": [1, 0],'
    ' "seed": 7, "length": 3, "id": "é"}\n{"prompt": "c", "id": "東"}\n',
    "in.csv": "\ufeffPrompt;Steer;Schedule;SEED;Length;id\r\n"
    "a, b;sports=2, formal;1,0;7.0;3;é\r\n\r\nc;;;;;東",
    "in.tsv": 'prompt\tsteer\tschedule\tseed\tlength\tid\na, b\t{"sports": 2, "formal": null}'
    "\t[1, 0]\t7\t3\té\nc\t\t\t\t\t東\n",
}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_row_sets_its_own_fields_and_carries_the_rest(job, tiny_engine, monkeypatch, name, piped):
    Path(name).write_bytes(SAME_ROWS[name].encode())
    with open(name) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        result = job(f"--input {'-' if piped else name} --steer negative --seed 1")
    requests = [Request("a, b", {"sports": 2, "formal": None}, [1, 0], 7, 3), "c"]
    samples = tiny_engine("roberta").generate(
        requests, steer="negative", seed=1, length=4, pack="pack.safetensors"
    )
    assert (result.status, result.out) == (0, "")
    assert written() == [
        as_row(i, sample) | {"meta": {"id": "é東"[i]}} for i, sample in enumerate(samples)
    ]


def test_nan_is_an_empty_cell(job):
    Path("in.jsonl").write_text('{"prompt": "a", "seed": NaN, "x": [NaN, -Infinity]}')
    assert job("--input in.jsonl --json").rows[0]["meta"] == {"x": [None, "-Infinity"]}


def test_every_pack_counts(job):
    Pack.from_vectors({"mine": {1: torch.ones(32)}}).save("mine.safetensors")
    flags = "--pack pack.safetensors --pack mine.safetensors --steer mine=1,sports=2 --json"
    assert job(flags).rows[0]["steer"] == {"mine": 1, "sports": 2}


def test_plain_text_is_a_prompt_a_line(job):
    Path("in.txt").write_bytes('Be quick, prompt, and kind\r\n\r\n{"a": "é"}'.encode("cp1252"))
    assert "line 3: byte 0xe9 is not utf-8 text. Name its encoding with --encoding" in job().status
    assert job("--encoding cp1252").status == 0
    assert [row["prompt"] for row in written()] == ["Be quick, prompt, and kind", '{"a": "é"}']


def test_the_samples_of_a_row_with_a_seed_differ(job):
    Path("in.jsonl").write_text('{"prompt": "a", "seed": 7}')
    assert job("--input in.jsonl -n 3").status == 0
    seeds = [row["seed"] for row in written()]
    assert seeds[0] == 7 and len(set(seeds)) == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"prompt": null', "A prompt is text or token ids, not null"),
        ('"prompt": [1, 999]', "Token ids run from 0 to 95"),
        ('"prompt": "a", "steer": "sprots"', "Unknown pole 'sprots'"),
        ('"prompt": "a", "steer": {"sports": NaN}', "The strength of 'sports' is nan"),
        ('"prompt": "a", "steer": 2', "steer takes a pole"),
        ('"prompt": "a", "schedule": {"sports": {}}', "A schedule is a name or a list"),
        ('"prompt": "a", "seed": "1.23E+15"', "seed must be a whole number"),
        ('"prompt": "a", "length": 1000', "the model's limit of 128"),
        ('"prompt": "a", "length": 1000000', "length must be from 0 to 131072"),
    ],
)
def test_a_bad_row_is_named_before_any_work(job, batches, fields, message):
    Path("bad.jsonl").write_text(f'{{"prompt": "a"}}\n{{{fields}}}\n')
    status = job("--input bad.jsonl").status
    assert status.startswith("Error: bad.jsonl, line 2: ") and message in status
    assert not batches and not files()


def test_an_empty_or_endless_job_is_refused(job):
    Path("in.txt").write_text("\n")
    assert "no prompts in in.txt" in job().status
    Path("in.txt").write_text("a\n" * 1001)
    assert "may have 100,000,000 rows" in job("-n 100000").status


def test_a_finished_row_is_on_disk_and_replaced_by_the_next_pass(job, batches):
    Path("in.csv").write_text("prompt,length\n" + "".join(f"a,{n}\n" for n in (4, 1, 2, 1)))
    on_disk = []
    batches.before = lambda tasks: on_disk.append(len(written()))
    assert job("--input in.csv --batch-size 2").status == 0
    assert [len(tasks) for tasks in batches] == [2] * 4 and on_disk == [0, 1, 1, 2]
    assert [row["passes"] for row in written()] == [4, 1, 2, 1]


def test_json_prints_a_jobs_rows_in_order_also_when_it_is_finished(job):
    Path("in.csv").write_text("prompt,length\na,3\nb,1\nc,2\n")
    assert job("--input in.csv --json").rows == job("--input in.csv --json").rows == written()
    assert [json.loads(line)["index"] for line in OUT.read_text().splitlines()] == [1, 2, 0]


@pytest.mark.parametrize(
    ("keyword", "flag"), [("guidance", "--guidance 5"), ("cache", "--fast"), ("stop", "--stop a")]
)
def test_a_keyword_that_the_record_lacks_had_its_default(job, keyword, flag):
    job()
    path = Path("out.jsonl.job.json")
    record = json.loads(path.read_text())
    del record["sampling"][keyword], record["loading"]
    path.write_text(json.dumps(record))
    assert f"{keyword} " in job(flag).status and job().status == 0
    path.write_text(json.dumps(record | {"sampling": record["sampling"] | {"later": 1}}))
    assert "later 1, not None" in job().status


@pytest.mark.parametrize("ending", [b"", b"\n", b"\0" * 5000], ids=["cut", "edited", "zeros"])
def test_a_rerun_makes_only_what_is_missing_under_the_first_seed(job, batches, ending):
    job("--batch-size 4")
    whole, lines = written(), OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(lines[:2] + lines[3:6]) + lines[6][:30] + ending)
    Path("in.txt").write_bytes("\r\n".join(PROMPTS).encode("utf-8-sig"))
    Path("pack.safetensors").rename("moved.safetensors")
    batches.clear()
    for _ in range(2):
        assert job("--batch-size 3 --pack moved.safetensors").status == 0
        assert written() == whole and sum(map(len, batches)) == 7 * 4


def test_other_settings_are_refused_until_overwrite(job, tiny_with_tokenizer):
    job("--seed 1 --steer formal")
    before = files()
    Path("other.txt").write_text("\n".join(reversed(PROMPTS)))
    random_pack(seed=1).save("other.safetensors")
    for flags, message in {
        "--input other.txt": "another input",
        f"--model {tiny_with_tokenizer['llada']}": "another model (roberta)",
        "--pack other.safetensors --steer formal": "another pack",
        "--steer sports": "steer {'formal': None}, not {'sports': None}",
        "--schedule 1,0": "schedule 'uniform', not [1.0, 0.0]",
        "--temperature 2": "temperature 0.8, not 2.0",
        "--no-gaps": "gaps True, not False",
        "--seed 2": "seed 1, not 2",
        "--unique": "unique False, not True",
        "--overwrite --length 500": "the model's limit",
    }.items():
        assert message in job(flags).status
        assert files() == before
    assert job("-n 2 --overwrite").status == 0
    assert [row["index"] for row in written()] == list(range(24))


def test_a_keyword_that_a_rerun_leaves_out_keeps_its_stored_value(job):
    job("--temperature 2 --top-k 9 --ban off")
    whole = written()
    OUT.write_text(OUT.read_text().splitlines(keepends=True)[0])
    flags = json.loads(Path("out.jsonl.job.json").read_text())["sampling"]
    assert job().status == 0 and written() == whole
    assert json.loads(Path("out.jsonl.job.json").read_text())["sampling"] == flags
    assert "top_k 9, not 8" in job("--top-k 8").status


def test_a_keyword_newer_than_the_record_is_off_whatever_the_recipe_says(job):
    job("--ban off --no-repeat off --length 12 --temperature 0")
    whole, path = written(), Path("out.jsonl.job.json")
    record = json.loads(path.read_text())
    del record["sampling"]["ban"], record["sampling"]["no_repeat"]
    path.write_text(json.dumps(record | {"named": ["length"]}))
    OUT.write_text(OUT.read_text().splitlines(keepends=True)[0])
    assert job("--length 12").status == 0 and written() == whole


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"layer_norm_eps": 0.1}),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}),
    ],
)
def test_a_job_does_not_resume_on_an_edited_checkpoint(job, tiny_with_tokenizer, name, change):
    job()
    path = shutil.copytree(tiny_with_tokenizer["roberta"], Path("moved")) / name
    assert job("--model moved").status == 0
    before = files()
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    refusal = job("--model moved --prompt-format plain -n 2").status
    assert "other weights, config, tokenizer or template" in refusal
    assert files() == before


def test_a_file_named_twice_is_refused(job):
    assert "--input is given twice" in job("--input in.txt --input other.txt").status


def test_a_larger_n_adds_rows_and_leaves_the_others_alone(job):
    Path("in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "seed": 7}')
    job("--input in.jsonl -n 2")
    before = OUT.read_bytes()
    for n in (3, 5):
        rows = job(f"--input in.jsonl -n {n} --json").rows
    assert OUT.read_bytes().startswith(before) and len({row["seed"] for row in rows}) == 10
    assert [row["index"] for row in rows] == [0, 1, 4, 6, 7, 2, 3, 5, 8, 9]
    assert [row["prompt"] for row in rows] == list("aaaaabbbbb")
    at_once = job("--input in.jsonl -n 5 --json --output once.jsonl").rows
    assert [row["text"] for row in rows[5:]] == [row["text"] for row in at_once[5:]]

    whole = written()
    OUT.write_bytes(before)
    assert "n 5, not 4" in job("--input in.jsonl -n 4").status
    assert job("--input in.jsonl -n 5").status == 0 and written() == whole


def test_deleting_the_output_starts_afresh(job):
    job()
    first = written()
    OUT.unlink()
    assert job().status == 0
    assert not {row["seed"] for row in first} & {row["seed"] for row in written()}


def test_a_file_that_is_not_this_jobs_is_left_alone(job):
    OUT.write_text("my notes")
    assert "there is no out.jsonl.job.json" in job().status
    assert "is the input too" in job("--output in.txt --overwrite").status
    assert "is not a folder" in job("--output in.txt/out.jsonl").status
    assert files() == {"out.jsonl": b"my notes"}
    assert Path("in.txt").read_text() == "\n".join(PROMPTS)


def test_a_damaged_output_is_named_and_left_alone(job):
    job()
    first, *rest = OUT.read_text().splitlines(keepends=True)
    for line, message in (("my notes\n", "is damaged"), (first, "repeats an index")):
        OUT.write_text("".join([first, line, *rest]))
        before = files()
        assert f"out.jsonl, line 2 {message}" in job().status
        assert files() == before


def test_settings_carry_a_format_version(job):
    job()
    path = Path("out.jsonl.job.json")
    settings = json.loads(path.read_text())
    assert settings["format"] == 2
    path.write_text(json.dumps(settings | {"format": 3}))
    assert "out.jsonl.job.json has format version 3" in job().status


def test_a_job_stops_when_its_output_is_deleted(job, batches):
    batches.before = lambda tasks: OUT.unlink(missing_ok=True)
    assert "was deleted while" in job("--batch-size 4").status


@pytest.mark.parametrize(
    "run_out",
    [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: _raise(torch.OutOfMemoryError())],
    ids=["cpu", "cuda"],
)
def test_running_out_of_memory_halves_the_batch(job, batches, run_out):
    Path("in.txt").write_text("a\n" * 24)
    job("--seed 1 --output roomy.jsonl")
    batches.clear()
    batches.before = lambda tasks: len(tasks) > 2 and run_out()
    result = job("--seed 1 --batch-size 8")
    assert result.status == 0 and result.err.count("Out of memory") == 2
    assert [len(batch) for batch in batches] == [2] * 12 * 4
    assert written() == written(Path("roomy.jsonl"))


def _raise(error):
    raise error


def test_a_failed_row_is_written_and_counted_and_spares_its_batchmates(job, batches):
    rows = [{"prompt": prompt} for prompt in "abcde"]
    rows[1]["steer"] = {"sports": 1e9}
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batches.before = lambda tasks: any(t.prompt == "d" for t in tasks) and _raise(MemoryError())
    for _ in range(2):
        assert "2 of 5 rows failed" in job("--input in.jsonl --dtype float16").status
        assert [row["tokens"] is None for row in written()] == [False, True, False, True, False]
    assert "not finite in float16" in written()[1]["error"]
    assert "does not fit" in written()[3]["error"]


def test_a_broken_device_stops_the_job_and_marks_no_row(job, batches):
    batches.before = lambda tasks: len(batches) == 4 and _raise(RuntimeError("CUDA error"))
    with pytest.raises(RuntimeError, match="CUDA error"):
        job("--batch-size 4")
    assert ["error" in row for row in written()] == [False] * 4


def test_memory_does_not_grow_with_the_input(tiny_engine, tmp_path, request):
    engine = tiny_engine("roberta")

    def peak(count):
        source, output = tmp_path / f"{count}.jsonl", tmp_path / f"{count}.out"
        source.write_text((json.dumps({"prompt": [5, 6], "note": "x" * 2000}) + "\n") * count)
        tracemalloc.start()
        with closing(Inputs.read(str(source))) as inputs, closing(JobLog(output, Rank())) as log:
            Job(engine, engine.options(keywords={"length": 1}), inputs).write(log)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(written(output)) == count
        return most

    # A full collection empties Python's lists of spare tuples, whose refilling looks like growth.
    # So a first job fills them, and none is collected meanwhile.
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    peak(2100)
    assert peak(2000) < 1.25 * peak(200)
