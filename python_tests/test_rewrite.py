"""`rewrite`, in Python and as a command."""

import csv
import json
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MODELS, random_pack, random_saes
from test_cli import run

from dlmengine import Engine, Pack, Request
from dlmengine.errors import InputError
from dlmengine.rewriting.rewrite import Rewriter, RewriteRow, rewrite_options
from dlmengine.rewriting.words import OBSCENE, WORD
from dlmengine.runtime.rows import Row
from dlmengine.tasks.task import make_task

PACK = random_pack()
HELD = Pack.from_features(random_saes(), {"off": {1: {3: 0}}}, hold=True)
TEXTS = ["The cat, it sat on a mat.", "  Two\twords\r\n", 'A "LOUD" one (at 10:30) sat—and left']


def check(sample, share=0.3):
    """Only whole words differ, and no more of them than the share."""
    text, words = sample.prompt, {found.span(1) for found in WORD.finditer(sample.prompt)}
    for edit in reversed(sample.edits):
        assert (edit["start"], edit["end"]) in words
        assert text[edit["start"] : edit["end"]] == edit["old"] != edit["new"]
        assert edit["new"].isalpha()
        text = text[: edit["start"]] + edit["new"] + text[edit["end"] :]
    assert text == sample.text
    assert len(sample.edits) <= max(share * len(sample.prompt.split()), 1)


@pytest.mark.parametrize("family", MODELS)
def test_a_text_is_the_same_alone_and_in_a_batch(tiny_engine, family):
    engine, options = tiny_engine(family), {"steer": "sports", "pack": PACK, "share": 0.5}
    samples = engine.rewrite(TEXTS, seed=0, **options)
    for sample in samples:
        check(sample, 0.5)
        assert [sample] == engine.rewrite(Request(sample.prompt, seed=sample.seed), **options)
    assert any(sample.edits for sample in samples)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([*"aB1 \n\t.,'-—é😀\u0301", " dog ", "[MASK]", "<|0|>"]), max_size=16),
    st.floats(0.01, 1),
)
def test_all_else_stays_character_for_character(tiny_engine, parts, share):
    check(tiny_engine("llada").rewrite("".join(parts), "formal", share, pack=PACK)[0], share)


def test_leaves_numbers_addresses_and_code_alone():
    text = (
        "See (it's well-made), a@b.org, http://x.org/a, 3rd, f(x), snake_case, cafe\u0301 “fine”."
    )
    assert WORD.findall(text) == ["See", "it's", "well-made", "fine"]


def test_a_long_text_takes_a_bounded_number_of_passes(tiny_engine):
    [sample] = tiny_engine("roberta").rewrite("ab cd " * 20, "sports", 1, 0, pack=PACK)
    check(sample, 1)
    assert len(sample.edits) > 16 and sample.passes <= 22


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
        ("word " * 40, {}, "202 tokens passes the model's limit of 128"),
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
    whole = command(*job).rows
    assert [row["meta"]["id"] for row in whole] == list("abcd") and whole[3]["text"] == "10"
    lines = output.read_text().splitlines(keepends=True)
    output.write_text(lines[0] + lines[1][:20])
    assert "begun with other settings" in command(*job, "--share", 0.5).status
    assert command(*job, "--batch-size", 1).rows == whole

    assert not command("--input", source, "--output", tmp_path / "out.csv").status
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert json.loads(next(csv.DictReader(file))["edits"]) == whole[0]["edits"]


@pytest.mark.network
def test_turns_an_opinion_on_the_default_model(default_engine):
    requests = [
        Request("I had a bad experience with this company.", "positive"),
        Request("Everyone should see this delightful little movie.", "negative"),
    ]
    samples = default_engine.rewrite(requests, seed=0)
    for sample, word in zip(samples, ("bad", "delightful"), strict=True):
        check(sample)
        assert word not in sample.text
        assert not any(OBSCENE.search(edit["new"]) for edit in sample.edits)
