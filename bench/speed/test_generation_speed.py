"""Whole samples on the CPU, with random weights at each model's real width."""

from functools import partial

import pytest
from turns import step_by_step, whole_runs

from dlmengine.bench.hooks import ATTRIBUTES
from dlmengine.bench.memory import peak_bytes
from dlmengine.bench.workload import Workload

# Depth, tokens, steps and rounds. A step's cost hardly depends on their number, so runs are short.
OVERHEAD = {
    "roberta": (None, 28, 28, 6),
    "mdlm": (None, 128, 8, 6),
    "sedd": (None, 128, 8, 6),
    "llada": (4, 64, 4, 3),
    "dream": (4, 64, 4, 3),
}


def described(work):
    return f"{work.setup.label}: {work.batch_size} × {work.sampling.length}, {work.steps} steps"


@pytest.mark.parametrize("family", OVERHEAD)
def test_steering_overhead(case, family):
    depth, length, steps, rounds = OVERHEAD[family]
    size = {"length": case.size(length, 4), "steps": case.size(steps, 4)}
    work = Workload(case.random_model(family, depth), **size)
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    case.time(described(work), step_by_step(methods), rounds)
    case.ratio("fused", "unsteered", at_most=1.01)
    case.figure("op's share", 100 * work.op_time().share, "%")


@pytest.mark.parametrize(("family", "goal"), [("mdlm", 3), ("sedd", 2)])
def test_against_published(case, family, goal):
    """Neighbouring methods differ in one thing, so their ratio is that thing's gain."""
    size = case.size(128, 8)
    work = Workload(case.random_model(family), length=size, steps=size)
    methods = {
        "published": work.method("published"),
        "unpacked": work.ours([work.setup.steer], engine=work.setup.unpacked),
        "fused": work.method("fused"),
    }
    if family == "mdlm":
        methods["dictionary"] = work.method("dictionary")
    for method in methods.values():
        method.estimate()  # a few steps warm it, where a whole run would take a minute
    case.time(described(work), whole_runs(methods), rounds=2, warm_up=False)
    case.ratio("published", "fused", at_least=goal)
    case.ratio("published", "unpacked")  # the sampler's gain, less the cost of steering
    case.ratio("unpacked", "fused")  # oneDNN's
    if "dictionary" in methods:
        case.ratio("dictionary", "fused")  # the op's


@pytest.mark.parametrize("batch_size", [1, 4, 16, 64])
def test_batch_sizes(case, batch_size):
    work = Workload(case.random_model("roberta"), batch_size, length=case.size(4, 1))
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    case.time(described(work), step_by_step(methods), rounds=3)
    case.figure("fused", batch_size * work.sampling.length / case.median("fused"), " tokens/s")
    case.ratio("fused", "unsteered")


def test_mixed_batch(case):
    work = Workload(case.random_model("roberta"), 16, length=case.size(8, 1))
    # Every row has its own strengths, and the signs vary, so the lowered features differ too.
    steers = [
        {name: (0.5 + row / 16) * (-1) ** (row >> a) for a, name in enumerate(ATTRIBUTES)}
        for row in range(16)
    ]
    methods = {"alike": work.method("fused"), "mixed": work.ours(steers)}
    case.time(described(work), step_by_step(methods), rounds=6)
    case.ratio("mixed", "alike", at_most=1.01)


def test_scaling(case):
    """The whole canvas is shown at every step, so ten times the steps is ten times the work."""
    setup = case.random_model("roberta")
    work = partial(Workload, setup, length=case.size(40, 10), block=None, lookahead=None)
    steps = case.size(4, 1)
    works = {
        "base": work(1, steps=steps),
        "10× batch": work(10, steps=steps),
        "10× steps": work(1, steps=10 * steps),
    }
    methods = {name: each.method("fused") for name, each in works.items()}
    peaks = {name: peak_bytes(method.run, method.device) for name, method in methods.items()}
    case.time(described(works["base"]), whole_runs(methods), rounds=3, warm_up=False)
    for name in ("10× batch", "10× steps"):
        case.ratio(name, "base", at_most=10)
        case.figure(f"memory at {name}", peaks[name] / peaks["base"], "×", at_most=10)
