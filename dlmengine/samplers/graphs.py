"""Denoising from static buffers, so that one captured CUDA graph serves every step of a run."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from dlmengine.backbones import Backbone
from dlmengine.samplers.batch import Batch, Shape, make_batch
from dlmengine.samplers.denoiser import Denoiser
from dlmengine.samplers.plan import Row
from dlmengine.samplers.settings import Sampling
from dlmengine.samplers.step import Stepper
from dlmengine.steering import Steering

MAX_GRAPHS = 8

Step = Callable[[], object]
Capture = Callable[[Step, torch.device], Step]

_one_capture_at_a_time = threading.Lock()


def capture_cuda_graph(step: Step, device: torch.device) -> Step:
    with _one_capture_at_a_time, torch.cuda.device(device):
        # Libraries set themselves up on first use, which must not happen during capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            step()

    def replay() -> None:
        with torch.cuda.device(device):
            graph.replay()

    return replay


class Recording(NamedTuple):
    stepper: Stepper  # owns the buffers
    replay: Step


class GraphCache:
    """The most recently used recordings. One that is in use is taken out, so runs share nothing."""

    def __init__(self, capture: Capture = capture_cuda_graph) -> None:
        self.capture = capture
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> Recording | None:
        with self._lock:
            return self._recordings.pop(key, None)

    def put(self, key: Hashable, recording: Recording) -> None:
        with self._lock:
            self._recordings[key] = recording
            while len(self._recordings) > MAX_GRAPHS:
                self._recordings.popitem(last=False)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


class StaticDenoiser(Denoiser):
    """One shape for the whole run, rounded up to a bucket. Finished rows idle."""

    def __init__(
        self,
        model: Backbone,
        sampling: Sampling,
        rows: Sequence[Row],
        steering: Steering | None,
        cache: GraphCache,
    ) -> None:
        super().__init__(model, sampling, rows, steering)
        self.cache = cache
        count, length, candidates, _ = self.size
        # Attention without a mask is faster, and a full bucket needs none.
        bucket = min(_round_up(length, 16), model.spec.max_length)
        self.shape = Shape(
            _power_of_two(count) if count <= 8 else _round_up(count, 4),
            bucket,
            min(_power_of_two(candidates), bucket),
            any(move.visible != bucket for plan in self.plans for move in plan.moves),
        )
        self.capacity = _power_of_two(max(row.steps for row in rows)) + 1

    def run(self) -> Iterator[None]:
        spec = self.model.spec
        fresh = make_batch(self.rows, self.plans, self.order, spec, self.shape, self.capacity)
        # These shape the plans only, so they are data to a graph.
        planned = {"length": 0, "steps": None, "block": None, "lookahead": None, "chat": False}
        pack = None if self.steering is None else self.steering._pack
        key = (self.shape, self.capacity, self.sampling.model_copy(update=planned), pack)
        recording = self.cache.take(key) or self._record(fresh)
        self._load(recording.stepper, fresh)
        self.stepper = recording.stepper
        try:
            for _ in range(self.ticks):
                recording.replay()
                yield
        finally:
            # Another run may overwrite the buffers next, on any stream. A copy to the host also
            # waits for the replays to end.
            kept = Batch(*(tensor.to("cpu", copy=True) for tensor in self.stepper.batch))
            self.stepper = replace(self.stepper, batch=kept)
            self.cache.put(key, recording)

    def _record(self, fresh: Batch) -> Recording:
        device, shape, steering = self.model.device, self.shape, self.steering
        if steering is not None:
            table = steering.alpha.new_zeros(shape.rows, self.capacity, *steering.alpha.shape[2:])
            steering = Steering._with_table(steering._pack, table).to(device)
        batch = Batch(*(tensor.to(device, copy=True) for tensor in fresh))
        stepper = Stepper(self.model, self.sampling, steering, batch, may_sync=False)
        return Recording(stepper, self.cache.capture(lambda: stepper.step(shape), device))

    @torch.inference_mode()
    def _load(self, stepper: Stepper, fresh: Batch) -> None:
        for buffer, values in zip(stepper.batch, fresh, strict=True):
            buffer.copy_(values)
        if self.steering is not None and stepper.steering is not None:
            rows, steps = self.steering.alpha.shape[:2]
            stepper.steering.alpha[:rows, :steps] = self.steering.alpha
