"""The op's share of a step, timed inside a real run.

The difference between a steered and an unsteered run is far smaller than the noise in either.
"""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlmengine.latency.timing import now
from dlmengine.latency.workload import SEED, Workload
from dlmengine.layers.passes import Tokens


class Share(NamedTuple):
    op_seconds: float  # for one step, at all steered layers
    step_seconds: float
    share: float


def op_share(workload: Workload, most_steps: int = 64) -> Share:
    """Run eagerly, with a clock around each call of the op: its Python wrapper counts too."""
    engine, device = workload.engine, workload.device
    steers = [workload.subject.steer] * workload.batch_size
    call, tasks = workload.prepare(engine, steers, SEED)
    layers = workload.subject.pack.layers
    spans: list[tuple[Any, Any]] = []

    def mark() -> Any:
        if device.type == "cpu":
            return time.perf_counter()
        # An event, since waiting for the device at each call would stall it.
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def clocked(row: Tensor, step: Tensor, x: Tensor, layer: int, tokens: Tokens) -> None:
        if layer in layers:
            before = mark()
            edit(row, step, x, layer, tokens)
            spans.append((before, mark()))

    room = engine.core.room_for(tasks, len(tasks))
    with engine.core.scheduler(call.pack, room, eager=True) as scheduler:
        edit = scheduler.slots.edit
        scheduler.slots.edit = clocked  # type: ignore[method-assign]
        for task in tasks:
            scheduler.add(engine.core.start(task))
        started, steps = now(device), 0
        while steps < most_steps and scheduler.step():
            steps += 1
    whole = now(device) - started
    op = sum(b - a if device.type == "cpu" else a.elapsed_time(b) / 1000 for a, b in spans)
    return Share(op / steps, whole / steps, op / whole)
