"""A stream's pieces join to the plain answer, whatever the passes cut in two."""

import pytest
from block_support import RECIPES, SMALL, whole_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from serve_support import in_thread
from support import SETTINGS, copy_checkpoint, random_pack
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dlmengine import Engine, Request
from dlmengine.runtime import Row
from dlmengine.runtime.rows import HALF_A_CHARACTER, certain
from dlmengine.serve.incremental import IncrementalDecoder
from dlmengine.tasks.task import make_task


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    """Each token is a byte, and most are half of a character."""
    folder = copy_checkpoint(tiny["roberta"], tmp_path_factory.mktemp("stream") / "bytes")
    spec, split = Engine.load(folder, device="cpu").model.spec, pre_tokenizers.ByteLevel(False)
    special = {i: f"<|{i}|>" for i in {*spec.barred_ids, *spec.end_ids}}
    text = "ab" + "".join(chr(0x100 + 64 * (i % 28) + i) for i in range(64))
    letters = iter(dict.fromkeys("".join(word for word, _ in split.pre_tokenize_str(text))))
    vocabulary = {special.get(i) or next(letters): i for i in range(spec.vocabulary)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    return Engine.load(folder, random_pack(), "cpu")


def each_pass(engine, prompt, **keywords):
    """The settled text and the progress after each pass, with none skipped."""
    task = make_task(engine.options(seed=0, keywords=keywords), Request(prompt), 0)
    decoder = IncrementalDecoder(Row(task), is_streamed=True, shows_canvas=True)
    seen = []
    for [row] in engine.runner.run(None, [decoder.row], engine.runner.limits_for([task])):
        decoder.update()
        settled = row.policy.canvas[task.given : row.policy.settled].tolist()
        seen.append((engine.codec.text(settled), decoder.progress))
    return seen


@given(st.text("ab" + HALF_A_CHARACTER), st.lists(st.text("ab", min_size=1, max_size=5)))
def test_no_more_is_held_back_than_could_change(text, stops):
    whole = text.rstrip(HALF_A_CHARACTER)
    starts = {stop[:size] for stop in stops for size in range(len(stop))} | {""}
    end = min(at for at in range(len(whole) + 1) if whole[at:] in starts)
    assert certain(text, stops) == whole[:end]


@pytest.mark.parametrize(("family", "keywords"), SETTINGS)
def test_text_only_grows_under_every_sampler(tiny_engine, family, keywords):
    keywords = keywords | {"length": 10}
    [sample] = tiny_engine(family).generate("ab", seed=0, **keywords)
    texts = [now.text for _, now in each_pass(tiny_engine(family), "ab", **keywords)]
    assert texts[-1] == sample.completion
    assert all(sample.completion.startswith(text) for text in texts)


@pytest.mark.parametrize("recipe", RECIPES)
def test_text_only_grows_on_the_models_that_write_in_blocks(tmp_path, recipe):
    engine = Engine.load(whole_checkpoint(recipe, tmp_path / "model"), device="cpu")
    keywords = SMALL[recipe] | {"length": 10, "ban_eos": True, "chat": False}
    [sample] = engine.generate("abc", seed=0, **keywords)
    seen = [now for _, now in each_pass(engine, "abc", **keywords)]
    assert seen[-1].text == sample.completion and len({now.text for now in seen}) > 1
    assert all(sample.completion.startswith(now.text) for now in seen)
    assert "mask" not in {kind for kind, _ in seen[-1].canvas}


def test_what_such_a_model_cannot_do_is_refused(tmp_path):
    engine = Engine.load(whole_checkpoint("diffusiongemma", tmp_path / "model"), device="cpu")
    with in_thread(engine, context=60) as server:
        assert "cannot lead up to a suffix" in server.complete(suffix="b").text
        assert "60 steps at most" in server.complete(max_tokens=9, block=1, steps=9).text
        assert server.call("/v1/rewrite", {"input": "a"}).status == 400


def test_half_a_character_and_the_start_of_a_stop_are_held_back(engine):
    keywords = {"length": 40, "block": 1, "ban_eos": True, "temperature": 3}
    [whole] = [sample.completion for sample in engine.generate("ab", seed=0, **keywords)]
    at = next(i for i in range(9, len(whole)) if HALF_A_CHARACTER not in whole[i])
    for stop, wanted in (([], whole), ([whole[at : at + 4]], whole[:at])):
        seen = each_pass(engine, "ab", stop=stop, **keywords)
        assert any(not wanted.startswith(settled) for settled, _ in seen)  # so there is a risk
        assert all(wanted.startswith(now.text) for _, now in seen)
        assert seen[-1][1].text == wanted and len({now.text for _, now in seen}) > 2

        with in_thread(engine) as server:
            events = server.complete("ab", seed=0, stream=True, stop=stop, **keywords).events
        assert "".join(event["choices"][0]["text"] for event in events) == wanted


def test_the_canvas_shows_each_token_arrive(tiny_engine):
    engine, prompt = tiny_engine("roberta"), "ab[MASK*3]cd[MASK*2]"
    frames = [sample.text for [sample] in engine.stream(prompt, seed=0, ban_eos=True)]
    for frame, (_, now) in zip(frames, each_pass(engine, prompt, ban_eos=True), strict=True):
        assert "".join(" ░░░" if kind == "mask" else text for kind, text in now.canvas) == frame
        assert [text for kind, text in now.canvas if kind == "given"] == ["ab", "cd"]
        assert [len(text) for kind, text in now.canvas if kind == "new"] == [1]


def test_the_chunks_of_several_choices(engine):
    body = {"n": 3, "seed": 1, "max_tokens": 12, "steer": "sports"}
    with in_thread(engine) as server:
        plain = server.complete(**body).json
        options = {"include_usage": True, "include_canvas": True}
        reply = server.complete(**body, stream=True, stream_options=options)
    *chunks, last = reply.events
    assert reply.headers["Content-Type"].startswith("text/event-stream") and reply.text.isascii()
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert {(c["id"], c["object"], c["usage"]) for c in chunks} == {
        (last["id"], plain["object"], None)
    }
    for wanted in plain["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == wanted["index"]]
        assert "".join(choice["text"] for choice in own) == wanted["text"]
        reasons = [choice["finish_reason"] for choice in own]
        assert reasons == [None] * (len(own) - 1) + [wanted["finish_reason"]]
        assert own[-1]["canvas"][0] == {"kind": "given", "text": "a"}
