"""The caches and `fast=True` against the defaults, steered with three attributes."""

import pytest
from turns import step_by_step, whole_runs

from dlmengine.bench.workload import Workload


def test_caches(case):
    setup = case.random_model("llada", 4)
    prompt, length, block = case.size((256, 64, 32), (16, 8, 4))
    sampling = {"length": length, "block": block, "steps": block}
    works = {
        str(cache): Workload(setup, 1, list(range(10, 10 + prompt)), cache=cache, **sampling)
        for cache in (None, "prefix", "dual")
    }
    methods = {name: work.method("fused") for name, work in works.items()}
    methods["dual, unsteered"] = works["dual"].method("unsteered")
    label = f"{setup.label}: {prompt} + {length} tokens, blocks of {block}, {block} passes"
    case.time(label, step_by_step(methods), rounds=1, warm_up=False)
    case.ratio("None", "dual", at_least=4.5)
    case.ratio("None", "prefix")
    case.ratio("dual", "dual, unsteered", at_most=1.01)
    case.figure("op's share", 100 * works["dual"].op_time().share, "%")


@pytest.mark.parametrize("batch_size", [1, 16])
def test_fast(case, batch_size):
    setup, length = case.default_model(), case.size(28, 4)
    works = {"default": {}, "fast": {"fast": True}}
    methods = {
        name: Workload(setup, batch_size, length=length, **mode).method("fused")
        for name, mode in works.items()
    }
    case.time(f"{setup.label}: {batch_size} × {length}", whole_runs(methods), rounds=6)
    case.figure("fast", batch_size * length / case.median("fast"), " tokens/s")
    case.ratio("default", "fast", at_least=1.5 if batch_size > 1 else None)


@pytest.mark.parametrize("cache", [None, "dual"])
@pytest.mark.parametrize(("batch_size", "rounds"), [(1, 18), (16, 6)])
def test_steering_the_default_model(case, cache, batch_size, rounds):
    setup = case.default_model()
    work = Workload(setup, batch_size, length=case.size(28, 4), cache=cache)
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    case.time(f"batch {batch_size}, cache {cache}", step_by_step(methods), rounds)
    case.ratio("fused", "unsteered", at_most=1.01)
    case.figure("op's share", 100 * work.op_time().share, "%")
