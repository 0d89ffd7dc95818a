"""What the models with an exact cache share: the cache, shared starts, batches and refusals."""

import random
from functools import cache

import pytest
import torch
from block_support import MASK, RECIPES, SMALL, whole_checkpoint
from support import random_pack
from torch.testing import assert_close

from dlmengine import Engine, Request, Steering
from dlmengine.errors import InputError
from dlmengine.layers import attention
from dlmengine.runtime import BatchLimits, Row
from dlmengine.runtime import prefixes as starts
from dlmengine.tasks.task import make_task

PACK = random_pack()
STEER = {"positive": 1.5, "business": 2.0}
EXACT = [recipe for recipe in RECIPES if recipe != "qwen3-mdlm"]
LONG = list(range(10, 29))


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    home = tmp_path_factory.mktemp("blocks")
    return cache(lambda recipe: Engine.load(whole_checkpoint(recipe, home / recipe), PACK, "cpu"))


def tokens_run(engine, *arguments, **keywords):
    """The samples, and how many tokens each pass computed."""
    counts = []
    count = lambda _, inputs: counts.append(inputs[0].shape[:-1].numel())  # noqa: E731
    with engine.model.blocks[0].register_forward_pre_hook(count):
        return engine.generate(*arguments, **keywords), counts


@pytest.mark.parametrize("positions", ["all", "generated"])
@pytest.mark.parametrize("recipe", EXACT)
def test_cached_equals_uncached_when_steered(engine_of, recipe, positions):
    engine = engine_of(recipe)
    options = SMALL[recipe] | {"length": 10, "seed": 0, "temperature": 0.8, "ban_eos": True}
    options |= {"positions": positions, "guidance": 0.5 * engine.model.spec.has_mask}
    cached, few = tokens_run(engine, LONG[:9], steer=STEER, **options)
    plain, many = tokens_run(engine, LONG[:9], steer=STEER, cache=None, **options)
    assert cached == plain and 2 * sum(few) < sum(many)
    assert cached[0].tokens != engine.generate(LONG[:9], **options)[0].tokens


def test_steered_causal_tokens_are_those_of_a_plain_loop(engine_of):
    engine, ids = engine_of("causal"), LONG[:5]
    model, steering = engine.model, Steering(PACK, STEER).to(engine.device)
    for _ in range(8):
        run = model.whole(torch.tensor([ids]))._replace(taps=[lambda x, n, _: steering(x, n)])
        ids = [*ids, int(model.head(model(run))[0, -1, :91].argmax())]
    [sample] = engine.generate(LONG[:5], steer=STEER, length=8, temperature=0)
    assert sample.tokens == ids[5:] and sample.passes == 8


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_row_depends_on_no_batchmate_admission_or_abort(engine_of, recipe):
    """Many prompts start alike, and the pool is small, so that starts are shared and lost."""
    engine, rng, tasks = engine_of(recipe), random.Random(0), []
    for seed in range(12):
        keywords = SMALL[recipe] | ({"cache": None} if seed % 6 == 5 else {})
        call = engine.options(keywords=keywords | {"temperature": rng.choice([0, 1.0])})
        prompt = LONG[: rng.choice([2, 12, 16, 17])] + rng.sample(range(30, 80), rng.randrange(3))
        steer, schedule = rng.choice([({}, None), (STEER, None), (STEER, [1, 0, 2])])
        own = rng.choice([{}, {"top_k": 9, "top_p": 0.8}, {"stop": "e"}, {"early_stop": True}])
        tasks.append(
            make_task(call, Request(prompt, steer, schedule, seed, rng.randint(1, 6), **own), 0)
        )
    rows = list(map(Row, tasks))
    coming, aborted = list(rows), None
    with engine.runner.scheduler(PACK, BatchLimits(4, 80)) as scheduler:
        while coming or scheduler:
            for _ in range(min(rng.choice([0, 1, 3]), len(coming))):
                scheduler.add(coming.pop())
            if aborted is None and len(scheduler.admit()) > 2:
                scheduler.abort(aborted := next(iter(scheduler.running)))
            scheduler.step()
    for row in set(rows) - {aborted}:
        [alone] = engine.runner.finished(PACK, [row.task])
        assert row.sample() == alone.sample()


@pytest.mark.parametrize(
    ("recipe", "shared"),
    [("causal", 18), ("sdar", 16), ("qwen3-bd3lm", 19), ("diffusiongemma", 19)],
)
def test_prompts_that_start_alike_compute_it_once(engine_of, recipe, shared, monkeypatch):
    engine, options = engine_of(recipe), SMALL[recipe] | {"length": 4, "seed": 1, "ban_eos": True}
    rows = [Request(LONG, STEER)] * 3 + [Request(LONG, {"positive": 1})]
    found = [tokens_run(engine, rows, batch_size=size, **options) for size in (4, 1)]
    monkeypatch.setattr(starts, "LEAST_SHARED", 99)
    expected, counts = tokens_run(engine, rows, **options)
    for samples, fewer in found:  # together, and one after another as retries are
        assert samples == expected and sum(counts) - sum(fewer) == 2 * shared


def test_a_start_is_shared_only_up_to_the_block_that_differs(engine_of):
    engine, options = engine_of("sdar"), {"length": 1, "temperature": 0}
    prompts = [LONG, [*LONG[:11], 77, *LONG[12:]]]
    samples, counts = tokens_run(engine, prompts, **options)
    assert counts == [20 + 20 - 8]
    assert samples[1].tokens == engine.generate(prompts[1], **options)[0].tokens


@pytest.mark.parametrize("recipe", RECIPES)
def test_padding_and_pieces_of_queries_change_nothing(engine_of, recipe, monkeypatch):
    engine, ids = engine_of(recipe), torch.tensor([LONG])
    expected = engine.logits(ids[:, 3:17], block=4)
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 5)
    padded = engine.logits(ids, [[0] * 3 + [1] * 14 + [0] * 2], block=4)
    assert_close(padded[:, 3:17], expected, atol=5e-4, rtol=0)
    assert padded.isfinite().all()


@pytest.mark.parametrize("recipe", ["sdar", "diffusiongemma", "causal"])
def test_a_long_prompt_does_not_pad_its_batchmates_attention(engine_of, recipe, monkeypatch):
    engine, scores, attend = engine_of(recipe), [], attention.attend
    rows = [Request(prompt, STEER, seed=0, length=3) for prompt in ([5], (LONG * 13)[:240], [6, 7])]
    expected = [engine.generate(row, **SMALL[recipe])[0] for row in rows]

    def counted(q, k, *rest):
        scores.append(len(q) * q.shape[2] * k.shape[2])
        return attend(q, k, *rest)

    monkeypatch.setattr(attention, "is_fusable", lambda x: False)  # the path that GPUs take
    monkeypatch.setattr(attention, "attend", counted)
    assert engine.generate(rows, **SMALL[recipe]) == expected and max(scores) < 250**2


@pytest.mark.parametrize("recipe", ["llada2", "sdar", "qwen3-bd3lm"])
def test_gaps_are_filled_and_an_end_token_in_the_prompt_stops_nothing(engine_of, recipe):
    engine, prompt = engine_of(recipe), [5, MASK, 91, *LONG[:6], MASK, MASK, 7]
    options = SMALL[recipe] | {"ban_eos": True, "early_stop": True, "seed": 0}
    for length in (0, 5):
        [sample] = engine.generate(prompt, length=length, **options)
        assert len(sample.tokens) == 3 + length and not {MASK, 91} & {*sample.tokens}
        assert [sample] == engine.generate(prompt, length=length, cache=None, **options)


def test_the_last_block_stops_at_the_models_limit(engine_of):
    for recipe in ("sdar", "diffusiongemma"):
        [sample] = engine_of(recipe).generate([9] * 254, block=7, steps=1, ban_eos=True)
        assert len(sample.tokens) == 2


@pytest.mark.parametrize("recipe", ["llada2.1", "diffusiongemma", "causal"])
def test_settled_text_is_never_taken_back(engine_of, recipe):
    engine = engine_of(recipe)
    call = engine.options(seed=0, keywords=SMALL[recipe] | {"length": 11, "ban_eos": True})
    row = Row(task := make_task(call, Request("hello"), 0))
    texts = [
        row.settled_text() for _ in engine.runner.run(None, [row], engine.runner.limits_for([task]))
    ]
    assert all(texts[-1].startswith(text) for text in texts) and len(set(texts)) > 2
    assert texts[-1] == row.sample().completion


def test_top_k_comes_before_top_p(engine_of):
    engine, options = engine_of("causal"), {"length": 1, "temperature": 4.0, "seed": 0}
    chances = (engine.logits([LONG[:3]])[0, -1] / 4).softmax(0).sort(descending=True)
    assert chances.values[:4].sum() < 0.5  # so the other order would keep all four
    samples = engine.generate([LONG[:3]] * 40, top_k=4, top_p=0.5, **options)
    assert {sample.tokens[0] for sample in samples} == set(chances.indices[:2].tolist())


@pytest.mark.parametrize(
    ("recipe", "prompt", "keywords", "message"),
    [
        ("causal", "a[MASK]b", {}, "no mask token, so it cannot fill"),
        ("diffusiongemma", "a[MASK]b", {}, "no mask token, so it cannot fill"),
        ("diffusiongemma", "a", {"guidance": 1}, "guidance needs a mask token"),
        ("diffusiongemma", "a", {"threshold": 0.9}, "threshold belongs to"),
        ("diffusiongemma", [2, 95], {}, "no image inputs"),
        ("diffusiongemma", [{"role": "user", "content": [{"type": "image"}]}], {}, "no image"),
        ("causal", "a", {"positions": "masked"}, "needs a mask token"),
        ("causal", "a", {"steps": 4, "length": 8}, "steps cannot be 4"),
        ("causal", "a", {"block": 4}, "block belongs to"),
        ("sdar", "a", {"sampler": "confidence"}, "does not fit this model's attention"),
        ("sdar", "a", {"block": None}, "block cannot be off"),
        ("sdar", "a", {"lookahead": 1}, "lookahead belongs to"),
        ("sdar", "a", {"order": "sequential", "threshold": 0.5}, "needs the order"),
        ("llada2", "a", {"order": "entropy", "edit_threshold": 0.5}, "needs the order"),
        ("qwen3-mdlm", "a", {"sampler": "block"}, "does not fit this model's attention"),
        ("qwen3-mdlm", "a", {"edit_threshold": 0.5}, "edit_threshold belongs to"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(engine_of, recipe, prompt, keywords, message):
    with pytest.raises(InputError, match=message):
        engine_of(recipe).generate(prompt, **keywords)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipes_defaults_fast_and_an_empty_prompt_work(engine_of, recipe):
    for prompt, fast in (("", False), ("hi", True)):
        [sample] = engine_of(recipe).generate(prompt, length=2, fast=fast, seed=0)
        assert len(sample.tokens) == 2 and prompt in sample.text and "░" not in sample.text


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("recipe", ["llada2", "sdar", "diffusiongemma", "causal"])
def test_fewer_bits_follow_float32(engine_of, recipe, options):
    exact = engine_of(recipe)
    rounded = Engine.load(exact.source, PACK, "cpu", **options)
    expected = exact.logits([LONG])[0]
    errors = (rounded.logits([LONG])[0] - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0 < errors.median() < 0.15  # a token that goes to another expert is further off
    [sample] = rounded.generate(LONG, steer=STEER, length=5, **SMALL[recipe])
    assert len(sample.tokens) == 5
