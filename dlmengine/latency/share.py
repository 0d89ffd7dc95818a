"""The op's share of a step, timed inside a real run.

The difference between a steered and an unsteered run is far smaller than the noise in either.
"""

import time
from typing import Any, NamedTuple

import torch

from dlmengine.latency.timing import now
from dlmengine.latency.workload import SEED, Workload


class Share(NamedTuple):
    op_seconds: float  # for one step, at all steered layers
    step_seconds: float
    share: float


def op_share(workload: Workload, most_steps: int = 64) -> Share:
    """Run eagerly, with a clock around each call of the op: its Python wrapper counts too."""
    engine, device = workload.engine, workload.device
    steers = [workload.subject.steer] * workload.batch_size
    denoiser = engine.core.denoiser(*workload.prepare(engine, steers, SEED), eager=True)
    assert denoiser.steering is not None
    edit, layers = denoiser.steering._edit, workload.subject.pack.layers
    spans: list[tuple[Any, Any]] = []

    def mark() -> Any:
        if device.type == "cpu":
            return time.perf_counter()
        # An event, since waiting for the device at each call would stall it.
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def clocked(x: torch.Tensor, layer: int, *rest: Any) -> None:
        if layer in layers:
            before = mark()
            edit(x, layer, *rest)
            spans.append((before, mark()))

    denoiser.steering._edit = clocked  # type: ignore[assignment, method-assign]
    started = now(device)
    steps = len(list(zip(range(most_steps), denoiser.run(), strict=False)))
    whole = now(device) - started
    op = sum(b - a if device.type == "cpu" else a.elapsed_time(b) / 1000 for a, b in spans)
    return Share(op / steps, whole / steps, op / whole)
