"""`Engine.generate` and `stream`: steering, batches, seeds and threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import (
    LAYERS,
    MODELS,
    SETTINGS,
    dense_shift,
    mixed_requests,
    plain_hooks,
    random_pack,
    random_saes,
    whole_dictionary_edit,
)
from torch import nn

from dlmengine import Engine, Request
from dlmengine.errors import InputError, NumericError
from dlmengine.runtime import BatchLimits, Row
from dlmengine.runtime.slots import Slots
from dlmengine.samplers import analytic
from dlmengine.samplers import batch as offers
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.tasks.task import make_task

PACK, SAES = random_pack(), random_saes()
STEER = {"positive": 1.5, "business": 2.0, "formal": -1.0}
each_setting = pytest.mark.parametrize(("family", "settings"), SETTINGS, ids=str)


def hooked(blocks, saes, pack, steer, weight=lambda: 1, where=lambda x: True):
    """The paper's whole-dictionary hooks, as a context."""

    def edit(layer, x):
        shift = dense_shift(pack, saes[layer], layer, steer) * weight()
        edited = whole_dictionary_edit(x, saes[layer], shift)
        return torch.where(torch.as_tensor(where(x))[..., None], edited, x)

    return plain_hooks(blocks, {layer: partial(edit, layer) for layer in saes})


def test_real_roberta_writes_what_transformers_writes_under_the_hook(
    default_engine, transformers_roberta
):
    """The default recipe as a plain loop: blocks of 4, 4 masks of lookahead, τ 0.8, top-k 50."""
    layers, mask, length, weights = (5, 6, 7), 50264, 12, [3, 1, 2]
    pack, saes = random_pack(768, layers, 256, selected=40), random_saes(768, layers, 256)
    steer = {pole: strength / 10 for pole, strength in STEER.items()}
    prompt = [0, 100, 206, 42, 16]  # <s>I think this is
    canvas, key = [*prompt, *[mask] * length], seed_key(torch.tensor(5))

    blocks = transformers_roberta.roberta.encoder.layer
    with torch.no_grad(), hooked(blocks, saes, pack, steer, lambda: weights[step // 4]):
        for step in range(length):
            end = len(prompt) + step // 4 * 4 + 4
            logits = (
                transformers_roberta(torch.tensor([[*canvas[: end + 4], 2]])).logits[0].double()
            )
            logits[:, [0, 1, 2, 3, mask]] = -torch.inf
            offers = []
            for at in (at for at in range(end) if canvas[at] == mask):
                kept = logits[at].where(logits[at] >= logits[at].topk(50).values[-1], -torch.inf)
                luck = uniform(key, Purpose.TOKEN, step, torch.tensor(at))
                token = int(((kept / 0.8).softmax(0).cumsum(0) < luck).sum())
                offers.append((logits[at].softmax(0)[token], at, token))
            _, at, canvas[at] = max(offers)

    requests = [Request("I think this is", each, weights, seed=5) for each in (steer, {})]
    steered, plain = default_engine.generate(requests, length=length, pack=pack)
    assert steered.tokens == canvas[len(prompt) :] != plain.tokens
    assert plain.text.startswith("I think this is") and "<" not in plain.text


@pytest.mark.parametrize("guidance", [0, 1.5])
@pytest.mark.parametrize("positions", ["all", "generated", "reply", "masked"])
@pytest.mark.parametrize("family", MODELS)
def test_steered_generation_equals_a_plain_loop_with_hooks(
    tiny_engine, family, positions, guidance
):
    engine, weights = tiny_engine(family), [1, 0, 2, 1, 0.5, 3]
    spec = engine.model.spec
    ids = torch.tensor([0, 9, 30, 11, *[spec.mask_id] * 6, *engine.codec.closing])
    generated, is_prompt = ids == spec.mask_id, torch.arange(len(ids)) < 4
    is_prompt[0] = spec.frame is None

    def where(_):
        places = {"all": True, "generated": generated, "masked": ids == spec.mask_id}
        return (places | {"reply": generated | generated.roll(-spec.shift)})[positions]

    counts = [1, 1, 1, 1, 2] if family == "dream" else [1] * 6  # Dream's first step is idle
    weights = weights[: len(counts)]
    with hooked(engine.model.blocks, SAES, PACK, STEER, lambda: weights[step], where):
        for step in range(len(counts)):
            count = counts[step]
            both = torch.stack([ids, ids.masked_fill(is_prompt, spec.mask_id)])
            sigma = -np.log1p(-0.999 * (ids == spec.mask_id).sum().item() / 6)
            given, free = engine.logits(both, sigma=sigma).roll(spec.shift, 1)
            logits = free + (1 + guidance) * (given - free)
            logits[:, list(spec.barred_ids)] = -torch.inf
            confidence, best = logits.double().softmax(1).max(1)
            at = confidence.where(ids == spec.mask_id, -1).topk(count).indices
            ids[at] = best[at]

    settings = {"sampler": "confidence", "order": "low_confidence", "block": None, "steps": 6}
    settings |= {"temperature": 0, "guidance": guidance, "positions": positions, "length": 6}
    settings |= {"ban": None, "no_repeat": None}
    [sample] = engine.generate(ids[:4], steer=STEER, schedule=weights, pack=PACK, **settings)
    assert sample.tokens == ids[generated].tolist()


@pytest.mark.parametrize("family", ["mdlm", "sedd"])
def test_each_forward_pass_takes_its_own_steps_strength(tiny_engine, family, monkeypatch):
    """Steps that reveal nothing are skipped, and noise removal takes the last step's α."""
    engine, seen, edit = tiny_engine(family), [], Slots.edit

    def spy(slots, row, step, x, layer, tokens):
        seen.append(slots.alpha[row, step, layer, 1].item())
        edit(slots, row, step, x, layer, tokens)

    monkeypatch.setattr(Slots, "edit", spy)
    monkeypatch.setattr(analytic, "reveal_probability", lambda _, rate: rate * 0)
    call = engine.options({"sports": 1}, list(range(1, 21)), 0, PACK, {"length": 8, "steps": 20})
    row = Row(make_task(call, Request([5]), 0))
    steps = [row.move.step]
    steps += [
        row.move.step for _ in engine.runner.run(PACK, [row], BatchLimits(1, 9)) if not row.is_done
    ]
    assert engine.model.spec.mask_id not in row.sample().tokens
    assert seen == [min(step + 1, 20) for step in steps for _ in LAYERS]
    assert len(steps) <= 8 if family == "mdlm" else steps == list(range(21))


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_schedule_is_spread_over_the_passes_that_happen(tiny_engine, family):
    def frames(**options):
        options = {"pack": PACK, "length": 16, "temperature": 0, "ban_eos": True} | options
        return [frame[0].tokens for frame in tiny_engine(family).stream([4, 7], **options)]

    plain, late = frames(), frames(steer={"sports": 9}, schedule=[0, 1])
    half = (len(plain) + 1) // 2
    assert len(late) == 16
    assert late[:half] == plain[:half] and late[half] != plain[half]
    if family == "llada":  # Dream's counts depend on the steps
        assert late == frames(steer={"sports": 9}, schedule=[0, 1], steps=1000)


def test_no_hook_is_registered(tiny_engine, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("A hook was registered.")

    for name in ("register_forward_hook", "register_forward_pre_hook"):
        monkeypatch.setattr(nn.Module, name, refuse)
    engine = tiny_engine("roberta")
    for _ in engine.stream("a", steer=STEER, pack=PACK, length=3):
        assert not nn.modules.module._has_any_global_hook()
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in engine.model.modules())


@each_setting
def test_a_row_gets_what_it_would_get_alone(tiny_engine, family, settings, monkeypatch):
    engine, requests = tiny_engine(family), mixed_requests()
    alone = [engine.generate(request, pack=PACK, **settings)[0] for request in requests]
    assert engine.generate(requests, pack=PACK, **settings) == alone
    monkeypatch.setattr(offers, "LOGITS_AT_ONCE", 500)
    assert engine.generate(requests[::-1], pack=PACK, batch_size=3, **settings) == alone[::-1]
    assert not {t for sample in alone for t in sample.tokens} & {*engine.model.spec.barred_ids}


@each_setting
def test_zero_strength_is_unsteered_and_more_is_not(tiny_engine, family, settings):
    requests = [Request([5, 9], steer, seed=3) for steer in ({}, {"sports": 0}, {"sports": 9})]
    plain, zero, strong = tiny_engine(family).generate(requests, pack=PACK, length=12, **settings)
    assert plain.tokens == zero.tokens != strong.tokens


@pytest.mark.parametrize("family", ["roberta", "llada", "dream"])
@pytest.mark.parametrize(
    ("length", "steps", "block"), [(1, 1, 4), (7, 3, 2), (10, 7, 4), (13, 1, 1), (5, 40, 3)]
)
def test_lengths_and_steps_need_not_divide(tiny_engine, family, length, steps, block):
    engine = tiny_engine(family)
    frames = list(engine.stream([5], length=length, steps=steps, block=block, lookahead=1))
    left = [frame[0].tokens.count(engine.model.spec.mask_id) for frame in frames]
    assert len(frames) <= steps and len(frames[-1][0].tokens) == length
    assert left == sorted(set(left), reverse=True) and left[-1] == 0


def test_seeds(tiny_engine):
    def generate(prompts, **options):
        return tiny_engine("mdlm").generate(prompts, length=12, steps=4, **options)

    state = torch.get_rng_state()
    first, neighbour, fresh = (generate([""] * 3, seed=seed) for seed in (0, 1, None))
    samples = first + neighbour + fresh + generate("")
    assert len({s.seed for s in samples}) == len({tuple(s.tokens) for s in samples}) == 10
    assert all(0 <= sample.seed < 2**53 for sample in samples)
    assert generate([""] * 3, seed=0) == first
    assert generate([Request(seed=s.seed) for s in samples], seed=9) == samples
    assert torch.equal(torch.get_rng_state(), state)


def test_a_request_overrides_the_call(tiny_engine):
    requests = ["a", Request("a", steer={}), Request("a", steer=["negative", "formal"], length=2)]
    samples = tiny_engine("llada").generate(requests, steer={"sports": 2}, pack=PACK, length=5)
    assert [s.steer for s in samples] == [{"sports": 2}, {}, {"negative": 1.41, "formal": 3.54}]
    assert [len(s.tokens) for s in samples] == [5, 5, 2]


def test_ids_may_be_lists_arrays_or_tensors(tiny_engine):
    engine, ids = tiny_engine("llada"), [5, 6, 7]
    forms = [ids, [ids], np.array(ids), torch.tensor([ids]), Request(torch.tensor(ids)), tuple(ids)]
    samples = [engine.generate(form, length=np.int64(3), seed=0) for form in forms]
    assert samples == [samples[0]] * len(forms) and samples[0][0].prompt == ids
    assert engine.generate([]) == list(engine.stream([])) == []


@pytest.mark.parametrize("family", MODELS)
def test_a_stream_ends_in_the_sample_and_may_be_left_early(tiny_engine, family):
    engine, options = tiny_engine(family), {"steer": STEER, "pack": PACK, "seed": 1, "steps": 8}
    abandoned = engine.stream(["ab", "c"], length=8, **options)
    assert "░" in next(abandoned)[0].text
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    frames = list(engine.stream(["ab", "c"], length=8, **options))
    assert frames[-1] == engine.generate(["ab", "c"], length=8, **options)
    assert list(abandoned) == frames[1:]


@pytest.mark.parametrize("family", ["roberta", "sedd"])
def test_threads_get_what_calls_in_turn_get(tiny_engine, family):
    def call(n):
        steer = {PACK.poles[n % 6]: n}
        return engine.generate(["a" * n, "b"], steer=steer, pack=PACK, seed=n, length=8, steps=8)

    engine = tiny_engine(family)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(12))) == [call(n) for n in range(12)]


@pytest.mark.parametrize("positions", ["all", "masked"])
@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("family", ["roberta", "llada", "dream"])
def test_an_overflow_is_an_error_and_never_text(tiny, family, layer, positions):
    engine = Engine.load(tiny[family], random_pack(layers=[layer]), "cpu", "float16")
    options = {"length": 6, "steps": 3, "positions": positions}
    with pytest.raises(NumericError, match=r"not finite in float16\. Lower the steering strength"):
        engine.generate([Request([5], {"sports": 1e6})], **options)
    assert len(engine.generate([5], steer="sports", **options)[0].tokens) == 6


@each_setting
def test_weights_that_are_not_finite_are_an_error(tiny_with_tokenizer, family, settings):
    engine = Engine.load(tiny_with_tokenizer[family], device="cpu")
    model = engine.model
    model.embedding.table = model.embedding(torch.arange(model.spec.vocabulary))
    model.embedding.table[5] = torch.nan
    with pytest.raises(NumericError, match="Check the model's weights"):
        engine.generate([[6], [5, 7]], length=6, **settings)
    with pytest.raises(NumericError):
        next(engine.stream([5, 7], length=6, **settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steer": "sports"}, "no pack.*dlmengine learn POLE --model .*llada --examples"),
        ({"steer": "spots", "pack": PACK}, "Did you mean 'sports'"),
        ({"steer": {"sports": float("inf")}, "pack": PACK}, "'sports' is inf"),
        ({"schedule": "unifrom"}, "Did you mean 'uniform'"),
        ({"length": 129}, "limit of 128 tokens"),
        ({"prompts": "a" * 128}, "limit of 128 tokens"),
        ({"prompts": "a[MASK*999999]"}, "limit of 128"),
        ({"prompts": "a" * 1_000_001}, "1000000 characters at most"),
        ({"prompts": "a[MASK*0]"}, "1 token or more"),
        ({"prompts": "a\udc80"}, "not valid Unicode"),
        ({"prompts": [5, 96]}, "from 0 to 95, but the prompt has 96"),
        ({"prompts": [None]}, "text or token ids, not None"),
        ({"prompts": b"bytes"}, "Give a prompt or a list"),
        ({"prompts": Request(length=2.5)}, "length must be a whole number"),
        ({"length": 0}, "nothing to generate"),
        ({"length": -1}, "length is -1"),
        ({"steps": 10**6}, "steps is 1000000.*65536"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "top_p is 0"),
        ({"order": "best"}, "order is 'best'.*low_confidence"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"sampler": "ancestral", "block": 4}, "block belongs to the confidence sampler"),
        ({"sampler": "analytic"}, "needs SEDD's scores"),
        ({"chat": True}, "needs a chat template"),
        ({"prompts": "a[MASK*99999999999]"}, "limit of 128"),
        ({"prompts": f"a[MASK*{'9' * 5000}]"}, "limit of 128"),
        ({"prompts": "a[MASK*1.5]"}, "1 token or more, in digits"),
        ({"prompts": [True, 5]}, "the prompt has True"),
        ({"prompts": {"role": "user", "content": "a"}}, "A chat is a list of messages"),
        ({"prompts": [{"role": "user"}]}, "a role and a content"),
        ({"sampler": "ancestral", "cache": "dual"}, "cache belongs to the confidence sampler"),
        ({"sampler": "ancestral", "prompts": Request(threshold=0.5)}, "threshold belongs to"),
        ({"cache": "full"}, "cache is 'full'.*'prefix' or 'dual'"),
        ({"threshold": 0.9, "factor": 1}, "threshold and factor"),
        ({"threshold": 0.9, "order": "entropy"}, "threshold needs the order"),
        ({"factor": 1, "order_temperature": 1}, "order_temperature must be 0"),
        ({"stop": ["a", ""]}, "stop.1 is ''"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"fast": "yes"}, "fast must be True or False"),
        ({"pack": 3}, "pack takes a Pack"),
        ({"seed": -1}, "seed must be from 0"),
        ({"batch_size": 0}, "batch_size must be from 1"),
    ],
    ids=lambda value: None if isinstance(value, dict) else value,
)
def test_generate_names_a_mistake(tiny_engine, options, message):
    with pytest.raises(InputError, match=message):
        tiny_engine("llada").generate(**options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda e: e.stream(length=999), "limit of 64"),
        (lambda e: e.logits([1, 2]), r"integers \[B, L\]"),
        (lambda e: e.logits([[1], [2, 3]]), r"must be \[B, L\]"),
        (lambda e: e.logits([[65]]), "from 0 to 64"),
        (lambda e: e.logits([[1] * 65]), "limit of 64"),
        (lambda e: e.logits([[1]], [[1, 1]]), r"attention_mask must be \[1, 1\]"),
        (lambda e: e.logits([[1]], sigma=[1, 2]), "sigma must be one number or 1"),
        (lambda e: e.logits([[1]], sigma="high"), "sigma"),
        (lambda e: e.states([[1]], [3]), "from 0 to 2, not 3"),
        (lambda e: e.states([[1]], 1), "layers must be a list"),
    ],
)
def test_the_other_methods_name_a_mistake(tiny_engine, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(tiny_engine("sedd"))


def test_a_pole_that_was_trained_on_replies_steers_only_them_unless_told(tiny_engine):
    topic = PACK.attributes["topic"]
    poles = [pole.model_copy(update={"positions": "reply"}) for pole in topic.poles]
    pack = replace(PACK, attributes=PACK.attributes | {"topic": replace(topic, poles=poles)})
    generate = partial(tiny_engine("dream").generate, "a long prompt", length=9, seed=0)
    for pole, usual, other in (("sports", "reply", "all"), ("formal", "all", "reply")):
        samples = generate(steer=pole, pack=pack)
        assert samples == generate(steer=pole, pack=PACK, positions=usual)
        assert samples != generate(steer=pole, pack=pack, positions=other)
