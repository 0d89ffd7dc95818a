"""The op's share of a step, timed inside a real run.

The difference between a steered and an unsteered run is far smaller than the noise in either.
"""

import time
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlmengine.bench.timing import now
from dlmengine.bench.workload import SEED, Workload
from dlmengine.layers.passes import Tokens
from dlmengine.runtime import Row
from dlmengine.runtime.scheduler import Taps


class Share(NamedTuple):
    op_seconds: float  # for one step, at all steered layers
    step_seconds: float
    share: float


def op_share(workload: Workload, most_steps: int = 64) -> Share:
    """Run eagerly, with a clock around each call of the op: its Python wrapper counts too."""
    engine, device = workload.engine, workload.device
    steers = [workload.subject.steer] * workload.batch_size
    options, tasks = workload.prepare(engine, steers, SEED)
    layers = workload.subject.pack.layers
    marks: list[Any] = []

    def mark() -> Any:
        if device.type == "cpu":
            return time.perf_counter()
        # An event, since waiting for the device at each call would stall it.
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def clock(x: Tensor, layer: int, tokens: Tokens) -> None:
        if layer in layers:
            marks.append(mark())

    limits, taps = engine.runner.limits_for(tasks, len(tasks)), Taps([clock], [clock])
    passes = engine.runner.run(options.pack, list(map(Row, tasks)), limits, taps)
    started = now(device)
    steps = sum(1 for _ in islice(passes, most_steps))
    spans = zip(marks[::2], marks[1::2], strict=True)
    whole = now(device) - started
    op = sum(b - a if device.type == "cpu" else a.elapsed_time(b) / 1000 for a, b in spans)
    return Share(op / steps, whole / steps, op / whole)
