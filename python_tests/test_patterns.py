"""`regex` and `schema`: the law of a draw, valid texts from every sampler, and what is refused."""

import json
import re
from collections import Counter
from contextlib import closing
from datetime import date, datetime, time
from itertools import product
from typing import Annotated, Literal
from uuid import UUID

import numpy as np
import pytest
import torch
from block_support import RECIPES, SMALL, whole_checkpoint
from pydantic import BaseModel, Field, HttpUrl, TypeAdapter
from scipy.stats import chisquare
from serve_support import in_thread
from support import SETTINGS, random_pack
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from dlmengine import Engine, Error, Request
from dlmengine.cli.sampling import _keywords
from dlmengine.jobs import Inputs, Job
from dlmengine.patterns.automaton import END, PLAIN, Vocabulary, compiled
from dlmengine.patterns.schemas import regex_of
from dlmengine.samplers import POLICIES, Rules
from dlmengine.samplers.batch import draws_of
from dlmengine.samplers.random import Purpose
from dlmengine.samplers.tokens import draw_among
from dlmengine.tasks.patterns import _automaton, pattern_for
from dlmengine.tasks.text import Codec

PACK = random_pack()
FORM = r"\((?:[a-f]{1,2}|\d\.\d)(?:,[a-f\d]+)*\)"
SMALL_INTEGER = {"type": "integer", "minimum": 7, "maximum": 120}
BYTES = Vocabulary.of([*(bytes([byte]) for byte in range(256)), b""], [256])


def exact_law(engine, regex, length, temperature):
    """{text: probability}, over every canvas of the pattern's letters and end tokens."""
    spec, codec = engine.model.spec, engine.codec
    head = codec.encode("a", False).ids
    logits = engine.logits([head + [spec.mask_id] * length + codec.closing], sigma=6.9078)[0]
    p = (logits[len(head) - spec.shift :].double() / temperature).exp()
    p[:, [token for token in spec.barred_ids if token not in spec.end_ids]] = 0
    p /= p.sum(1, keepdim=True)
    texts = ["".join(t) for n in range(length + 2) for t in product("abc", repeat=n)]
    valid, law = [text for text in texts if re.fullmatch(regex, text)], {}
    for text in (text for text in valid if len(text) <= length):
        law[text] = p[range(len(text)), codec.ids(text)].prod().item()
        if len(text) < length and any(t != text and t.startswith(text) for t in valid):
            law[text] *= p[len(text), list(spec.end_ids)].sum().item()  # it chose to end there
    return {text: weight / sum(law.values()) for text, weight in law.items()}


@pytest.mark.parametrize(
    ("family", "regex", "keywords"),
    [
        ("llada", "a[bc]c|[bc]{2}[ab]|cab", {"temperature": 1}),
        ("dream", "[ab]+c[ab]*", {"temperature": 2}),
        ("roberta", "ab|(?:b|ca)[ac]", {"temperature": 3, "top_k": None, "ban": None}),
        ("mdlm", "a[bc]c|[bc]{2}[ab]|cab", {"temperature": 2, "sampler": "ancestral"}),
    ],
)
def test_tokens_revealed_together_follow_the_enumerated_law(tiny_engine, family, regex, keywords):
    engine, count = tiny_engine(family), 400
    law = exact_law(engine, regex, 3, keywords["temperature"])
    keywords = {"top_p": None, "top_k": None} | keywords
    samples = engine.generate(["a"] * count, regex=regex, length=3, steps=1, seed=0, **keywords)
    seen = Counter(sample.completion for sample in samples)
    assert seen.keys() <= law.keys() and len(seen) > 2
    assert chisquare([seen[text] for text in law], [count * p for p in law.values()]).pvalue > 0.01


@pytest.mark.parametrize(("family", "keywords"), SETTINGS)
def test_every_sampler_writes_a_match(tiny_engine, family, keywords):
    keywords = {k: v for k, v in keywords.items() if k not in ("stop", "ban_eos")}
    requests = [
        Request("a", length=3),
        Request("so ", length=11),
        Request("", regex=".*", length=4),
    ]
    options = {"steer": "sports", "pack": PACK, "seed": 0, "regex": FORM}
    samples = tiny_engine(family).generate(requests, **options, **keywords)
    assert all(re.fullmatch(FORM, sample.completion) for sample in samples[:2]), samples
    assert {sample.finish_reason for sample in samples} == {"stop"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_block_and_causal_models_write_a_match_or_refuse(tmp_path, recipe):
    engine = Engine.load(whole_checkpoint(recipe, tmp_path / "model"), PACK, "cpu")
    keywords = {k: v for k, v in SMALL[recipe].items() if k != "edit_threshold"}
    requests = [Request("ab", length=length) for length in (3, 7, 10)]
    if recipe == "diffusiongemma":
        with pytest.raises(Error, match="canvas sampler takes no regex"):
            engine.generate(requests, regex=FORM, chat=False)
        return
    samples = engine.generate(requests, regex=FORM, steer="sports", chat=False, seed=0, **keywords)
    assert all(re.fullmatch(FORM, sample.completion) for sample in samples), samples


def test_a_row_does_not_depend_on_its_batchmates(tiny_engine, monkeypatch):
    engine = tiny_engine("llada")
    requests = [Request("a", seed=1), Request("b", seed=2, regex=FORM), Request("c", seed=3)]
    alone = [engine.generate(request, length=8, temperature=1)[0] for request in requests]
    monkeypatch.setattr("dlmengine.samplers.batch.LOGITS_AT_ONCE", 96 * 3)
    assert engine.generate(requests, length=8, temperature=1) == alone


def test_a_pattern_holds_against_the_strongest_odds(tiny_engine):
    engine = tiny_engine("llada")
    bias = dict.fromkeys(engine.codec.ids("(),.abcdef0123456789"), -100.0)
    for keywords in ({"temperature": 1e-4}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0.01}):
        [sample] = engine.generate("a", regex=FORM, length=16, steps=2, logit_bias=bias, **keywords)
        assert re.fullmatch(FORM, sample.completion)


@pytest.mark.parametrize("top_k_first", [False, True])
def test_a_draw_among_a_few_tokens_is_the_plain_draw(tiny_engine, top_k_first):
    engine, rng = tiny_engine("llada"), np.random.default_rng(0)
    spec, rules = engine.model.spec, Rules(top_k_first=top_k_first)
    for seed, (temperature, top_k, top_p, count) in enumerate(
        product([0, 0.3, 2], [None, 1, 7], [None, 0.2, 0.9], [1, 5, 20, 96])
    ):
        sampling = engine.sampling.updated(
            {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        )
        policy = POLICIES["confidence"]([spec.mask_id], seed, sampling, spec, rules)
        draws, ids = draws_of([(policy, next(policy.moves()))]), rng.permutation(96)[:count]
        logits = torch.full((1, 96), -torch.inf)
        logits[0, ids[: count // 2 + 1]] = torch.tensor(
            rng.normal(size=count // 2 + 1).round(1)
        ).float()
        chance = float(draws.uniform(Purpose.TOKEN))
        found = draw_among(ids, logits[0, ids].numpy(), draws.table[0], chance, top_k_first)
        assert found == policy.redraw(logits, draws)


def test_guards_choose_among_matches_and_never_undo_one(tiny_engine):
    def texts(regex, **keywords):
        engine, options = tiny_engine("roberta"), {"length": 12, "seed": 0, "steps": 4}
        samples = engine.generate(["so:"] * 6, regex=regex, **options, **keywords)
        return {sample.completion for sample in samples}

    assert texts("damn,damn,ab") == {"damn,damn,ab"}
    assert len(texts("[a-c]", temperature=9)) > 1 and texts("[a-c]", ban=["a", "b"]) == {"c"}
    for text in texts("[a-f]{12}", temperature=0, no_repeat=2):
        assert len({text[i : i + 2] for i in range(11)}) == 11


def test_sentencepiece_bytes_and_its_dropped_first_space(tiny_engine):
    names = ["<s>", "</s>", "▁", "▁a", "a", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a")]))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spec = tiny_engine("llada").model.spec
    spec = type(spec)(
        **vars(spec) | {"vocabulary": 262, "mask_id": 0, "end_ids": (1,), "barred_ids": ()}
    )
    codec, rng = (
        Codec(PreTrainedTokenizerFast(tokenizer_object=inner), spec, None),
        np.random.default_rng(0),
    )
    for before in ([], [4]):
        automaton, state = pattern_for(" a[é€a]", codec, before, False)
        texts = {codec.continuation(before, random_path(automaton, state, rng)) for _ in range(40)}
        assert texts == {" aé", " a€", " aa"}


def random_path(automaton, state, rng, length=120):
    tokens = []
    while True:
        edges = automaton.edges_from(np.array([state]))
        edges = edges[:, automaton.distance[edges[2]] < length - len(tokens)]
        if not edges.size or (edge := edges[:, rng.integers(edges.shape[1])])[1] == END:
            return tokens
        tokens.append(int(rng.choice(np.flatnonzero(automaton.classes == edge[1]))))
        state = edge[2]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str | None = Field(None, min_length=2, max_length=4)


class Tree(BaseModel):
    value: bool = False
    leaves: list["Tree"] = Field([], max_length=2)


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Tree,
        tuple[date, datetime, time, UUID, HttpUrl],
        dict[str, Annotated[float, Field(gt=-0.25, lt=12.5)]],
        Annotated[list[Literal['a"b', "é.", 1, None]], Field(min_length=2, max_length=3)],
        Annotated[str, Field(pattern=r'^\w+"[^a]\n.\S\\|^[\d&~]{2}$')],
        dict,
    ],
    ids=range(7),
)
def test_whatever_the_automaton_spells_pydantic_accepts(kind):
    adapter, rng = TypeAdapter(kind), np.random.default_rng(0)
    automaton = compiled(regex_of(adapter.json_schema()), BYTES)
    texts = {bytes(random_path(automaton, PLAIN, rng, 160)) for _ in range(40)}
    for text in texts:
        adapter.validate_json(text, strict=True)
    assert len(texts) > 5


def test_bounds_admit_exactly_their_numbers():
    for low, high in [(0, 0), (1, 5), (-120, 7), (-35, -8), (95, 1203), (0.5, 10.25)]:
        whole, real = (
            re.compile(regex_of({"type": kind, "minimum": low, "maximum": high}))
            for kind in ("integer", "number")
        )
        for n in range(-1300, 1300):
            assert bool(whole.fullmatch(str(n))) == (low <= n <= high)
            assert bool(real.fullmatch(f"{n / 100:.2f}")) == (low <= n / 100 <= high)


def test_optional_fields_come_in_any_subset():
    fields = {name: {"const": 1} for name in "abc"}
    for required in ([], ["b"], ["a", "c"]):
        regex = regex_of({"properties": fields, "required": required})
        for kept in product([False, True], repeat=3):
            value = {name: 1 for name, is_kept in zip("abc", kept, strict=True) if is_kept}
            assert bool(re.fullmatch(regex, json.dumps(value))) == (value.keys() >= {*required})


def test_choices_are_all_reachable_and_classes_are_ascii():
    rng, automaton = np.random.default_rng(0), compiled(r"^a$|ab??|abc|\b\d{,1}x{", BYTES)
    texts = {bytes(random_path(automaton, PLAIN, rng)).decode() for _ in range(600)}
    assert texts == {"a", "ab", "abc", "x{", *(f"{n}x{{" for n in range(10))}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"regex": FORM, "length": 2}, "needs 3 tokens or more, and length is 2"),
        ({"regex": FORM, "stop": "."}, "stop does not go with"),
        ({"regex": FORM, "ban_eos": True}, "ban_eos does not go with"),
        ({"regex": FORM, "prompts": "a [MASK]"}, "not a .MASK. gap"),
        ({"regex": FORM, "schema": {}}, "give one"),
        ({"regex": "a)|(b"}, "do not balance"),
        ({"regex": r"(a)\1"}, "back-reference"),
        ({"regex": "€"}, "No text that this model can write"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "has uniqueItems"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"schema": {"pattern": "a+", "maxLength": 2}}, "more than one of"),
        ({"schema": {"format": "ipv9"}}, "format 'ipv9'"),
        ({"schema": {"$ref": "other.json"}}, "not inside it"),
        ({"schema": {"$ref": "#"}}, "accepts no value"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "accepts no value"),
        ({"schema": {"type": "text"}}, "not a valid JSON Schema"),
        ({"schema": {"anyOf": [{"$ref": "#"}] * 30 + [{}]}}, "too large"),
        ({"schema": int}, "JSON Schema or a pydantic model"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(tiny_engine, keywords, message):
    with pytest.raises(Error, match=message):
        tiny_engine("roberta").generate(**{"prompts": "a"} | keywords)


def test_the_default_length_grows_by_what_the_pattern_needs(tiny_engine):
    assert tiny_engine("roberta").generate("a", regex="b{40}", steps=2)[0].completion == "b" * 40


def test_jobs_and_flags(tiny_engine, tmp_path):
    engine, path, rows = tiny_engine("llada"), tmp_path / "in.csv", []
    path.write_text('prompt,regex,schema\na,xy+,\nb,,"{""const"": true}"\nc,,\n')
    (file := tmp_path / "schema.json").write_text(json.dumps(SMALL_INTEGER), "utf-8-sig")
    options = engine.options(keywords=_keywords({"schema": str(file), "length": 4}))
    with closing(Inputs.read(str(path))) as inputs:
        Job(engine, options, inputs).emit(rows.append)
    first, second, third = (row["completion"] for row in sorted(rows, key=lambda row: row["index"]))
    assert re.fullmatch("xy+", first) and second == "true" and 7 <= int(third) <= 120


@pytest.mark.slow
def test_the_server_takes_response_format_and_outlives_an_endless_compilation(tiny_engine):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SMALL_INTEGER}}
    with in_thread(tiny_engine("roberta"), defaults={"stop": "1"}) as server:
        with closing(server.send("/v1/completions", {"regex": "(a|b)*a(a|b){40}"})) as slow:
            assert server.complete(max_tokens=2).status == 200
            chat = {"messages": [{"role": "user", "content": "a"}], "response_format": form}
            [choice] = server.call("/v1/chat/completions", chat).json["choices"]
            assert (
                7 <= int(choice["message"]["content"]) <= 120 and choice["finish_reason"] == "stop"
            )
            refusal = slow.getresponse()
            assert refusal.status == 400 and b"too large to compile" in refusal.read()

        compilations = _automaton.cache_info().misses
        events = server.complete(schema=SMALL_INTEGER, stream=True).events
        assert 7 <= int("".join(event["choices"][0]["text"] for event in events)) <= 120
        assert _automaton.cache_info().misses == compilations
        for body in ({"response_format": {"type": "json_schema"}}, {"regex": "a", "suffix": "b"}):
            assert server.complete(**body).status == 400
