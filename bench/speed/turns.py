"""Ways for methods to take turns. Each returns a `play` for `Case.time`."""

import statistics
import time

import torch

from dlmengine.bench.timing import turn_order
from dlmengine.bench.workload import SEED, run_interleaved

SECONDS_A_TURN = 0.02
MOST_CALLS = 200


def in_turn(turns):
    """Each of `turns` takes the round's number, and returns its own seconds."""
    return lambda number: {name: turns[name](number) for name in turn_order(turns, number)}


def whole_runs(methods):
    def turn(method):
        return lambda number: method.run(SEED + number).seconds

    return in_turn({name: turn(method) for name, method in methods.items()})


def step_by_step(methods):
    return lambda number: {
        name: result.seconds for name, result in run_interleaved(methods, SEED + number).items()
    }


def edits_in_turn(edits, source):
    """A turn is the median of many calls. Each gets fresh states, as edits would pile up."""
    x = source.clone()

    def turn(edit):
        def median_call(number):
            calls = []
            while sum(calls) < SECONDS_A_TURN and len(calls) < MOST_CALLS:
                x.copy_(source)
                started = time.perf_counter()
                edit(x)
                calls.append(time.perf_counter() - started)
            return statistics.median(calls)

        return median_call

    return in_turn({name: turn(edit) for name, edit in edits.items()})


def random_states(tokens, width, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(SEED)
    return torch.randn(1, tokens, width, generator=generator).to(device, dtype)
