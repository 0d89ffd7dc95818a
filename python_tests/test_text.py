"""Infilling, chat templates and end tokens."""

from functools import partial

import pytest
from support import CHAT_TEMPLATE, DATA, MODELS, add_tokenizer, copy_checkpoint

from dlmengine import Engine, Request
from dlmengine.errors import InputError
from dlmengine.runtime import Row
from dlmengine.tasks.task import make_task
from dlmengine.tasks.text import Codec


def written(engine, prompt, tokens):
    """The sample of a row that has drawn `tokens`."""
    row = Row(make_task(engine.options(), Request(prompt, length=len(tokens)), 0))
    row.policy.canvas[row.policy.generated], row.is_done = tokens, True
    return row.sample()


def chatty(tmp_path, name="model", family="llada"):
    folder = add_tokenizer(copy_checkpoint(DATA / family, tmp_path / name), CHAT_TEMPLATE)
    return Engine.load(folder, device="cpu")


@pytest.mark.parametrize("family", MODELS)
def test_gaps_are_filled_and_the_rest_is_kept(tiny_engine, family):
    engine, prompt = tiny_engine(family), "[MASK]one [MASK*3] two[MASK]."
    [sample, longer] = engine.generate(
        [Request(prompt, seed=0), Request(prompt, length=4)], steps=3, ban_eos=True
    )
    assert (len(sample.tokens), len(longer.tokens)) == (5, 9)
    a, b, c, d, e = (engine.tokenizer.decode([token]) for token in sample.tokens)
    assert sample.text == f"{a}one{b}{c}{d} two{e}."
    assert (sample.completion, sample.finish_reason) == (a + b + c + d + e, "length")

    codec, mask = engine.codec, [engine.model.spec.mask_id]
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
    [end] = engine.model.spec.end_ids
    samples = engine.generate(["ab"] * 30, length=20, steps=2, temperature=50, seed=0)
    assert any(end in sample.tokens[:-1] for sample in samples)
    for sample in samples:
        kept = sample.tokens[: [*sample.tokens, end].index(end)]
        assert len(sample.tokens) == 20 and sample.text == "ab" + engine.tokenizer.decode(kept)


def test_the_end_of_a_turn_cuts_too(tmp_path):
    folder = add_tokenizer(copy_checkpoint(DATA / "llada", tmp_path / "llada", eot_token_id=94))
    engine = Engine.load(folder, device="cpu")
    ids = engine.codec.ids
    sample = written(engine, "a", [*ids("bc"), 94, *ids("de")])
    assert (sample.text, sample.completion, sample.finish_reason) == ("abc", "bc", "stop")


def test_an_unconditional_document_may_open_with_the_end_token(tiny_engine):
    engine = tiny_engine("mdlm")
    ids = engine.codec.ids
    assert written(engine, "", [63, *ids("ab"), 63, *ids("c")]).text == "ab"


@pytest.mark.parametrize("family", MODELS)
def test_the_default_length_fits_the_room_that_is_left(tiny_engine, family):
    engine = tiny_engine(family)
    room = engine.model.spec.max_length - 2 * len(engine.codec.closing)
    assert len(engine.generate("a" * (room - 5), steps=2)[0].tokens) == 5


@pytest.mark.parametrize(
    ("name", "chats", "warns"),
    [
        ("LLaDA-1.5", True, False),
        ("llada-8b-instruct", True, False),
        (f"models--GSAI-ML--LLaDA-8B-Instruct/snapshots/{'3f' * 20}", True, False),
        ("instruct/LLaDA-8B-Base", False, False),
        ("my-split-model", False, True),
    ],
)
def test_the_name_says_whether_to_chat_or_else_a_warning_does(tmp_path, caplog, name, chats, warns):
    [sample] = chatty(tmp_path, name).generate("hi", length=1, ban_eos=True)
    assert sample.text.startswith("hi\n") == chats
    assert ("pass chat=True" in caplog.text) == warns


def test_messages_and_what_the_tokenizer_makes_of_them_are_prompts(tmp_path):
    engine, options = chatty(tmp_path), {"length": 5, "seed": 0, "ban_eos": True}
    turns = [{"role": "user", "content": text} for text in ("hi", "yo")]
    [plain], [answer] = (engine.generate(prompt, **options) for prompt in ("(hi)(yo):", turns))
    assert answer.tokens == plain.tokens and answer.prompt == turns
    assert answer.text == f"hi\nyo\n{plain.completion}" and answer.completion == plain.completion
    assert engine.generate([turns, turns[:1]], **options)[0] == answer

    template = partial(engine.tokenizer.apply_chat_template, return_dict=True)
    padded = template([turns[:1], turns], padding=True, return_tensors="pt")
    for prompt in (template(turns), [template(turns)], template(turns, return_tensors="pt")):
        assert engine.generate(prompt, **options)[0].tokens == plain.tokens
    assert [len(sample.prompt) for sample in engine.generate(padded, **options)] == [5, 9]
    with pytest.raises(InputError, match="chat cannot be off"):
        engine.generate(turns, chat=False)


def test_the_mask_token_is_a_gap_like_any_other(tmp_path):
    engine, options = chatty(tmp_path, "a-instruct"), {"seed": 0, "ban_eos": True}
    own, usual = (
        engine.generate(f"a{gap}b", **options)[0] for gap in (engine.tokenizer.mask_token, "[MASK]")
    )
    assert own.text == usual.text == f"a{usual.completion}b"
    with pytest.raises(InputError, match="gaps=False"):
        engine.generate([{"role": "user", "content": engine.tokenizer.mask_token}])
    [kept] = engine.generate(f"[MASK]{engine.tokenizer.mask_token}", gaps=False, length=3)
    assert len(kept.tokens) == 3


def test_other_peoples_text_may_stay_text(default_engine):
    prompt = "BERT's [MASK] is our <mask>, and </s> ends <pad> it"
    [sample] = default_engine.generate(prompt, gaps=False, length=2, seed=0)
    assert len(sample.tokens) == 2 and sample.text == prompt + sample.completion


def test_the_tokenizer_knows_its_special_tokens(default_engine):
    tokenizer = default_engine.tokenizer
    found = [tokenizer.mask_token, tokenizer.pad_token, tokenizer.bos_token, tokenizer.eos_token]
    assert found == ["<mask>", "<pad>", "<s>", "</s>"]


def test_an_id_past_the_tokenizer_has_no_text(tiny_engine):
    class Short:
        __len__ = lambda self: 50  # noqa: E731
        decode = staticmethod(lambda ids, **_: "".join("abcde"[token // 10] for token in ids))

    assert Codec(Short(), tiny_engine("dream").model.spec, None).text([1, 77, 49]) == "ae"
