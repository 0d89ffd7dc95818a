"""Examples as a model's own sampler would show them, and its predictions there."""

import random
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone, Spec
from dlmengine.layers.cache import KVCache
from dlmengine.layers.passes import Tap, Tokens
from dlmengine.runtime.assembly import assemble
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.runtime.slots import Slots
from dlmengine.samplers import POLICIES
from dlmengine.steering import Pack, Steering
from dlmengine.steering.schedule import recommended_for

PROMPTS_KEPT = 48


class Example(NamedTuple):
    prompt: list[int]
    target: list[int]  # the tokens to learn
    teacher: list[int] | None = None  # a prompt that shows the pole, for a draft


class Canvas(NamedTuple):
    ids: np.ndarray
    read: np.ndarray  # the positions whose outputs predict the hidden tokens
    labels: np.ndarray  # those tokens
    seen: np.ndarray  # for each of them, how many of `ids` are its context
    example: Example
    start: int = 0  # the positions before it are never steered, so they are computed once
    time: float = 0.0
    reach: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.ids) - self.start


def canvas_of(engine: EngineProtocol, example: Example, rng: random.Random) -> Canvas:
    """A moment in the writing of an example: some is written, and a little of the next block.

    A causal model is shown all of it at once.
    """
    spec, (prompt, target, _) = engine.model.spec, example
    text = np.array(prompt + target)
    if spec.noise == "none":
        at = np.arange(len(prompt), len(text))
        return Canvas(
            text[:-1], at - 1, text[at], at, example, at[0] - 1, 0, np.arange(1, len(text))
        )

    first = len(prompt) + rng.randrange(len(target))
    ids = [*text[:first], *[spec.mask_id] * (len(text) - first), *engine.codec.closing]
    sampling = engine.sampling.model_copy(update={"cache": None, "ban": (), "no_repeat": None})
    policy = POLICIES[sampling.sampler](
        ids, rng.getrandbits(32), sampling, spec, engine.recipe.rules
    )
    move = next(policy.moves())
    shown, end = policy.shown(move), min(move.visible - len(engine.codec.closing), len(text))
    block = range(first, min(first + (sampling.block or len(text)), end))
    revealed = rng.sample(block, rng.randrange(len(block)) // 2)
    shown[revealed] = text[revealed]
    at = np.setdiff1d(range(first, end), revealed).astype(np.int64)
    time, seen = (end - first - len(revealed)) / len(shown), np.full(len(at), end)
    return Canvas(
        shown, policy.predictors(at), text[at], seen, example, 0, time, policy.reach(move)
    )


def as_the_teacher_sees(canvas: Canvas, spec: Spec, shared: int) -> Canvas:
    """With the teacher's prompt, whose first `shared` tokens are the same for every draft."""
    prompt, _, teacher = canvas.example
    if teacher is None:
        return canvas
    more, reach = len(teacher) - len(prompt), None
    if canvas.reach is not None:
        block = (spec.has_mask and spec.block) or 1
        own = np.minimum((np.arange(len(teacher)) // block + 1) * block, len(teacher))
        reach = np.concatenate([own, canvas.reach[len(prompt) :] + more])
    ids, start = np.concatenate([teacher, canvas.ids[len(prompt) :]]), canvas.start and shared
    return canvas._replace(ids=ids, read=canvas.read + more, start=start, reach=reach)


def canvases_of(
    engine: EngineProtocol, examples: Sequence[Example], rng: random.Random, each: int
) -> list[Canvas]:
    """A masked model's canvas covers only part of an example, so it gets `each` of them."""
    count = 1 if engine.model.spec.noise == "none" else each
    return [canvas_of(engine, example, rng) for example in examples for _ in range(count)]


def steering_tap(pack: Pack, pole: str, share: float, device: torch.device) -> Tap:
    """A share of a pole's recommended strength, as a tap that gradients pass through."""
    steering = Steering(pack, {pole: share * recommended_for(pack, pole)}).to(device)

    def steer(x: Tensor, layer: int, tokens: Tokens) -> None:
        if layer in pack.layers:
            x.copy_(steering(x.clone(), layer))

    return steer


class Predictor:
    """Runs canvases through the engine's own forward pass, with a vector added after each block."""

    def __init__(self, model: Backbone) -> None:
        self.model = model
        self._prompt_keys = lru_cache(PROMPTS_KEPT)(self._keys_of)

    def features(
        self, canvases: Sequence[Canvas], vectors: Tensor | None = None, taps: Sequence[Tap] = ()
    ) -> Tensor:
        """The head's input at the hidden tokens, end to end. `vectors` is [layers, d]."""

        def steer(x: Tensor, layer: int, tokens: Tokens) -> None:
            if vectors is not None:
                x.add_(vectors[layer])

        cache = self._cache(canvases) if any(canvas.start for canvas in canvases) else None
        return self._run(canvases, cache, [*taps, steer])

    def log_probabilities(self, features: Tensor) -> Tensor:
        logits = self.model.head(features).float()
        barred = torch.tensor(self.model.spec.barred_ids, device=logits.device, dtype=torch.int64)
        return logits.index_fill(1, barred, -1e9).log_softmax(1)

    def _run(self, canvases: Sequence[Canvas], cache: KVCache | None, taps: list[Tap]) -> Tensor:
        model, lanes = self.model, []
        for c, slots in zip(canvases, _cache_slots(canvases), strict=True):
            window = np.arange(c.start, len(c.ids))
            lanes.append(Lane(c.ids, window, c.read, True, slots, -1, 0, c.time, c.reach))
        held = Slots(model, None)
        held.cache = cache
        run = assemble(lanes, cache is not None, held)
        return model(run._replace(taps=taps)).flatten(0, 1)

    def _empty_cache(self, canvases: Sequence[Canvas]) -> KVCache:
        model, slots = self.model, 1 + sum(len(canvas.ids) for canvas in canvases)
        cache = KVCache(model.key_shapes, slots, model.device, model.dtype)
        # Autograd lets a pass write to these only if they are no views of a shared pool.
        cache.layers = [tuple(half.detach() for half in layer) for layer in cache.layers]
        return cache

    def _cache(self, canvases: Sequence[Canvas]) -> KVCache:
        cache = self._empty_cache(canvases)
        for canvas, slots in zip(canvases, _cache_slots(canvases), strict=True):
            if canvas.start:
                known = self._prompt_keys(tuple(canvas.ids[: canvas.start]))
                for ours, theirs in zip(cache.layers, known.layers, strict=True):
                    for half, values in zip(ours, theirs, strict=True):
                        half[slots[0] : slots[canvas.start]] = values[1:]
        return cache

    def _keys_of(self, prompt: tuple[int, ...]) -> KVCache:
        last, reach = np.array([len(prompt) - 1]), np.arange(len(prompt)) + 1
        canvas = Canvas(np.array(prompt), last, last, last, Example([], []), reach=reach)
        cache = self._empty_cache([canvas])
        self._run([canvas], cache, [])
        return cache


def labels_of(canvases: Sequence[Canvas], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([canvas.labels for canvas in canvases])).to(device)


def _cache_slots(canvases: Sequence[Canvas]) -> list[np.ndarray]:
    """End to end, after the spare slot."""
    ends = np.cumsum([len(canvas.ids) for canvas in canvases])
    return np.split(np.arange(ends[-1]) + 1, ends[:-1])
