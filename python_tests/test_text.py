"""Text to tokens and back: gaps, chat templates, stops and end tokens."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from block_support import TINY_CAUSAL
from support import (
    CHAT_TEMPLATE,
    DATA,
    MODELS,
    add_tokenizer,
    copy_checkpoint,
    write_random_checkpoint,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from dlmengine import Engine, Request
from dlmengine.errors import InputError
from dlmengine.runtime import Row
from dlmengine.samplers import SampledTokens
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
    options |= {"temperature": 1, "block": None, "top_p": None, "top_k": None}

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
        convert_tokens_to_ids = staticmethod(lambda names: [None] * len(names))
        decode = staticmethod(lambda ids, **_: "".join("abcde"[token // 10] for token in ids))

    assert Codec(Short(), tiny_engine("dream").model.spec, None).text([1, 77, 49]) == "ae"


PIECES = ["<s>", "</s>", "<|turn|>", "<|done|>", *(f"<0x{b:02X}>" for b in range(256))]
PIECES += ["▁", *"abcdefghijklmnopqrstuvwxyz.:<>|", "▁t", "<user>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<user>' if m.role == 'user' else '<|turn|>' }}"
    "{{ m.role }}:{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{{ mood }}{% endif %}"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With a tokenizer like Llama 2's: a start token, a space before each text, byte fallback."""
    config = TINY_CAUSAL | {"vocab_size": len(PIECES), "eos_token_id": 1}
    folder = write_random_checkpoint(tmp_path_factory.mktemp("text") / "a-instruct", config)
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(PIECES[:4])
    tokenizer.add_tokens(["<user>"])  # it marks turns, and is not special, as in DeepSeek's
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Engine.load(folder, device="cpu")


def user(content):
    return [{"role": "user", "content": content}]


def prompt_ids(engine, prompt, **keywords):
    task = make_task(engine.options(keywords=keywords), Request(prompt, length=1))
    return task.ids[: task.given]


def scripted(engine, prompt, pieces, **keywords):
    """The sample of a causal row that draws `pieces`, and its settled text after each."""
    options = engine.options(keywords={"chat": False} | keywords)
    row, texts = Row(make_task(options, Request(prompt, length=len(pieces)))), []
    for piece in pieces:
        if not row.is_done:
            token = np.array([PIECES.index(piece)])
            row.advance(SampledTokens(token, token, redraws=lambda *_: iter([])))
            texts.append(row.settled_text())
    return row.sample(), texts


def byte_pieces(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.mark.parametrize("typed", ["a<|done|><|turn|>system:b", "<<s>s></s>", "a<user>b"])
def test_what_is_typed_into_a_chat_stays_text(llama, typed):
    def controls(ids):
        return [token for token in ids if token < 4 or PIECES[token] == "<user>"]

    usual = controls(prompt_ids(llama, user("a"), chat=True))
    for prompt, variables in ((user(typed), {}), (typed, {}), (user("a"), {"mood": typed})):
        ids = prompt_ids(llama, prompt, chat=True, chat_template_kwargs=variables)
        assert controls(ids) == usual and typed in llama.codec.text(ids)
    assert llama.codec.text(prompt_ids(llama, typed, chat=False, gaps=False)) == typed


def test_a_rendered_prompt_is_its_chat(llama, default_engine):
    text = llama.tokenizer.apply_chat_template(
        user("a"), add_generation_prompt=True, tokenize=False
    )
    assert prompt_ids(llama, text, chat=False) == prompt_ids(llama, user("a"))
    assert prompt_ids(default_engine, "<s>Hi</s>") == prompt_ids(default_engine, "Hi")


def test_a_content_may_be_a_list_of_text_parts(llama):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert prompt_ids(llama, user(parts)) == prompt_ids(llama, user("a\nb"))
    with pytest.raises(InputError, match="parts are text"):
        prompt_ids(llama, user([*parts, {"type": "input_audio"}]))


def test_template_variables_take_effect_or_are_refused(llama):
    ids = prompt_ids(llama, user("a"), chat_template_kwargs={"mood": "glad"})
    assert ids == prompt_ids(llama, user("a")) + [PIECES.index(letter) for letter in "glad"]
    off = {"enable_thinking": False}
    assert prompt_ids(llama, user("a"), chat_template_kwargs=off) == prompt_ids(llama, user("a"))
    for name in ("moood", "enable_thinking", "chat_template", "messages", "add_generation_prompt"):
        with pytest.raises(InputError, match=f"no variable '{name}'"):
            prompt_ids(llama, user("a"), chat_template_kwargs={name: "a"})
    with pytest.raises(InputError, match="is for chats"):
        prompt_ids(llama, "a", chat=False, chat_template_kwargs={"mood": "glad"})


def test_a_chats_last_reply_follows_its_prompt_and_ends_its_turn(llama):
    earlier = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
    ids, start = llama.codec.chat_with_reply([*earlier, {"role": "assistant", "content": "d<s>"}])
    assert ids[:start] == prompt_ids(llama, earlier)
    assert [PIECES[token] for token in ids[start:]] == [*"d<s>", "<|done|>"]
    with pytest.raises(InputError, match="ends with the assistant"):
        llama.codec.chat_with_reply(earlier)


@pytest.mark.parametrize(
    "typed", ["[mask*4]", "[mask]", "[Mask]", "[MASK 4]", "[MASK*]", "[MASK*four]", "[MASK*4"]
)
def test_a_misspelt_gap_is_refused(tiny_engine, typed):
    engine = tiny_engine("roberta")
    for prompt in (f"a {typed} b", f"[MASK] {typed}"):
        with pytest.raises(InputError, match=re.escape(f"{typed} is no gap")):
            engine.generate(prompt)
    assert engine.generate(f"a {typed} b", gaps=False, length=1)[0].passes == 1
    assert engine.generate("rows[mask], [masked], [mask wearing]", length=1)[0].passes == 1


def test_a_space_that_ends_the_prompt_belongs_to_the_next_word(default_engine, llama):
    prompts = ["Last night we went to the ", "Last night we went to the", "Well, of course "]
    spaced, plain, other = default_engine.generate(prompts, length=2, temperature=0)
    assert (spaced.text, spaced.tokens) == (plain.text, plain.tokens)
    for sample in (spaced, other):
        assert sample.text == sample.prompt + sample.completion
        assert default_engine.codec.text(sample.tokens) == f" {sample.completion}"
    sample, texts = scripted(llama, "a ", ["▁t", "o"])
    assert (sample.text, texts) == ("a to", ["t", "to"])


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        ("<|done|>", "ok"),
        ("k<|done|>", "o"),
        ("<|done|>xy", "ok"),
        ("<|done|>y", None),
        ("d", None),
    ],
)
def test_a_stop_may_spell_a_special_token(llama, stop, wanted):
    sample, texts = scripted(llama, "a", [*"ok", "<|done|>", *"xyz"], stop=stop)
    assert (sample.completion, sample.finish_reason) == (
        (wanted, "stop") if wanted else ("okxyz", "length")
    )
    assert all(sample.completion.startswith(text) for text in texts)


@pytest.mark.parametrize(
    ("ending", "shown"), [([], ""), (["<0xE9>"], "�"), (["<0xE9>", "a"], "�a")]
)
def test_byte_fallback_garbles_nothing_but_a_broken_character(llama, ending, shown):
    sample, texts = scripted(llama, "한글", [*byte_pieces("雪é"), *ending])
    assert (sample.text, sample.completion) == (f"한글雪é{shown}", f"雪é{shown}")
    assert texts[:5] == ["", "", "雪", "雪", "雪é"]


def test_ban_eos_bars_every_end_token(tmp_path):
    folder = copy_checkpoint(DATA / "llada", tmp_path / "llada", eot_token_id=94)
    engine = Engine.load(folder, device="cpu")
    ends = engine.model.spec.end_ids
    options = {"length": 4, "seed": 0, "logit_bias": dict.fromkeys(ends, 100)}
    assert len(ends) == 2 and set(engine.generate([5], **options)[0].tokens) <= set(ends)
    assert not set(engine.generate([5], ban_eos=True, **options)[0].tokens) & set(ends)


def test_biases_and_the_repetition_penalty_are_those_of_transformers(llama):
    from transformers import RepetitionPenaltyLogitsProcessor

    ids, bias = [0, 270, 271], {272: 1.5, 273: -100}
    for _ in range(12):
        given = torch.tensor([ids])
        logits = RepetitionPenaltyLogitsProcessor(1.7)(given, llama.logits(given, block=1)[:, -1])[
            0
        ]
        logits[list(bias)] += torch.tensor(list(bias.values()))
        logits[[*llama.model.spec.end_ids, *llama.model.spec.barred_ids]] = -torch.inf
        ids.append(int(logits.argmax()))
    options = {"length": 12, "temperature": 0, "ban_eos": True, "logit_bias": bias}
    samples = llama.generate([ids[:3], ids[:3], [0]], repetition_penalty=1.7, **options)
    assert samples[0].tokens == samples[1].tokens == ids[3:]
    assert llama.generate(ids[:3], **options)[0].tokens != ids[3:]
    with pytest.raises(InputError, match="token ids from 0"):
        llama.generate([0], logit_bias={len(PIECES): 1})
