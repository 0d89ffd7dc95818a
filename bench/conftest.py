"""Each case is one pytest-benchmark test, whose rounds run all of its methods in turn."""

import statistics
from functools import cache
from pathlib import Path

import pytest
import torch

from dlmengine.bench.run import describe_machine
from dlmengine.bench.setup import load_setup
from dlmengine.bench.timing import ratio
from dlmengine.io.files import write_json
from dlmengine.loading.device import choose_device

FORMAT = 1
CASES = pytest.StashKey[list]()
TINY = Path(__file__).parent.parent / "python_tests" / "data"


def pytest_addoption(parser):
    group = parser.getgroup("dlmengine")
    group.addoption("--ratios", type=Path, metavar="FILE", help="Save the figures as JSON.")
    group.addoption("--repeat", type=int, default=1, help="Take this many times the rounds.")
    group.addoption("--smoke", action="store_true", help="Tiny sizes: checks that the suites run.")


def pytest_configure(config):
    if config.getoption("repeat") < 1:
        raise pytest.UsageError("--repeat must be 1 or more.")
    config.stash[CASES] = []


def pytest_collection_modifyitems(config, items):
    """A smoke run takes each test's first set of parameters only."""
    if config.getoption("smoke"):
        first = {}
        for item in items:
            first.setdefault(item.function, item)
        items[:] = first.values()


@cache
def small_model(family, device, graphs, weights=None):
    model, depth = (family, 1) if family == "roberta" else (str(TINY / family), None)
    options = {"graphs": graphs, "random_weights": True, "depth": depth, "weights": weights}
    return load_setup(model, None, device, **options)


class Case:
    def __init__(self, benchmark, request):
        self.benchmark, self.config = benchmark, request.config
        self.is_smoke = self.config.getoption("smoke")
        self.record = benchmark.extra_info
        group = request.node.originalname.removeprefix("test_")
        self.record.update(group=group, label="", seconds={}, figures={})
        benchmark.group = group

    def size(self, real, smoke):
        return smoke if self.is_smoke else real

    def random_model(self, family, depth=None, device="cpu", graphs=False):
        if self.is_smoke:
            return small_model(family, device, graphs)
        return load_setup(family, None, device, graphs=graphs, random_weights=True, depth=depth)

    def default_model(self, weights=None):
        if self.is_smoke:
            return small_model("roberta", "cpu", False, weights)
        return load_setup(device="cpu", weights=weights)

    def time(self, label, play, rounds, warm_up=True):
        """`play` takes a round's number, and returns each method's seconds in that round."""
        played = []
        if warm_up:
            play(0)
        rounds = self.size(rounds * self.config.getoption("repeat"), 1)
        self.benchmark.pedantic(lambda: played.append(play(len(played))), rounds=rounds)
        seconds = {name: [each[name] for each in played] for name in played[0]}
        self.record.update(label=label, seconds=seconds)
        self.config.stash[CASES].append(self.record)

    def median(self, method):
        return statistics.median(self.record["seconds"][method])

    def ratio(self, method, against, **goal):
        seconds = self.record["seconds"]
        found = ratio(seconds[method], seconds[against])._asdict()
        self.figure(f"{method} / {against}", found.pop("median"), "×", **found, **goal)

    def figure(self, name, value, unit, at_least=None, at_most=None, **interval):
        figure = {"value": value, "unit": unit, **interval}
        if at_least is not None and not self.is_smoke:
            figure |= {"goal": f"≥ {at_least:g}", "met": value >= at_least}
        if at_most is not None and not self.is_smoke:
            figure |= {"goal": f"≤ {at_most:g}", "met": value <= at_most}
        self.record["figures"][name] = figure


@pytest.fixture
def case(benchmark, request):
    with torch.no_grad():
        yield Case(benchmark, request)


def _shown(name, figure):
    text = f"{name} {figure['value']:.4g}{figure['unit']}"
    if figure.get("confidence"):
        text += " ({low:.4g}–{high:.4g})".format(**figure)
    if "goal" in figure:
        text += f" [{figure['goal']}: {'met' if figure['met'] else 'MISSED'}]"
    return text


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    cases, is_smoke = config.stash[CASES], config.getoption("smoke")
    if not cases:
        return
    terminalreporter.section("smoke run: no figure means anything" if is_smoke else "ratios")
    for group in dict.fromkeys(each["group"] for each in cases):
        own = [each for each in cases if each["group"] == group]
        width = max(len(each["label"]) for each in own)
        terminalreporter.write_line(group, bold=True)
        for each in own:
            figures = "; ".join(_shown(*named) for named in each["figures"].items())
            rounds = len(next(iter(each["seconds"].values())))
            terminalreporter.write_line(f"  {each['label']:{width}}  n={rounds:<3} {figures}")
    if path := config.getoption("ratios"):
        machine = describe_machine(choose_device(None))
        write_json(path, {"format": FORMAT, "smoke": is_smoke, "machine": machine, "cases": cases})
