"""One batch to generate, and each method's way of generating it."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.bench import published
from dlmengine.bench.hooks import (
    ColumnsHook,
    DictionaryHook,
    Hook,
    VectorHook,
    check_edit,
    hooked,
    shifts,
)
from dlmengine.bench.setup import Setup
from dlmengine.bench.timing import now, turn_order
from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.layers.passes import Tokens
from dlmengine.loading.device import free_memory
from dlmengine.runtime import Row
from dlmengine.runtime.scheduler import Taps
from dlmengine.steering.schedule import Steer
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import Options, Task, make_task

HOOKS = ("dictionary", "columns", "vector")
OURS = ("unsteered", "fused", *HOOKS)
PUBLISHED = ("published", *(f"published-{kind}" for kind in HOOKS))
SEED = 42  # Table 20's

# Yields after each forward pass, and returns each row's generated tokens.
Run = Generator[None, None, list[list[int]]]


@dataclass(frozen=True)
class Result:
    seconds: float
    passes: int
    tokens: list[list[int]]


class OpTime(NamedTuple):
    op_seconds: float  # for one step, at all steered layers
    step_seconds: float
    share: float


@dataclass(frozen=True)
class Method:
    start: Callable[[int], Run]  # from a seed
    device: torch.device
    expected_passes: int
    steering_bytes: int = 0

    def run(self, seed: int = SEED, each_pass: Callable[[int], None] | None = None) -> Result:
        started, passes = now(self.device), 0
        with closing(self.start(seed)) as run:
            while True:
                try:
                    next(run)
                except StopIteration as finished:
                    return Result(now(self.device) - started, passes, finished.value)
                passes += 1
                if each_pass:
                    each_pass(1)

    def estimate(self) -> float:
        """The seconds that a run will take, from its second and third passes."""
        with closing(self.start(SEED)) as run:
            marks = [now(self.device)]
            marks += [now(self.device) for _ in zip(range(3), run, strict=False)]
        marks = marks[1:] if len(marks) > 2 else marks
        return (marks[-1] - marks[0]) / (len(marks) - 1) * self.expected_passes


def run_interleaved(
    methods: Mapping[str, Method], seed: int, each_pass: Callable[[int], None] = lambda count: None
) -> dict[str, Result]:
    """The runs advance together, a forward pass each, which resolves differences under 1%.

    Not for methods with hooks, which would be live during the others' passes.
    """
    runs = {name: method.start(seed) for name, method in methods.items()}
    seconds, results, passes = dict.fromkeys(runs, 0.0), {}, 0
    while runs:
        for name in turn_order(runs, seed + passes):
            started, tokens = now(methods[name].device), None
            try:
                next(runs[name])
            except StopIteration as finished:
                tokens = finished.value
            seconds[name] += now(methods[name].device) - started
            if tokens is None:
                each_pass(1)
            else:
                results[name] = Result(seconds[name], passes, tokens)
                del runs[name]
        passes += 1
    return results


class Workload:
    """The prompt is by default the recipe's first. `sampling` overrides the recipe's keywords."""

    def __init__(
        self,
        setup: Setup,
        batch_size: int = 1,
        prompt: list[int] | None = None,
        **sampling: Any,
    ) -> None:
        if setup.engine.model.spec.block is not None:
            sampling = {"ban_eos": True} | sampling  # or it might stop, and write fewer tokens
        self.setup, self.batch_size, self.keywords = setup, batch_size, sampling
        self.engine, self.device = setup.engine, setup.engine.device
        self.features: int = self.engine.recipe.fit["features"]
        text = self.engine.recipe.sweep["prompts"][0]
        # Without a tokenizer, one arbitrary id stands for each word.
        stand_in = list(range(10, 10 + len(text.split())))
        self.prompt: str | list[int] = prompt or (text if self.engine.tokenizer else stand_in)
        options, self.tasks = self.prepare(self.engine, None, SEED)
        self.policy = Row(self.tasks[0]).policy
        self.sampling, self.steps = options.sampling, self.policy.steps
        self._hooks: dict[str, dict[int, Hook]] = {}

    def prepare(
        self, engine: Engine, steers: Sequence[Steer] | None, seed: int
    ) -> tuple[Options, list[Task]]:
        options = engine.options(None, "uniform", seed, self.setup.pack, self.keywords)
        each = steers or [None] * self.batch_size
        return options, [
            make_task(options, Request(self.prompt, steer), i) for i, steer in enumerate(each)
        ]

    def method(self, name: str) -> Method:
        """One of OURS or PUBLISHED."""
        if name == "fused":
            return self.ours([self.setup.steer] * self.batch_size)
        kind = name.removeprefix("published").removeprefix("-")
        hooks = self.hooks(kind) if kind in HOOKS else {}
        return self.published(hooks) if name in PUBLISHED else self.ours(hooks=hooks)

    def ours(
        self,
        steers: Sequence[Steer] | None = None,
        hooks: Mapping[int, Hook] | None = None,
        engine: Engine | None = None,
    ) -> Method:
        """All that `Engine.generate` does for one batch, from requests to decoded samples."""
        used, edits = engine or self.engine, hooks or {}

        def start(seed: int) -> Run:
            options, tasks = self.prepare(used, steers, seed)
            rows, limits = list(map(Row, tasks)), used.runner.limits_for(tasks, len(tasks))
            with hooked(used.model.blocks, edits):
                # A graph would be shared with the unsteered run, so hooks run eagerly.
                for _ in used.runner.run(options.pack, rows, limits, Taps() if edits else None):
                    yield
            for row in rows:
                row.check()
            return [row.sample().tokens for row in rows]

        held = sum(hook.bytes for hook in edits.values())
        if steers:
            layers = self.setup.pack.layers.values()
            held += sum(t.nbytes for each in layers for t in (each.w_enc, each.b_enc, each.w_dec))
        return Method(start, self.device, self.policy.expected_passes, held)

    def published(self, hooks: Mapping[int, Hook]) -> Method:
        spec = self.engine.model.spec
        sampler = torch.inference_mode()(published.sampler_for(spec.family, self.sampling))
        canvas = torch.tensor([task.ids for task in self.tasks], device=self.device)
        model, generated = self.setup.unpacked.model, canvas == spec.mask_id
        # Logits, weights and noise; LLaDA's are float64, and two steps' overlap.
        needed = canvas.numel() * spec.vocabulary * (32 if spec.family == "llada" else 12)
        if needed > free_memory(self.device):
            raise InputError(
                f"The published sampler needs about {needed / 1e9:.0f} GB for this batch's logits, "
                f"more than {self.device} has free. Use a smaller batch or other methods."
            )

        def start(seed: int) -> Run:
            generator = torch.Generator(self.device).manual_seed(seed)
            with hooked(model.blocks, hooks):
                settings = self.steps, self.sampling.temperature, generator
                finished = yield from sampler(model, canvas, *settings)
            return finished[generated].view(len(canvas), -1).tolist()

        passes = published.expected_passes(model, self.steps, int(generated.sum()))
        return Method(start, self.device, passes, sum(hook.bytes for hook in hooks.values()))

    def hooks(self, kind: str) -> dict[int, Hook]:
        """One for each steered layer, checked against the op on this model's own states."""
        if kind not in self._hooks:
            pack, steer, dtype = self.setup.pack, self.setup.steer, self.engine.dtype
            makers: dict[str, Callable[..., Hook]] = {
                "dictionary": partial(DictionaryHook, features=self.features),
                "columns": ColumnsHook,
                "vector": VectorHook,
            }
            made = {n: makers[kind](pack, steer, n, self.device, dtype) for n in pack.layers}
            for layer, hook in made.items():
                check_edit(kind, hook, pack, steer, layer, self.states[layer], dtype)
            self._hooks[kind] = made
        return self._hooks[kind]

    @cached_property
    def states(self) -> dict[int, Tensor]:
        """The steered layers' states halfway through a short sample."""
        engine, length = self.engine, min(self.sampling.length, 32)
        steps = length if self.sampling.sampler == "causal" else min(length, 8)
        options = engine.options(seed=SEED, keywords={"length": length, "steps": steps})
        task = make_task(options, Request(self.prompt), 0)
        [row] = engine.runner.finished(None, [task])
        ids, hidden = torch.from_numpy(row.policy.canvas), torch.tensor(row.policy.generated)
        hidden[task.given + 1 :: 2] = False
        noised = engine.model.spec.noised(ids, hidden, torch.Generator().manual_seed(SEED))
        return self.engine.states(noised[None], list(self.setup.pack.layers))

    def op_time(self, max_steps: int = 64) -> OpTime:
        """Time each call of the op, with its Python wrapper, inside an eager run.

        The difference between a steered and an unsteered run is smaller than the noise in either.
        """
        runner, device, is_cpu = self.engine.runner, self.device, self.device.type == "cpu"
        options, tasks = self.prepare(self.engine, [self.setup.steer] * self.batch_size, SEED)
        marks: list[Any] = []

        def clock(x: Tensor, layer: int, tokens: Tokens) -> None:
            if layer not in self.setup.pack.layers:
                return
            if is_cpu:
                marks.append(time.perf_counter())
            else:  # an event, since waiting for the device at each call would stall it
                event = torch.cuda.Event(enable_timing=True)
                marks.append(torch.cuda.current_stream(device).record_event(event))

        limits, taps = runner.limits_for(tasks, len(tasks)), Taps([clock], [clock])
        passes = runner.run(options.pack, list(map(Row, tasks)), limits, taps)
        started = now(device)
        steps = sum(1 for _ in islice(passes, max_steps))
        whole = now(device) - started
        spans = zip(marks[::2], marks[1::2], strict=True)
        op = sum(b - a if is_cpu else a.elapsed_time(b) / 1000 for a, b in spans)
        return OpTime(op / steps, whole / steps, op / whole)

    def density(self) -> float:
        """The share of the lowered features' activations above zero. The op skips the others."""
        pack, active = self.setup.pack, []
        for layer, rows in pack.layers.items():
            h = F.linear(self.states[layer].float().cpu(), rows.w_enc, rows.b_enc)
            active.append((h[..., shifts(pack, self.setup.steer, layer) < 0] > 0).flatten())
        every = torch.cat(active)
        return int(every.sum()) / max(len(every), 1)
