"""What a request means, and what comes back."""

import re

import pytest
from known_stances import known_stances
from serve_support import in_thread
from support import CHAT_TEMPLATE, add_tokenizer, copy_checkpoint, random_pack

from dlmengine import Engine
from dlmengine.errors import InputError, LoadError
from dlmengine.sampling import Sampling
from dlmengine.serve.service import Service

USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    folder = copy_checkpoint(tiny["roberta"], tmp_path_factory.mktemp("serve") / "tiny")
    return Engine.load(add_tokenizer(folder, CHAT_TEMPLATE), random_pack(), "cpu")


@pytest.fixture(scope="module")
def server(engine):
    with in_thread(engine, context=100) as client:
        yield client


def completions(samples):
    return [sample.completion for sample in samples]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"steer": "sports", "temperature": 1.5, "top_p": 0.9},
        {"steer": {"negative": 3, "formal": None}, "schedule": "adaptive", "length": 9},
        {"steer": ["sports", "formal"], "schedule": {"sports": [0, 2]}, "length": 9},
        {"cache": "dual", "threshold": 0.1, "guidance": 1, "positions": "masked", "length": 9},
        {"sampler": "ancestral", "steps": 3, "stop": ["e", "1"]},
        {"fast": True, "chat": True, "length": 9},
    ],
)
def test_a_seeded_request_gives_what_generate_gives(server, engine, keywords):
    samples = engine.generate(["one", "one", "two", "two"], seed=5, **keywords)
    reply = server.complete(["one", "two"], n=2, seed=5, **keywords)
    assert reply.texts == completions(samples)
    found = [(c["index"], c["steer"], c["finish_reason"]) for c in reply.json["choices"]]
    assert found == [(i, s.steer, s.finish_reason) for i, s in enumerate(samples)]


def test_every_sampling_keyword_is_a_field_of_both_routes(server):
    schemas = server.call("/openapi.json").json["components"]["schemas"]
    for body in ("Completion", "Chat"):
        assert schemas[body]["properties"].keys() >= {*Sampling.model_fields, "fast", "steer"}


def test_a_reply_names_the_seed_that_gives_it_again(server):
    first, second = (server.complete(max_tokens=9, ban_eos=True) for _ in range(2))
    assert first.texts != second.texts
    assert server.complete(max_tokens=9, ban_eos=True, seed=first.json["seed"]).texts == first.texts
    assert server.complete(max_tokens=2, seed=-1).json["seed"] == 2**63 - 1


def test_the_name_of_the_model_steers(server, engine):
    steer = {"sports": 2, "formal": None}
    wanted = completions(engine.generate("a", steer=steer, seed=0, length=9))
    assert wanted != completions(engine.generate("a", seed=0, length=9))
    for body in (
        {"model": "tiny:sports=2,formal"},
        {"model": "roberta:sports=2", "steer": "formal"},
        {"model": "tiny", "steer": "sports=2, formal"},
    ):
        reply = server.complete(seed=0, max_tokens=9, **body)
        assert (reply.texts, reply.json["model"]) == (wanted, body["model"])


def test_the_models_are_the_poles(server, engine):
    cards = server.call("/v1/models").json["data"]
    assert [card["id"] for card in cards] == ["tiny", *(f"tiny:{p}" for p in engine.pack.poles)]
    poles = [{"name": "sports", "recommended": 3}, {"name": "business", "recommended": 4}]
    assert cards[0]["attributes"][1] == {"name": "topic", "poles": poles}
    assert server.call("/v1/models/tiny:sports=2").json["id"] == "tiny:sports=2"
    for model in ("tin", "tinyx", "tiny:golf"):
        assert server.call(f"/v1/models/{model}").status == 404


def test_a_pole_that_no_name_can_spell_is_only_an_attribute(tiny_with_tokenizer):
    engine = Engine.load(tiny_with_tokenizer["roberta"], random_pack(poles={"a": ("b=c", "d")}))
    with in_thread(engine) as server:
        assert [m["id"] for m in server.call("/v1/models").json["data"]] == ["roberta", "roberta:d"]
        assert server.complete(steer={"b=c": 1}, max_tokens=1).status == 200


def test_a_suffix_makes_a_gap(server, engine):
    [sample] = engine.generate("ab[MASK*5]cd", seed=1, steer="sports", ban_eos=True)
    body = {"max_tokens": 5, "seed": 1, "steer": "sports", "ban_eos": True}
    reply = server.complete("ab", suffix="cd", **body)
    assert sample.text == f"ab{reply.texts[0]}cd"
    assert reply.json["usage"] == {"prompt_tokens": 6, "completion_tokens": 5, "total_tokens": 11}
    assert reply.texts != server.complete("ab", suffix="xy", **body).texts


def test_rewrite_gives_what_the_engine_gives(server, engine):
    texts, options = (
        ["the bad cat is slow", "it is rude. " * 12, "?"],
        {"share": 0.5, "seed": 4, "temperature": 1.0},
    )
    with known_stances():
        samples = engine.rewrite(texts, {"negative": 9}, **options)
        reply = server.call("/v1/rewrite", {"input": texts, "model": "tiny:negative=9", **options})
    assert any(sample.edits for sample in samples)
    assert [(c["text"], c["edits"], c["turned"]) for c in reply.json["choices"]] == [
        (sample.text, sample.edits, sample.turned) for sample in samples
    ]
    for body, words in (
        ({"input": "a b"}, "needs steer"),
        ({"input": [], "steer": "sports"}, "input is []"),
        ({"input": "a " * 10_001, "steer": "sports"}, "20,000 characters at most"),
        ({"input": "a b", "steer": "sports", "stream": True}, "Unknown field 'stream'"),
    ):
        reply = server.call("/v1/rewrite", body)
        assert reply.status == 400 and words in reply.json["error"]["message"]


def test_a_mask_in_a_prompt_is_text_unless_gaps_are_asked_for(server, engine):
    prompt, body = "a[MASK*3]b[MASK*2]c", {"seed": 2, "ban_eos": True}
    plain = engine.generate(prompt, gaps=False, length=4, **body)
    assert server.complete(prompt, max_tokens=4, **body).texts == completions(plain)
    [filled] = completions(engine.generate(prompt, **body))
    assert server.complete(prompt, gaps=True, **body).texts == [filled]
    events = server.complete(prompt, gaps=True, stream=True, **body).events
    assert "".join(event["choices"][0]["text"] for event in events) == filled

    messages = [{"role": "user", "content": prompt}]
    [answer] = completions(engine.generate(messages, gaps=False, length=4, **body))
    reply = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 4, **body})
    assert reply.json["choices"][0]["message"] == {"role": "assistant", "content": answer}


def test_a_special_token_in_a_prompt_is_that_token(server):
    assert server.complete("a<|2|>b", max_tokens=1).json["usage"]["prompt_tokens"] == 3 + 2


def test_token_ids_and_echo(server, engine):
    ids, body = engine.tokenizer.encode("abc"), {"seed": 0, "max_tokens": 4}
    [text] = server.complete("abc", **body).texts
    assert server.complete(ids, **body).texts == server.complete([ids], **body).texts == [text]
    assert server.complete(ids, echo=True, **body).texts == ["abc" + text]
    events = server.complete("abc", echo=True, stream=True, **body).events
    assert "".join(event["choices"][0]["text"] for event in events) == "abc" + text


def test_usage_counts_a_prompt_once_and_no_padding(tiny_engine):
    with in_thread(tiny_engine("llada")) as server:
        reply = server.complete(["ab", "abcd"], n=8, seed=0, max_tokens=40, steps=5, temperature=9)
    assert {choice["finish_reason"] for choice in reply.json["choices"]} == {"stop", "length"}
    assert reply.json["usage"]["prompt_tokens"] == 2 + 4
    assert reply.json["usage"]["completion_tokens"] == len("".join(reply.texts))


def test_neutral_and_null_fields_change_nothing(server):
    wanted = server.complete(seed=3, max_tokens=6).texts
    neutral = {"best_of": 1, "logit_bias": {}, "presence_penalty": 0.0, "frequency_penalty": 0}
    neutral |= {"logprobs": False, "user": "me", "tools": [], "stop": "", "suffix": "", "top_p": 1}
    neutral |= {"tools": [{"type": "function"}], "tool_choice": "none", "ignore_eos": False}
    neutral |= {"stream_options": {"continuous_usage_stats": True}, "prompt_cache_retention": "24h"}
    nulls = dict.fromkeys([*Sampling.model_fields, "n", "stream", "logprobs", "steer", "anything"])
    assert server.complete(seed=3, max_tokens=6, **neutral).texts == wanted
    assert server.complete(seed=3, max_tokens=6, **nulls).texts == wanted


@pytest.mark.parametrize("off", ["off", -1, 0])
def test_a_default_can_be_turned_off(server, engine, off):
    wanted = completions(engine.generate("a", seed=0, temperature=9, top_k=None))
    assert wanted != completions(engine.generate("a", seed=0, temperature=9))
    assert server.complete(seed=0, temperature=9, top_k=off).texts == wanted


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"logprobs": 0}, "logprobs", "lacks logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty", "or send 0"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "{token id: a number"),
        ({"best_of": True}, "best_of", "lacks best_of"),
        ({"temprature": 0}, "temprature", "Did you mean 'temperature'"),
        ({"pack": "run/pack.safetensors"}, "pack", "Unknown field 'pack'"),
        ({"\ud800": 1}, "\ud800", "Unknown field"),
        ({"temperature": "hot"}, "temperature", "temperature is 'hot'"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"top_k": -2}, "top_k", "top_k is -2"),
        ({"max_tokens": 0}, "max_tokens", "max_tokens is 0"),
        ({"max_tokens": 3, "length": 4}, "max_tokens", "give one"),
        ({"seed": 2**63}, "seed", "seed is"),
        ({"prompt": ["a", 1]}, "prompt", "a list of either"),
        ({"prompt": "\ud800"}, "prompt", "valid Unicode"),
        ({"suffix": "\ud800"}, "suffix", "suffix is"),
        ({"prompt": []}, "prompt", "empty list"),
        ({"steer": {"sports": True}}, "steer", "{pole: strength}"),
        ({"schedule": [1] * 5000}, "schedule", "at most 4096 weights"),
        ({"model": "tiny:sports", "steer": "sports"}, "steer", "Both model and steer"),
        ({"stream_options": {"usage": True}}, "usage", "Unknown field"),
        ({"steer": "sport"}, None, "Did you mean 'sports'"),
        ({"model": "tiny:sports=lots"}, None, "not a number"),
        ({"prompt": [96]}, None, "Token ids run from 0 to 95"),
        ({"n": 65}, None, "64 texts at most"),
        ({"prompt": ["a"] * 33, "n": 2}, None, "64 texts at most"),
        ({"max_tokens": 98}, None, "context is 100"),
        ({"max_tokens": 97, "suffix": "b"}, None, "context is 100"),
        ({"prompt": "a" * 98}, None, "prompt has 100 tokens, and this server's context is 100"),
        ({"chat": True, "chat_template_kwargs": {"chat_template": "a"}}, None, "no variable"),
        ({"tools": [{}], "tool_choice": "auto"}, "tools", "lacks tools"),
        ({"max_tokens": 10**5}, None, "limit of 128"),
        ({"steps": 101}, None, "100 steps at most"),
        ({"threshold": 0.5, "factor": 1}, None, "give one"),
        ({"suffix": "b", "chat": True}, None, "chat must be off"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(server, body, param, words):
    for is_streamed in (False, True):
        reply = server.complete(**body, stream=is_streamed)
        error = reply.json["error"]
        assert (reply.status, error["type"], error["param"]) == (
            400,
            "invalid_request_error",
            param,
        )
        assert words in error["message"]
    assert server.service.in_flight == 0


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "messages is []"),
        (USER * 4097, "at most 4096 items"),
        ([{"role": "user"}], "messages.0.content is missing"),
        ([{"role": "tool", "content": "a"}], "messages.0.role is 'tool'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "parts of the type text"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "lacks tool_calls"),
    ],
)
def test_a_bad_message_is_named(server, messages, words):
    reply = server.call("/v1/chat/completions", {"messages": messages})
    assert reply.status == 400 and words in reply.json["error"]["message"]


def test_messages_in_each_of_their_forms(server, engine):
    def answer(*messages):
        body = {"messages": messages, "seed": 0, "max_completion_tokens": 6, "ban_eos": True}
        return server.call("/v1/chat/completions", body).json["choices"][0]["message"]["content"]

    plain = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": "c"}, *USER]
    parts = [{"type": "text", "text": text} for text in "ab"]
    returned = plain[1] | {"refusal": None, "annotations": [], "tool_calls": None, "more": {"a": 1}}
    [wanted] = completions(engine.generate(plain, seed=0, length=6, ban_eos=True))
    assert (
        answer(*plain) == answer({"role": "developer", "content": parts}, returned, *USER) == wanted
    )


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/v1/completions", "{", {}, 400, "not JSON"),
        ("/v1/completions", "[]", {}, 400, "a JSON object"),
        ("/v1/completions", "[" * 10**5, {}, 400, "parsing the body"),
        ("/v1/completions", b'"\xff"', {}, 400, "parsing the body"),
        ("/v1/completions", "{}", {"Content-Type": "text/plain"}, 400, "application/json"),
        ("/v1/completions", {"model": "gpt"}, {}, 404, "This server has tiny"),
        ("/v1/completions", None, {}, 405, "Not Allowed"),
        ("/v1/embeddings", {}, {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_error_has_the_same_shape(server, path, body, headers, status, words):
    reply = server.call(path, body, headers)
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    assert reply.status == status and words in reply.json["error"]["message"]


def test_a_model_with_no_template_continues_the_messages_as_text(tiny_engine):
    engine, body = tiny_engine("roberta"), {"messages": USER * 2, "seed": 0, "max_tokens": 4}
    with in_thread(engine) as server:
        assert "has none" in server.call("/v1/chat/completions", body | {"chat": True}).text
        [choice] = server.call("/v1/chat/completions", body).json["choices"]
        typed = body | {"messages": [{"role": "user", "content": "a<|2|>"}]}
        assert server.call("/v1/chat/completions", typed).json["usage"]["prompt_tokens"] == 6 + 2
    assert [choice["message"]["content"]] == completions(
        engine.generate("hi\nhi", seed=0, length=4)
    )


def test_a_default_length_shrinks_to_the_context(server):
    for suffix, left in ((None, 8), ("abc", 5)):
        usage = server.complete("a" * 90, suffix=suffix, ban_eos=True).json["usage"]
        assert (usage["completion_tokens"], usage["total_tokens"]) == (left, 100)


def test_a_request_wins_over_the_flags_of_the_launch(engine):
    defaults = {"threshold": 0.05, "length": 7, "temperature": 2.0}
    with in_thread(engine, name="a:b", defaults=defaults, batch_tokens=30) as server:
        for body, keywords in (({}, defaults), ({"factor": 1}, defaults | {"threshold": None})):
            wanted = completions(engine.generate("a", seed=0, steer="sports", **keywords | body))
            assert server.complete(model="a:b:sports", seed=0, **body).texts == wanted
        assert server.complete(model="tiny").status == 404
        assert "runs 30 at once" in server.complete(guidance=1, max_tokens=20).text


def test_a_launch_that_could_not_serve_is_refused(engine, tiny):
    with pytest.raises(LoadError, match="no tokenizer"):
        Service(Engine.load(tiny["roberta"], device="cpu"), 8, 8)
    with pytest.raises(InputError, match="limit of 128"):
        Service(engine, 8, 8, context=129)
    with pytest.raises(InputError, match="cannot hold"):
        Service(engine, 8, 8, context=100, batch_tokens=99)


def test_the_playground_may_reach_nothing_else(server):
    page = server.call("/")
    assert page.headers["Content-Security-Policy"].count("'sha256-") == 2
    assert not re.search(r"://|innerHTML|insertAdjacentHTML|document\.write", page.text)
    assert server.call("/docs").status == 404


def test_ignore_eos_and_logit_bias_are_obeyed(tiny_engine):
    engine = tiny_engine("llada")
    [end], [letter] = engine.model.spec.end_ids, engine.codec.ids("x")
    body = {"max_tokens": 5, "logit_bias": {str(end): 100, str(letter): 50}}
    with in_thread(engine) as server:
        assert server.complete(**body).texts == [""]
        assert server.complete(**body, ignore_eos=True).texts == ["xxxxx"]


def test_a_requests_bans_and_variables_add_to_those_of_the_launch(tiny, tmp_path):
    template = CHAT_TEMPLATE + "{{ one }}{{ two }}"
    engine = Engine.load(add_tokenizer(copy_checkpoint(tiny["roberta"], tmp_path / "a"), template))
    bias = {str(engine.codec.ids(letter)[0]): 90 - 30 * i for i, letter in enumerate("xyz")}
    defaults = {"ban": ["*x*"], "chat_template_kwargs": {"one": "a"}, "length": 2}
    with in_thread(engine, defaults=defaults) as server:
        texts = [server.complete(logit_bias=bias, ban=ban).texts for ban in ("off", None, "*y*")]
        assert texts == [["xx"], ["yy"], ["zz"]]
        body = {"messages": USER, "chat_template_kwargs": {"two": "bc"}}
        usage = server.call("/v1/chat/completions", body).json["usage"]
    assert usage["prompt_tokens"] == len("(hi):abc") + 1


def test_a_space_before_a_gap_is_not_doubled(default_engine):
    with in_thread(default_engine) as server:
        body = {"suffix": " of France.", "max_tokens": 1, "temperature": 0}
        assert server.complete("Paris is the ", **body).texts == ["capital"]
