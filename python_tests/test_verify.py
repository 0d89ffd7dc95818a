"""`verify`, `tries`, `judge` and `--unique`, on a tiny model with judges that the tests control."""

import json
import shutil
import zlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import test_jobs
import torch
from safetensors.torch import load_file, save_file
from support import random_pack
from test_jobs import OUT, files, written

from dlmengine import Request, Sample
from dlmengine.errors import InputError
from dlmengine.judges.poles import PoleJudges
from dlmengine.runtime import Row
from dlmengine.steering.records import JudgeSpec
from dlmengine.tasks.guards import is_repetitive

job, batches = test_jobs.job, test_jobs.batches  # fixtures

PACK = random_pack()
PROMPTS = [f"{'ab' * (i % 4)} {i}" for i in range(10)]


def by_chance(texts):
    return [zlib.crc32(text.encode()) % 1000 / 1000 for text in texts]


def always(value):
    return lambda texts: [value] * len(texts)


@pytest.fixture
def generate(tiny_engine):
    usual = {"pack": PACK, "length": 5, "seed": 1, "steer": "sports"}
    return lambda prompts="a", **given: tiny_engine("roberta").generate(prompts, **usual | given)


def write_classifier(folder, tokenized, labels):
    """A real sequence classifier, with random weights that spread its verdicts."""
    from transformers import BertConfig, BertForSequenceClassification

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=96, num_hidden_layers=1, initializer_range=0.7, **shape)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: i for i, label in enumerate(labels)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertForSequenceClassification(config).save_pretrained(folder)
    shutil.copy(tokenized / "tokenizer.json", folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|1|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def classifier(tiny_with_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    return write_classifier(folder, tiny_with_tokenizer["roberta"], ["POSITIVE", "NEGATIVE"])


def test_the_first_try_that_passes_is_kept_and_can_be_made_again(generate):
    samples = generate(PROMPTS, verify=0.6, judge=by_chance)
    assert {sample.tries for sample in samples} > {1, 2}
    for sample in samples:
        assert sample.scores == {"sports": by_chance([sample.text])[0]}
        assert sample.verified == (sample.scores["sports"] >= 0.6)
        assert sample.verified or sample.tries == 4
    again = generate([Request(s.prompt, s.steer, seed=s.seed) for s in samples])
    assert [s.tokens for s in again] == [s.tokens for s in samples]
    for size in (1, 3):
        assert generate(PROMPTS, verify=0.6, judge=by_chance, batch_size=size) == samples


def test_only_the_poles_that_fail_get_stronger_and_not_without_end(generate, batches):
    judges = {"sports": always(0.1), "formal": always(1), "negative": always(0.1)}
    steer = {"sports": None, "formal": None, "negative": 4}
    [sample] = generate(steer=steer, verify=0.5, tries=8, judge=judges, length=1)
    tries = [task for [task] in batches]
    assert (sample.tries, sample.verified, len({task.seed for task in tries})) == (8, False, 8)
    sports, formal, negative = zip(*(task.steer.values() for task in tries), strict=True)
    assert sports[0] < 3 and sports[1] > sports[0] and sports[-1] == 2 * sports[0]
    assert set(formal) == {formal[0]} and formal[0] < 5
    assert negative[0] == 4 and all(a <= b <= 8 for a, b in pairwise(negative))


def test_a_row_that_never_passes_keeps_its_best_try(generate):
    seen = []
    [sample] = generate(verify=1, judge=lambda texts: seen.extend(texts) or by_chance(texts))
    assert len(seen) == sample.tries == 4 and sample.verified is False
    assert sample.text == max(seen, key=lambda text: by_chance([text])) != seen[-1]


def test_a_repetitive_try_is_made_again_at_the_same_strength(generate, monkeypatch):
    [first] = generate(verify=0.5, judge=always(1))
    monkeypatch.setattr(Sample, "repetitive", property(lambda s: s.tokens == first.tokens))
    [second] = generate(verify=0.5, judge=always(1))
    assert (first.tries, second.tries) == (1, 2) and second.steer == first.steer


def test_repetition_is_judged_by_stretches():
    assert is_repetitive("It was the half, half, half, half, and then the half of it.")
    assert not is_repetitive("It was the best of the games, and the worst of the season.")
    assert not is_repetitive(" ".join(f"w{i}" for i in range(60)) * 5) and not is_repetitive("")


def test_verify_0_scores_the_samples_of_a_plain_call(generate):
    requests = ["a", Request("b", {"sports": -2, "formal": 0}), Request("c", {})]
    scored = generate(requests, verify=0, judge=always(0.25))
    assert [replace(s, scores=None, verified=None) for s in scored] == generate(requests)
    assert [s.scores for s in scored] == [
        {"sports": 0.25},
        {"not sports": 0.75, "formal": 0.25},
        {"sports": 0.25},
    ]


def test_a_given_judge_is_asked_of_unsteered_rows(generate, tiny_engine, classifier):
    samples = generate(PROMPTS, steer=None, verify=0.6, judge=by_chance)
    assert {sample.tries for sample in samples} > {1, 2}
    for sample in samples:
        assert sample.scores == {"judge": by_chance([sample.text])[0]} and not sample.steer
        assert sample.verified == (sample.scores["judge"] >= 0.6)
    engine, asked = tiny_engine("roberta"), {"verify": 0, "length": 2, "seed": 0}
    [by_name] = engine.generate("a", judge={"kind": f"{classifier}:positive"}, **asked)
    [by_label] = engine.generate("a", judge=f"{classifier}:positive", **asked)
    assert by_label.scores == {"positive": by_name.scores["kind"]}
    with pytest.raises(InputError, match=r"no pole to judge\. Name a label"):
        engine.generate("a", judge=str(classifier), **asked)


def test_an_empty_reply_is_scored_and_never_verified(tiny_engine, classifier, monkeypatch):
    judges = PoleJudges(PACK, f"{classifier}:positive", torch.device("cpu"))
    judges.load(["sports"])
    empty, other = judges(["", "a"], [["sports"]] * 2)
    assert 0 < empty["sports"] < 1 and [other] == judges(["a"], [["sports"]])
    real = Row.sample
    monkeypatch.setattr(Row, "sample", lambda row: replace(real(row), text="", completion=""))
    [sample] = tiny_engine("roberta").generate("a", length=1, verify=0.5, judge=always(1))
    assert (sample.verified, sample.tries) == (False, 4)


def test_a_job_does_not_resume_under_a_retrained_judge(job, classifier):
    judge = shutil.copytree(classifier, Path("judge"))
    flags = f"--steer negative --verify 0.5 --judge {judge}"
    assert job(flags).status == 0
    tensors = load_file(judge / "model.safetensors")
    tensors = {name: t + (name == "classifier.weight") for name, t in tensors.items()}
    save_file(tensors, judge / "model.safetensors", {"format": "pt"})
    assert "another version of the judge judge" in job(f"{flags} -n 2").status


def test_a_judge_is_called_in_batches_and_once_for_all_its_poles(generate):
    calls = []

    def judge(texts):
        calls.append(len(texts))
        return {"sports": torch.ones(len(texts)), "formal": [0.5] * len(texts)}

    samples = generate(PROMPTS, steer=["sports", "formal"], verify=0.5, judge=judge)
    assert calls == [10] and samples[0].scores == {"sports": 1, "formal": 0.5}


def test_in_a_chat_the_judge_reads_only_the_reply(tiny_engine, monkeypatch):
    engine, seen = tiny_engine("llada"), []
    monkeypatch.setattr(engine.tokenizer, "chat_template", "({{ messages[0].content }})")
    asked = {"chat": True, "pack": PACK, "steer": "sports", "length": 4, "verify": 0}
    [sample] = engine.generate("be sporty", judge=lambda texts: seen.extend(texts) or [1], **asked)
    assert seen == [sample.completion] != [sample.text]


def test_a_try_that_fails_spares_the_earlier_ones(generate, batches):
    batches.before = lambda tasks: batches and torch.empty(2**60, dtype=torch.uint8)
    [sample] = generate(verify=1, judge=always(0.5), length=1)
    assert (sample.tries, sample.verified, len(sample.tokens)) == (2, False, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"verify": 0.9}, "has no judge for 'sports'. Name a judge with --judge sports="),
        ({"verify": 0.9, "judge": {"formal": by_chance}}, "has no judge for 'sports'"),
        ({"verify": 0.9, "judge": {"sprots": by_chance}}, "Did you mean 'sports'"),
        ({"verify": 0.9, "judge": 3}, "a model's name or a callable"),
        ({"verify": 0.9, "judge": ":x"}, "names no model"),
        ({"verify": 90}, "from 0 to 1"),
        ({"verify": True}, "from 0 to 1"),
        ({"verify": float("nan")}, "from 0 to 1"),
        ({"verify": 0.9, "tries": 0}, "tries must be from 1"),
        ({"tries": 2}, "tries needs verify"),
        ({"judge": by_chance}, "needs verify"),
    ],
)
def test_what_cannot_be_verified_is_refused_before_any_work(generate, batches, given, message):
    with pytest.raises(InputError, match=message):
        generate(**given)
    assert not batches


@pytest.mark.parametrize("verdict", [[2.0], [float("nan")], [], 0.5, ["a"], {"formal": [1]}, None])
def test_a_verdict_that_is_no_confidence_is_refused(generate, verdict):
    with pytest.raises(InputError, match="must give 'sports' a number from 0 to 1"):
        generate(verify=0.5, judge=lambda texts: verdict)


def test_a_named_classifier_gives_transformers_own_scores(classifier):
    from transformers import pipeline

    texts, poles = ["a b", "hello there", "c d"], ["negative", "sports", "formal"]
    judges = {"negative": str(classifier), "sports": f"{classifier}:positive"}
    jury = PoleJudges(PACK, judges | {"formal": f"{classifier}:1"}, torch.device("cpu"))
    jury.load(poles)
    wanted = pipeline("text-classification", str(classifier), top_k=None)(texts)
    for found, labels in zip(jury(texts, [poles] * 3), wanted, strict=True):
        p = next(label["score"] for label in labels if label["label"] == "NEGATIVE")
        assert list(found.values()) == pytest.approx([p, 1 - p, p], abs=1e-5)


def test_a_zero_shot_judge_gives_transformers_own_scores(tiny_with_tokenizer, tmp_path):
    from transformers import pipeline

    labels = ["contradiction", "neutral", "entailment"]
    folder = str(write_classifier(tmp_path, tiny_with_tokenizer["roberta"], labels))
    jury = PoleJudges(PACK, {"sports": folder, "formal": f"{folder}:stiff"}, torch.device("cpu"))
    jury.load(["sports", "formal"])
    [found] = jury(["a b"], [["sports", "formal"]])
    for pole, label in (("sports", "sports"), ("formal", "stiff")):
        wanted = pipeline("zero-shot-classification", folder)("a b", [label], multi_label=True)
        assert found[pole] == pytest.approx(wanted["scores"][0], abs=1e-5)


def test_a_job_uses_the_packs_judge_records_it_and_sums_up(job, classifier):
    spec = JudgeSpec(model=str(classifier), labels={"positive": "POSITIVE", "negative": "1"})
    absent = JudgeSpec(model="./never-loaded", labels={"sports": "a", "business": "b"})
    judges = {"sentiment": spec, "topic": absent}
    attributes = {name: replace(a, judge=judges.get(name)) for name, a in PACK.attributes.items()}
    replace(PACK, attributes=attributes).save("pack.safetensors")
    Path("in.csv").write_text("prompt,steer\na,negative\nb,positive=2\nc,negative\n")
    flags = "--input in.csv -n 3 --seed 1 --verify 0.7"
    said = job(flags).err
    record = json.loads(Path("out.jsonl.job.json").read_text())
    assert record["judges"] == {
        "negative": f"{classifier}: 1",
        "positive": f"{classifier}: POSITIVE",
    }
    for name, pole, count in (("negative", "negative", 6), ("positive=2", "positive", 3)):
        rows = [row for row in written() if pole in row["steer"]]
        passed, tries = (sum(row[field] for row in rows) for field in ("verified", "tries"))
        share = f"{passed} verified ({100 * passed // count}%)"
        assert f"{name}: {count} rows, {share}, {tries / count:.2f} tries on average" in said

    for changed, message in {
        "--verify 0.8": "verify 0.7, not 0.8",
        "--tries 5": "tries 4, not 5",
        f"--judge negative={classifier}:0": "judges {",
    }.items():
        assert message in job(f"{flags} {changed}").status


def test_a_judge_without_the_label_is_refused_with_the_fix(job, batches, classifier):
    status = job(f"--steer sports --verify 0.9 --judge {classifier}").status
    assert "has no 'sports', only POSITIVE, NEGATIVE" in status and "sports=MODEL:LABEL" in status
    assert "once for each" in job("--verify 0.9 --judge a --judge b").status
    assert not batches and not files()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_verified_job_resumes_to_an_unbroken_one(job, batches, classifier, name):
    def stop(tasks):
        if len(batches) == 14:
            raise KeyboardInterrupt

    Path("in.txt").write_text("a\nb\n")
    flags = f"--steer negative --verify 0.7 --judge {classifier} --unique -n 8 --length 2 --seed 1"
    whole = job(f"{flags} --output whole-{name} --json").rows
    assert len({row["tries"] for row in whole}) > 1
    batches.clear()
    batches.before = stop
    assert job(f"{flags} --output {name} --batch-size 2").status != 0
    assert 0 < len(written(Path(name if name == str(OUT) else f"{name}.rows.jsonl"))) < 16
    batches.before = lambda tasks: None
    assert job(f"{flags} --output {name} --batch-size 5").status == 0
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_unique_gives_each_text_to_its_first_row_in_any_batch(job):
    Path("in.txt").write_text("a\n")
    flags = "--length 1 --top-k 6 --temperature 5 --seed 1 --tries 3 --unique --json"
    rows = job(f"{flags} -n 12").rows
    for i, row in enumerate(rows):
        is_made = row["text"] in [earlier["text"] for earlier in rows[:i]]
        assert row.get("duplicate", False) == is_made and (row["tries"] == 3 or not is_made)
    assert any(row["tries"] > 1 and "duplicate" not in row for row in rows)
    assert "duplicate" in rows[-1]
    job(f"{flags} -n 4 --batch-size 1 --overwrite")
    assert job(f"{flags} -n 12 --batch-size 3").rows == rows
