"""The scheduler: a row's neighbours change nothing, and cost it nothing."""

import os
import random

import pytest
import torch
from support import MODELS, SETTINGS, mixed_requests, random_pack

from dlmengine import Engine, Pack, Request
from dlmengine.errors import FaultError, InputError, NumericError
from dlmengine.layers.linear import Linear
from dlmengine.runtime import BatchLimits, Row, runner, slots
from dlmengine.runtime.scheduler import RowTooLargeError, Scheduler, Taps
from dlmengine.steering.resident import SteeredLayer
from dlmengine.tasks.task import make_task

PACK = random_pack()


def random_task(engine, rng, settings):
    call = engine.options(pack=PACK, keywords=settings)
    own = {"temperature": [0, 0.5, 2], "top_k": [1, 7], "top_p": [0.6], "stop": ["e", ["1", " "]]}
    if call.sampling.sampler == "confidence" and call.sampling.order == "low_confidence":
        own |= {"threshold": [0.05, 0.3], "early_stop": [True]}
    chosen = {name: rng.choice(values) for name, values in own.items() if rng.random() < 0.3}
    request = rng.choice(mixed_requests())
    return make_task(call, Request(**vars(request) | chosen | {"seed": rng.randrange(99)}), 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", MODELS)
def test_a_rows_tokens_depend_on_no_batchmate_admission_or_abort(tiny_engine, family, seed):
    """One scheduler runs rows of every sampler and cache that the family is tested with."""
    engine, rng = tiny_engine(family), random.Random(seed)
    engine, kinds = engine, [settings for name, settings in SETTINGS if name == family]
    tasks = [random_task(engine, rng, settings) for settings in kinds * 4]
    rng.shuffle(tasks)
    rows, aborted = list(map(Row, tasks)), set()
    coming = list(rows)
    with engine.runner.scheduler(
        PACK, BatchLimits(rng.randint(2, 7), rng.randint(50, 150))
    ) as scheduler:
        while coming or scheduler:
            for _ in range(min(rng.choice([0, 0, 1, 3]), len(coming))):
                scheduler.add(coming.pop())
            if len(scheduler) > 2 and len(aborted) < 3 and rng.random() < 0.2:
                aborted.add(victim := rng.choice([*scheduler.running, *scheduler.waiting]))
                scheduler.abort(victim)
            assert not aborted & set(scheduler.step())
            assert sum(row.size for row in scheduler.running) <= scheduler.limits.tokens
    for row in set(rows) - aborted:
        [alone] = engine.runner.finished(PACK, [row.task])
        assert row.sample() == alone.sample()


def test_a_waiting_row_takes_a_finished_rows_place_at_the_next_pass(tiny_engine):
    engine = tiny_engine("llada")
    tasks = [make_task(engine.options(), Request("a", length=n), 0) for n in (5, 1, 2, 2)]
    rows = [Row(task, i) for i, task in enumerate(tasks)]
    passes = [[row.key for row in ran] for ran in engine.runner.run(None, rows, BatchLimits(2, 99))]
    assert passes == [[0, 1], [0, 2], [0, 2], [0, 3], [0, 3]]


def test_one_long_row_does_not_pad_many_short_ones(tiny_engine):
    engine = tiny_engine("llada")
    tasks = [make_task(engine.options(), Request([5] * n, length=1), 0) for n in (59, *[1] * 20)]
    assert [len(ran) for ran in engine.runner.run(None, map(Row, tasks), BatchLimits(64, 100))] == [
        5,
        16,
    ]


@pytest.mark.parametrize("family", ["roberta", "sedd", "dream"])
def test_linear_maps_do_no_work_on_padding(tiny_engine, family):
    engine, tokens = tiny_engine(family), []
    block, options = engine.model.blocks[0], {"sampler": "confidence", "steps": 1}
    count = lambda _, inputs, output: tokens.append(inputs[0].shape[:-1].numel())  # noqa: E731
    handles = [m.register_forward_hook(count) for m in block.modules() if isinstance(m, Linear)]
    engine.generate([[5] * 30, [5], [5] * 7], length=2, **options)
    for handle in handles:
        handle.remove()
    assert set(tokens) == {38 + 3 * 2 + 6 * (family == "roberta")}


@pytest.mark.parametrize("cache", [None, "dual"])
@pytest.mark.parametrize("family", ["roberta", "llada", "dream"])
def test_a_row_that_overflows_fails_alone(tiny, family, cache):
    engine = Engine.load(tiny[family], PACK, "cpu", "float16")
    options = {"length": 6, "block": 3, "cache": cache, "temperature": 0, "batch_size": 2}
    # The bad row is first, so that padding and then a later row take its places in the cache.
    bad, *good = [Request([5] * 9, {"sports": 1e6}), Request([6], seed=0), Request([7], seed=0)]
    with pytest.raises(NumericError) as raised:
        engine.generate([bad, *good], **options)
    assert raised.value.samples == [None, *(engine.generate(row, **options)[0] for row in good)]

    del options["batch_size"]
    frames = []
    with pytest.raises(NumericError):
        frames.extend(engine.stream([bad, *good], **options))
    assert frames[-1][1:] == raised.value.samples[1:]


def test_a_pack_is_read_and_uploaded_once_until_its_file_changes(tiny, tmp_path, monkeypatch):
    engine, path, counts = Engine.load(tiny["llada"], device="cpu"), tmp_path / "pack", [0, 0]
    load, upload = Pack.load, SteeredLayer.to

    def counted(place, function):
        def call(*arguments):
            counts[place] += 1
            return function(*arguments)

        return call

    monkeypatch.setattr(Pack, "load", counted(0, load))
    monkeypatch.setattr(SteeredLayer, "to", counted(1, upload))
    found = []
    for seed in (0, 1):
        random_pack(seed=seed).save(path)
        os.utime(path, (seed, seed))
        for _ in range(3):
            found += engine.generate([5], steer={"sports": 9}, pack=path, length=4, seed=0)
    assert counts == [2, 2 * len(PACK.layers)] and found[0] == found[2] != found[3]


def test_the_cache_is_made_once_holds_only_key_heads_and_must_fit(tiny_engine, monkeypatch):
    engine, made, kind = tiny_engine("dream"), [], slots.KVCache
    monkeypatch.setattr(
        kind, "__init__", lambda *a, init=kind.__init__: (made.append(a), init(*a))[1]
    )
    options = {"length": 8, "block": 4, "cache": "dual", "seed": 0}
    expected = engine.generate([[5, 6]] * 9, batch_size=3, **options)
    [(cache, *_)] = made
    assert cache.layers[0][0].shape == (3 * 10 + 1, 2, 8)  # of Dream's four heads

    each = slots.cache_bytes_per_token(engine.model)
    assert each * 31 == sum(half.nbytes for layer in cache.layers for half in layer)
    for module in (slots, runner):
        monkeypatch.setattr(module, "free_memory", lambda device: 45 * each)
    with pytest.raises(InputError, match=r"A cache for 50 tokens needs .* Lower the batch size"):
        engine.generate([[5, 6]] * 9, batch_size=5, **options)
    assert engine.generate([[5, 6]] * 9, **options) == expected  # fewer at a time
    assert made[-1][0].slots == 23


def test_a_tap_sees_every_token_before_and_after_the_steering(tiny_engine):
    engine, seen = tiny_engine("llada"), {}
    options = engine.options({"sports": 3}, pack=PACK, seed=0)
    tasks = [make_task(options, Request(prompt, length=3)) for prompt in ("a", "longer")]

    def tap(name):
        return lambda x, layer, tokens: seen.setdefault((name, layer), tokens.spread(x).clone())

    rows, taps = list(map(Row, tasks)), Taps([tap("before")], [tap("after")], all_tokens=True)
    list(engine.runner.run(PACK, rows, BatchLimits(2, 99), taps))
    untapped = sorted(engine.runner.finished(PACK, tasks), key=lambda row: row.key)
    assert [row.sample() for row in rows] == [row.sample() for row in untapped]
    plain = engine.states([tasks[1].ids], [0, 2])
    torch.testing.assert_close(seen["before", 0][1:], plain[0])
    assert not torch.allclose(seen["after", 0][1:], plain[0], atol=0.1)
    assert not torch.allclose(seen["after", 2][1:], plain[2], atol=0.1)


def failing_when(monkeypatch, is_bad, failure):
    features = Scheduler.features

    def failing(scheduler, rows, **options):
        if is_bad(rows):
            raise failure
        return features(scheduler, rows, **options)

    monkeypatch.setattr(Scheduler, "features", failing)


@pytest.mark.parametrize("taps", [None, Taps(compare=lambda *_: None), Taps(all_tokens=True)])
@pytest.mark.parametrize(
    ("failure", "error"), [(KeyError(), FaultError), (MemoryError(), RowTooLargeError)]
)
def test_a_row_that_raises_fails_alone_under_any_taps(
    tiny_engine, monkeypatch, taps, failure, error
):
    engine = tiny_engine("llada")
    options = engine.options("sports", seed=0, pack=PACK, keywords={"length": 3})
    tasks = [make_task(options, Request(prompt)) for prompt in ("a", "bad", "c")]
    wanted = [row.sample() for task in tasks for row in engine.runner.finished(PACK, [task])]
    failing_when(monkeypatch, lambda rows: any(r.task.prompt == "bad" for r in rows), failure)
    first, bad, last = rows = list(map(Row, tasks))
    list(engine.runner.run(PACK, rows, BatchLimits(3, 99), taps))
    assert type(bad.error) is error and [first.sample(), last.sample()] == wanted[::2]


def test_the_batch_grows_back_once_memory_is_free(tiny_engine, monkeypatch):
    engine, sizes = tiny_engine("llada"), []
    monkeypatch.setattr("dlmengine.runtime.scheduler.PASSES_BEFORE_GROWTH", 2)
    failing_when(monkeypatch, lambda rows: len(sizes) == 1 and len(rows) > 2, MemoryError())
    rows = [Row(make_task(engine.options(), Request([5], length=1))) for _ in range(40)]
    for ran in engine.runner.run(None, rows, BatchLimits(8, 16)):
        sizes.append(len(ran))
    assert sizes == [8, 2, 2, 4, 4, 4, 4, 8, 4]


def test_short_rows_overtake_a_long_one_and_never_starve_it(tiny_engine):
    engine = tiny_engine("llada")

    def row(length):
        return Row(make_task(engine.options(keywords={"steps": None}), Request([5], length=length)))

    first, second, shorts = row(15), row(19), []
    with engine.runner.scheduler(None, BatchLimits(8, 26, 6)) as scheduler:
        scheduler.add(first)
        scheduler.add(second)
        while not first.is_done:
            shorts.append(row(2))
            scheduler.add(shorts[-1])
            scheduler.step()
        assert shorts[0].is_done and second.passes == 0 and second in scheduler.step()
