"""Whatever a prompt, a request or a job's row holds, it gives a result or one of our errors."""

import json
from contextlib import closing, suppress
from dataclasses import fields

from hypothesis import given, settings
from hypothesis import strategies as st
from support import MODELS, random_pack

from dlmengine import Error, Request
from dlmengine.jobs import Inputs, Job
from dlmengine.sampling import Keywords

PACK = random_pack()
NUMBERS = st.sampled_from(
    [0, 1, 2, 5, -1, 95, 0.5, 1e-300, 1e-45, 1e9, 1e308, 2**63, 10**400, -(10**400), True, False]
) | st.sampled_from([float("nan"), float("inf")])
PIECES = [*"ab ,=;*[]{}\n\0٣", "[MASK", "[MASK]", "[MASK*", "9" * 30, "2", "\udc80", "sports", "é"]
NAMES = ["sports", "formal", "uniform", "adaptive+e", "dual", "prefix", "entropy", "ancestral"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.sampled_from(NAMES)
KEYS = st.sampled_from(["sports", "formal", "role", "content", "input_ids", "attention_mask", ""])
VALUES = st.recursive(
    st.none() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
FAMILIES = st.sampled_from(list(MODELS))
USUAL = st.sampled_from([1, 2, True, "sports"])  # so that more of them get as far as a pass


def some_of(names):
    return st.dictionaries(st.sampled_from(list(names)), USUAL | VALUES, min_size=1, max_size=2)


def assert_filled(engine, tokens):
    spec = engine.model.spec
    assert tokens and all(0 <= token < spec.vocabulary for token in tokens)
    assert spec.mask_id not in tokens


def check_all(names, examples, attempt):
    """Odd values are mostly refused, so this also requires that a twentieth of them work."""
    worked = []

    @settings(max_examples=examples)
    @given(FAMILIES, some_of(names))
    def check(family, values):
        with suppress(Error):
            attempt(family, values)
            worked.append(values)

    check()
    assert examples / 20 < len(worked) < examples


def test_a_request(tiny_engine):
    def attempt(family, values):
        [sample] = tiny_engine(family).generate(Request(**values), pack=PACK, length=2, steps=2)
        assert_filled(tiny_engine(family), sample.tokens)

    check_all([field.name for field in fields(Request)], 400, attempt)


def test_a_call(tiny_engine):
    def attempt(family, values):
        engine = tiny_engine(family)
        for sample in engine.generate(**{"pack": PACK, "length": 2, "steps": 2} | values):
            assert_filled(engine, sample.tokens)

    check_all([*Keywords.__annotations__, "prompts", "steer", "schedule", "seed"], 400, attempt)


def test_a_row_of_a_job(tiny_engine, tmp_path):
    def attempt(family, values):
        engine, path, rows = tiny_engine(family), tmp_path / "odd.jsonl", []
        path.write_text(json.dumps({"prompt": "a"} | values))
        options = engine.options(pack=PACK, keywords={"length": 2, "steps": 2})
        with closing(Inputs.read(str(path))) as inputs:
            Job(engine, options, inputs).emit(rows.append)
        [row] = rows
        assert_filled(engine, json.loads(json.dumps(row, allow_nan=False))["tokens"])

    check_all(["prompt", "steer", "schedule", "seed", "length", "other"], 300, attempt)
