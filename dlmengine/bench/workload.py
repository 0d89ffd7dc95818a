"""One batch to generate, and each method's way of generating it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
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
    FoldedHook,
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
from dlmengine.steering import Steering
from dlmengine.steering.schedule import Steer
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import Options, Task, make_task

HOOKS = ("dictionary", "columns", "vector")
OURS = ("unsteered", "fused", *HOOKS)
PUBLISHED = ("published", *(f"published-{kind}" for kind in HOOKS))
TRANSFORMERS = ("transformers", "transformers-hook", "transformers-attach")
METHODS = OURS + PUBLISHED + TRANSFORMERS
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

    @property
    def methods(self) -> list[str]:
        """Those of METHODS that this model and this pack allow."""
        setup, kinds = self.setup, self.setup.hook_kinds
        lacking = {kind for kind in HOOKS if kind not in kinds}
        lacking |= {f"published-{kind}" for kind in lacking}
        if self.engine.model.spec.family not in published.SAMPLERS:
            lacking |= set(PUBLISHED)
        if setup.folder is None:
            lacking |= set(TRANSFORMERS)
        if not kinds or setup.pack.gate == "native":
            lacking.add("transformers-hook")
        return [name for name in METHODS if name not in lacking]

    def method(self, name: str) -> Method:
        if name not in self.methods and name != "published":
            raise InputError(
                f"{name} cannot run {self.setup.pack.name} on {self.setup.label}. These can: "
                f"{', '.join(self.methods)}."
            )
        if name in TRANSFORMERS:
            return self._in_transformers(name)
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

        held = sum(hook.bytes for hook in edits.values()) + (self._pack_bytes if steers else 0)
        return Method(start, self.device, self.policy.expected_passes, held)

    def _in_transformers(self, name: str) -> Method:
        setup, engine = self.setup, self.setup.in_transformers
        if name != "transformers-attach":
            hooks = self.hooks(setup.hook_kinds[0]) if name == "transformers-hook" else {}
            return self.ours(hooks=hooks, engine=engine)
        steering, plain = Steering(setup.pack, dict.fromkeys(setup.steer)), self.ours(engine=engine)

        def start(seed: int) -> Run:
            with steering.attach(engine.model.blocks):
                return (yield from plain.start(seed))

        return replace(plain, start=start, steering_bytes=self._pack_bytes)

    @property
    def _pack_bytes(self) -> int:
        layers = self.setup.pack.layers.values()
        return sum(t.nbytes for each in layers for t in (each.w_enc, each.b_enc, each.w_dec))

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
            made = {
                # A layer of plain vectors has no dictionary to run.
                n: (makers[kind] if rows.w_enc.any() else FoldedHook)(
                    pack, steer, n, self.device, dtype
                )
                for n, rows in pack.layers.items()
            }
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
        runner, device, is_cuda = self.engine.runner, self.device, self.device.type == "cuda"
        options, tasks = self.prepare(self.engine, [self.setup.steer] * self.batch_size, SEED)
        marks: list[Any] = []

        def clock(x: Tensor, layer: int, tokens: Tokens) -> None:
            if layer not in self.setup.pack.layers:
                return
            if is_cuda:  # an event, since waiting for the device at each call would stall it
                event = torch.cuda.Event(enable_timing=True)
                marks.append(torch.cuda.current_stream(device).record_event(event))
            else:
                marks.append(now(device))

        limits, taps = runner.limits_for(tasks, len(tasks)), Taps([clock], [clock])
        passes = runner.run(options.pack, list(map(Row, tasks)), limits, taps)
        started = now(device)
        steps = sum(1 for _ in islice(passes, max_steps))
        whole = now(device) - started
        spans = zip(marks[::2], marks[1::2], strict=True)
        op = sum(a.elapsed_time(b) / 1000 if is_cuda else b - a for a, b in spans)
        return OpTime(op / steps, whole / steps, op / whole)

    def density(self) -> float:
        """The share of the lowered features' activations above zero. The op skips the others."""
        pack, active = self.setup.pack, []
        for layer, rows in pack.layers.items():
            h = F.linear(self.states[layer].float().cpu(), rows.w_enc, rows.b_enc)
            active.append((h[..., shifts(pack, self.setup.steer, layer) < 0] > 0).flatten())
        every = torch.cat(active)
        return int(every.sum()) / max(len(every), 1)
