"""`rewrite`, in Python and as a command."""

import csv
import json
import random
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from known_stances import known_stances
from support import MODELS, random_pack, random_saes
from test_cli import run

from dlmengine import Engine, Pack, Request
from dlmengine.errors import InputError
from dlmengine.rewriting.reader import OBSCENE, SCHEDULE, TOWARD
from dlmengine.rewriting.rewrite import PASS_TOKENS, Rewriter, RewriteRow, rewrite_options
from dlmengine.rewriting.words import WORD, clauses, has_negation, split
from dlmengine.runtime.queries import Query, QueryRow
from dlmengine.runtime.rows import Row
from dlmengine.tasks.task import make_task

PACK = random_pack()
HELD = Pack.from_features(random_saes(), {"off": {1: {3: 0}}}, hold=True)
TEXTS = ["The cat, it is bad.", "  Slow\twords\r\n", 'A "RUDE" one (at 10:30) sat—and left']


@pytest.fixture(autouse=True)
def stances(request):
    with nullcontext() if request.node.get_closest_marker("network") else known_stances():
        yield


@pytest.fixture
def rewrite(tiny_engine):
    engine = tiny_engine("roberta")
    return lambda text, **more: engine.rewrite(text, "sports", seed=0, pack=PACK, **more)[0]


def check(sample, share=0.5):
    """Only whole words differ, and no more of them than the share."""
    text = sample.prompt
    words = [found.span(1) for found in WORD.finditer(text)]
    for edit in reversed(sample.edits):
        start, old = edit["start"] + edit["old"].startswith(" "), edit["old"].strip()
        assert start in {a for a, _ in words} and start + len(old) in {b for _, b in words}
        assert text[edit["start"] : edit["end"]] == edit["old"] != edit["new"]
        assert all(map(WORD.fullmatch, edit["new"].split()))
        text = text[: edit["start"]] + edit["new"] + text[edit["end"] :]
    assert text == sample.text
    changed = sum(len(edit["old"].split()) for edit in sample.edits)
    assert changed <= max(share * len(sample.prompt.split()), 1)


@pytest.mark.parametrize("family", MODELS)
def test_a_text_is_the_same_alone_and_in_a_batch(tiny_engine, family):
    engine, options = tiny_engine(family), {"steer": "sports", "pack": PACK, "share": 0.5}
    samples = engine.rewrite(TEXTS, seed=0, **options)
    for sample in samples:
        check(sample, 0.5)
        assert [sample] == engine.rewrite(Request(sample.prompt, seed=sample.seed), **options)
    assert any(sample.edits for sample in samples)


def test_all_else_stays_character_for_character(rewrite):
    pieces = [*"aB1 \n\t.,'-—é😀\u0301`", "[MASK]", "<|0|>", " not good ", *[" bad "] * 4]
    rng, edited = random.Random(0), 0
    for _ in range(25):
        share = rng.uniform(0.01, 1)
        sample = rewrite("".join(rng.choices(pieces, k=rng.randrange(14))), share=share)
        check(sample, share)
        edited += bool(sample.edits)
    assert edited >= 10


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The cat is not good.", "The cat is good."),
        ("*not good*, sadly", "*good*, sadly"),
        ("The cat wasn’t good.", "The cat was good."),
        ("Won't look good.", "Will look good."),
    ],
)
def test_drops_a_negation(rewrite, text, expected):
    def nothing(self, gaps):
        return [[] for _ in gaps]
        yield

    with patch("dlmengine.rewriting.reader.Reader.fillings", nothing):
        sample = rewrite(text)
    assert (sample.text, sample.turned) == (expected, True)
    assert sample.completion == sample.edits[0]["new"]


@pytest.mark.parametrize("text", ["", " \n", "12 + 3", "😀😡", "The cat sat.", "x" * 900])
def test_a_text_with_no_opinion_stays_and_is_not_turned(rewrite, text):
    sample = rewrite(text)
    assert (sample.text, sample.edits, sample.turned) == (text, [], False)


def test_edits_only_the_sentence_that_is_on_the_far_side(rewrite):
    assert (already := rewrite("The cat is good.")).turned and not already.edits
    sample = rewrite("The cat is good. The dog sat. The hen is slow😡")
    assert [edit["old"].split()[-1] for edit in sample.edits] == ["slow"] and sample.turned


def test_the_share_is_a_ceiling_on_the_whole_text(rewrite):
    sample = rewrite("The cat is bad. " * 5, share=0.1)
    check(sample, 0.1)
    assert sample.edits and not sample.turned


def test_is_not_turned_while_one_clause_is_against(rewrite):
    sample = rewrite("The cat is good. " * 5 + "The dog is bad. The hen is bad.", share=0.01)
    assert len(sample.edits) == 1 and not sample.turned


def test_names_numbers_and_code_may_not_change():
    text = "# Bad\n- **Slow** work by Dr. Rude, two `bad cats`.\n```\nbad = cat\n```\n> rude😡"
    found = clauses(text)
    assert "".join(text[clause.start : clause.end] for clause in found) == text
    words = [word.text for clause in found for word in clause.words]
    assert words == ["Bad", "Slow", "work", "by", "rude"]


def test_leaves_numbers_addresses_and_code_alone():
    text = (
        "See (it's well-made), a@b.org, http://x.org/a, 3rd, f(x), snake_case, cafe\u0301 “fine”."
    )
    assert WORD.findall(text) == ["See", "it's", "well-made", "fine"]


@pytest.mark.parametrize("piece", ["The cat is bad. ", "the cat is bad and the dog sat down "])
def test_any_length_takes_work_in_proportion(tiny_engine, piece):
    engine, work = tiny_engine("roberta"), []
    for count in (4, 16):  # the model's limit is 128 characters
        options = rewrite_options(engine, "sports", 0, PACK)
        row = RewriteRow(Rewriter(engine).task(options, Request(piece * count), 0))
        passes = engine.runner.run(PACK, [row], engine.runner.limits_for([row.task]))
        sizes = [sum(len(query.ids) for query in row.queries) for _ in passes]
        check(row.sample())
        assert len(row.sample().edits) >= count - 2 and max(sizes) <= row.size == PASS_TOKENS
        work.append(sum(sizes))
    assert work[1] < 6 * work[0]


@pytest.mark.parametrize("family", MODELS)
def test_a_query_gives_the_engines_logits(tiny_engine, family):
    engine, answers = tiny_engine(family), []
    task = Rewriter(engine).task(rewrite_options(engine, "sports", 0, PACK), Request("cat sat"), 0)
    ids = [*task.ids[:3], engine.model.spec.mask_id, *task.ids[4:]]

    def program():
        answers.extend((yield [Query(ids, [3]), Query(ids[:5], [2, 3]), Query(ids, [3], TOWARD)]))

    list(engine.runner.run(PACK, [QueryRow(task, 0, program())], engine.runner.limits_for([task])))
    steer = {"sports": task.steer["sports"] * float(SCHEDULE[TOWARD, 0])}
    for answer, given in ((answers[0], None), (answers[2], steer)):
        logits = engine.logits([ids], steer=given, pack=PACK)[0, 3 - engine.model.spec.shift]
        torch.testing.assert_close(answer[0], logits.log_softmax(0), atol=1e-4, rtol=1e-4)


def test_verify_tries_again_and_says_what_fell_short(rewrite):
    scores = iter([0.2, 0.9])
    sample = rewrite(TEXTS[0], verify=0.8, judge=lambda texts: [next(scores)])
    assert (sample.verified, sample.tries, sample.scores) == (True, 2, {"sports": 0.9})
    judged = []
    sample = rewrite(TEXTS[0], verify=0.8, tries=3, judge=lambda t: judged.extend(t) or [0.1])
    assert (sample.verified, sample.tries) == (False, 3) and sample.text in judged


def test_shares_a_scheduler_with_generation(tiny_engine):
    engine = tiny_engine("llada")
    options, request = {"cache": "dual", "block": 3, "length": 6, "guidance": 1}, Request(TEXTS[0])
    tasks = [
        Rewriter(engine, 0.5).task(rewrite_options(engine, "sports", 0, PACK), request, 0),
        make_task(engine.options("formal", "uniform", 0, PACK, options), request),
    ]
    rows = [RewriteRow(tasks[0]), Row(tasks[1])]
    list(engine.runner.run(PACK, rows, engine.runner.limits_for(tasks)))
    assert [row.sample() for row in rows] == [
        *engine.rewrite(TEXTS[0], "sports", 0.5, 0, pack=PACK),
        *engine.generate(TEXTS[0], steer="formal", seed=0, pack=PACK, **options),
    ]


def test_takes_a_vector_and_changes_nothing_at_no_strength(tiny_engine):
    pack = Pack.from_vectors({"mine": {1: torch.arange(32.0) / 9 - 2}})
    requests = [Request(TEXTS[0], {"mine": strength}) for strength in (1, 0)]
    steered, unsteered = tiny_engine("roberta").rewrite(requests, seed=0, pack=pack)
    check(steered)
    assert steered.edits and unsteered.text == TEXTS[0]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("a b", {"steer": None}, "needs steer"),
        ("a b", {"steer": "sport"}, "Did you mean 'sports'"),
        ("a b", {"pack": None}, "no pack.*dlmengine learn"),
        ("a b", {"share": 0}, "share must be above 0 and at most 1"),
        ("a b", {"share": 30}, "share must be above 0 and at most 1"),
        ("a b", {"share": float("nan")}, "share must be"),
        ("a b", {"temperature": -1}, "temperature"),
        ("a b", {"pack": HELD, "steer": "off"}, "only holds features"),
        ([5, 9], {}, "takes text"),
        (Request("a b", length=3), {}, "takes no length"),
        ("a b", {"tries": 2}, "tries needs verify"),
    ],
)
def test_names_a_mistake(tiny_engine, texts, options, message):
    with pytest.raises(InputError, match=message):
        tiny_engine("roberta").rewrite(texts, **{"steer": "sports", "pack": PACK} | options)


def test_needs_a_tokenizer(tiny):
    with pytest.raises(InputError, match="no tokenizer"):
        Engine.load(tiny["llada"], PACK, "cpu").rewrite("a b", "sports")


@pytest.fixture
def command(tiny_with_tokenizer, tmp_path):
    PACK.save(tmp_path / "pack.safetensors")
    model = ["--model", tiny_with_tokenizer["roberta"], "--device", "cpu"]
    return lambda *more: run("rewrite", *model, "--pack", tmp_path, "--seed", 0, *more)


def test_the_command_shows_what_changed(command, tiny_engine):
    [sample] = tiny_engine("roberta").rewrite(TEXTS[0], "sports", seed=0, pack=PACK)
    change = "{old} → {new}".format(**sample.edits[0])
    piped = command(TEXTS[0], "--steer", "sports")
    assert piped.out == sample.text + "\n" and change in piped.err
    assert "not turned" not in piped.err and "not turned" in command("10", "--steer", "sports").err
    assert "tries needs verify" in command(TEXTS[0], "--steer", "sports", "--tries", 2).status
    assert command(TEXTS[0], "--steer", "sports", "--json").rows[0]["edits"] == sample.edits
    with patch("dlmengine.cli.rewrite.sys", wraps=sys) as seen:
        seen.stdout = type("Terminal", (), {"isatty": lambda: True})
        shown = command(TEXTS[0] + " \x1b[2J", "--steer", "sports").out
    assert " → " in shown and "\\x1b[2J" in shown and "\x1b[2J" not in shown


def test_a_job_resumes_and_keeps_its_share(command, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    with source.open("w", newline="") as file:
        rows = zip(
            [*TEXTS, "10"], ["sports", "formal=3", "negative", "sports"], "abcd", strict=True
        )
        csv.writer(file, delimiter=";").writerows([("Text", "steer", "id"), *rows])
    job = ["--input", source, "--output", output, "--json"]
    whole = command(*job, "--share", 0.3).rows
    assert [row["meta"]["id"] for row in whole] == list("abcd") and whole[3]["text"] == "10"
    lines = output.read_text().splitlines(keepends=True)
    output.write_text(lines[0] + lines[1][:20])
    assert "begun with other settings" in command(*job, "--share", 0.5).status
    assert command(*job, "--batch-size", 1).rows == whole

    assert not command("--input", source, "--output", tmp_path / "out.csv", "--share", 0.3).status
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert json.loads(next(csv.DictReader(file))["edits"]) == whole[0]["edits"]


@pytest.mark.network
def test_turns_an_opinion_on_the_default_model(default_engine):
    requests = [
        Request("I had a bad experience with this company.", "positive"),
        Request("Everyone should see this delightful little movie.", "negative"),
    ]
    requests += [
        Request("The soup was not good.", "positive"),
        Request("We sat near the window. Maria was rude to us.", "positive"),
    ]
    samples = default_engine.rewrite(requests, seed=0)
    for sample, word in zip(samples, ("bad", "delightful", "not", "rude"), strict=True):
        check(sample)
        assert word not in sample.text and sample.turned
        assert not any(OBSCENE.search(edit["new"]) for edit in sample.edits)
    assert samples[3].text.startswith("We sat near the window. Maria ")


@pytest.mark.network
def test_adds_a_negation_but_leaves_facts_on_the_default_model(default_engine):
    requests = [Request("I will be coming back for sure!", "negative")]
    requests += [Request("I paid by card.", "positive"), Request("We sat down.", "negative")]
    promise, *facts = default_engine.rewrite(requests, seed=0)
    assert has_negation(split(promise.text))
    assert not any(sample.edits or sample.turned for sample in facts)
