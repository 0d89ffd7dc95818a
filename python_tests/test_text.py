"""Infilling, chat templates and end tokens."""

import pytest
from support import CHAT_TEMPLATE, DATA, MODELS, add_tokenizer, copy_checkpoint

from dlmengine import Engine, Request
from dlmengine.errors import InputError


@pytest.mark.parametrize("family", MODELS)
def test_gaps_are_filled_and_the_rest_is_kept(tiny_engine, family):
    engine, prompt = tiny_engine(family), "[MASK]one [MASK*3] two[MASK]."
    [sample, longer] = engine.generate(
        [Request(prompt, seed=0), Request(prompt, length=4)], steps=3, ban_eos=True
    )
    assert (len(sample.tokens), len(longer.tokens)) == (5, 9)
    a, b, c, d, e = (engine.tokenizer.decode([token]) for token in sample.tokens)
    assert sample.text == f"{a}one{b}{c}{d} two{e}."

    codec, mask = engine.core.codec, [engine.core.model.spec.mask_id]
    ids = mask + codec.ids("one") + mask * 3 + codec.ids(" two") + mask + codec.ids(".")
    assert engine.generate(Request(ids, seed=0), steps=3, ban_eos=True)[0].tokens == sample.tokens


@pytest.mark.parametrize("family", MODELS)
def test_a_gap_sees_the_text_after_it(tiny_engine, family):
    endings = ["aaaaaaaa", "z9z9z9z9", "1 2 3 4 "]
    requests = [Request(f"x[MASK*12]{ending}", seed=0) for ending in endings]
    assert len({tuple(s.tokens) for s in tiny_engine(family).generate(requests, steps=12)}) > 1


def test_real_roberta_fills_a_gap(default_engine):
    [sample] = default_engine.generate("The capital of France is [MASK]. Café 日本", temperature=0)
    assert sample.text == "The capital of France is Paris. Café 日本"


@pytest.mark.parametrize(
    ("family", "name"), [("llada", "LLaDA-8B-Instruct"), ("dream", "Dream-v0-Instruct-7B")]
)
def test_an_instruct_checkpoint_chats_by_default(tiny_engine, tmp_path, family, name):
    folder = add_tokenizer(copy_checkpoint(DATA / family, tmp_path / name), CHAT_TEMPLATE)
    instruct, base = Engine.load(folder, device="cpu"), tiny_engine(family)
    options = {"length": 6, "steps": 6, "seed": 0, "ban_eos": True}

    [answer], [plain] = instruct.generate("hi", **options), base.generate("(hi):", **options)
    assert answer.tokens == plain.tokens
    assert answer.text == "hi\n" + plain.text.removeprefix("(hi):")
    assert instruct.generate("hi", chat=False, **options) == base.generate("hi", **options)
    assert instruct.generate("h[MASK]", **options) == base.generate("h[MASK]", **options)
    with pytest.raises(InputError, match="turn chat off"):
        instruct.generate("h[MASK]", chat=True)


def test_text_is_cut_at_the_end_token_and_tokens_are_whole(tiny_engine):
    engine = tiny_engine("mdlm")
    [end] = engine.core.model.spec.end_ids
    samples = engine.generate(["ab"] * 30, length=20, steps=2, temperature=50, seed=0)
    assert any(end in sample.tokens[:-1] for sample in samples)
    for sample in samples:
        kept = sample.tokens[: [*sample.tokens, end].index(end)]
        assert len(sample.tokens) == 20 and sample.text == "ab" + engine.tokenizer.decode(kept)


def test_the_end_of_a_turn_cuts_too(tmp_path):
    folder = add_tokenizer(copy_checkpoint(DATA / "llada", tmp_path / "llada", eot_token_id=94))
    codec = Engine.load(folder, device="cpu").core.codec
    assert codec.decode("a", False, 1, [*codec.ids("abc"), 94, *codec.ids("de")]) == "abc"


def test_an_unconditional_document_may_open_with_the_end_token(tiny_engine):
    codec = tiny_engine("mdlm").core.codec
    assert codec.decode("", False, 0, [63, *codec.ids("ab"), 63, *codec.ids("c")]) == "ab"


@pytest.mark.parametrize("family", MODELS)
def test_the_default_length_fits_the_room_that_is_left(tiny_engine, family):
    engine = tiny_engine(family)
    room = engine.core.model.spec.max_length - 2 * len(engine.core.codec.closing)
    assert len(engine.generate("a" * (room - 5), steps=2)[0].tokens) == 5
