"""Training a pole: one vector after each block, by Adam."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from dlmengine.errors import NumericError
from dlmengine.learning.canvases import (
    Canvas,
    Example,
    canvas_of,
    canvases_of,
)
from dlmengine.learning.lessons import (
    Lesson,
    chat_ids,
    example_of,
    neutral_examples,
    write,
)
from dlmengine.learning.objective import Base, Batch, Objective
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack
from dlmengine.steering.records import Pole
from dlmengine.steering.schedule import recommended_for
from dlmengine.tasks.requests import Request

T = TypeVar("T")

STEPS_A_ROUND, DRAFTS_A_ROUND = 6, 6
LEAST_ROUNDS, MOST_ROUNDS = 2, 6
LEAST_GAIN = 0.03  # of the held-out gain so far
# A step moves each coordinate by this share of its layer's typical one, summed over the layers.
LEARNING_RATE, FINE_TUNING_RATE = 0.15, 0.03
AVERAGING = 0.5  # the result is a running mean of the steps, which evens out their noise
EXAMPLE_TOKENS, DRAFT_TOKENS, AGAINST_TOKENS = 110, 90, 40  # in a step
DRAFT_STRENGTH = 1.2  # drafts are steered too hard, so that they show the loops to come


def most_rounds(lesson: Lesson) -> int:
    """A few examples are soon learned by heart, so more rounds need more of them."""
    return min(max(round(math.sqrt(len(lesson.examples) / 2)), LEAST_ROUNDS), MOST_ROUNDS)


class Trainer:
    def __init__(
        self,
        engine: EngineProtocol,
        vocabulary: Vocabulary,
        lesson: Lesson,
        base: Base | None = None,
    ) -> None:
        self.engine, self.lesson, self.base = engine, lesson, base
        self.objective = Objective(engine, vocabulary, lesson, base)
        self.rng = random.Random(0)
        self.prompts = self._cycle(lesson.prompts)

    def train(self, advance: Callable[[int], None], first_layer: int = 0) -> Tensor:
        """The vectors [layers, d]. `advance` is called after each step."""
        engine, lesson, spec = self.engine, self.lesson, self.engine.model.spec
        vectors = torch.zeros(spec.depth, spec.width, device=engine.model.device)
        drafts = self._drafts(vectors)
        scale = self.objective.calibrate(
            canvases_of(engine, drafts if lesson.teacher else neutral_examples(engine), self.rng, 1)
        )
        scale[:first_layer] = 0
        held_out = Batch(
            *(canvases_of(engine, e, self.rng, 2) for e in (lesson.held_out, drafts[:1], []))
        )
        free = torch.zeros_like(vectors, requires_grad=True)
        rate = LEARNING_RATE if self.base is None else FINE_TUNING_RATE
        optimizer = torch.optim.Adam([free], rate, betas=(0.7, 0.95))
        examples, against = self._cycle(lesson.examples), self._cycle(lesson.against)
        rounds, share = most_rounds(lesson), self.objective.example_share
        # Only a run of more than the least rounds can stop early.
        losses = [float(self.objective(held_out, vectors))] if rounds > LEAST_ROUNDS else []
        for number in range(1, rounds + 1):
            written = self._cycle(drafts[1:] if number == 1 else self._drafts(vectors))
            for _ in range(STEPS_A_ROUND):
                batch = Batch(
                    self._take(examples, share * EXAMPLE_TOKENS),
                    self._take(written, DRAFT_TOKENS + (1 - share) * EXAMPLE_TOKENS),
                    self._take(against, AGAINST_TOKENS),
                )
                optimizer.zero_grad()
                with torch.enable_grad():
                    self.objective(batch, free * scale).backward(inputs=[free])
                optimizer.step()
                vectors = vectors.lerp((free * scale).detach(), 1 - AVERAGING)
                advance(1)
            if not vectors.isfinite().all():
                raise NumericError(f"Training overflowed in {engine.model.dtype}.")
            if losses and number < rounds:
                losses.append(float(self.objective(held_out, vectors)))
                if number >= LEAST_ROUNDS and _has_stalled(losses):
                    break
        return vectors

    def _drafts(self, vectors: Tensor) -> list[Example]:
        pack, steer = None, {}
        if self.base is not None:
            pack, pole, _ = self.base
            steer[pole] = recommended_for(pack, pole)
        if vectors.any():
            drafted = pack_of(self.engine, "=draft", vectors)  # no user's pole has such a name
            pack, steer["=draft"] = pack.merge(drafted) if pack else drafted, DRAFT_STRENGTH
        teacher = self.lesson.teacher
        prompts = list(islice(self.prompts, DRAFTS_A_ROUND + 2 * (teacher is not None)))
        # Until there are vectors, a teacher writes the drafts.
        asked = [teacher.prompt(text) for text in prompts] if teacher and not steer else prompts
        requests = [Request(prompt, steer, seed=self.rng.getrandbits(32)) for prompt in asked]
        rows = write(self.engine, requests, pack, chat=teacher is not None, no_repeat=None)
        if teacher is None:
            return list(map(example_of, rows))
        return [
            Example(
                chat_ids(self.engine, text),
                example_of(row).target,
                chat_ids(self.engine, teacher.prompt(text)),
            )
            for text, row in zip(prompts, rows, strict=True)
        ]

    def _take(self, examples: Iterator[Example], tokens: float) -> list[Canvas]:
        canvases: list[Canvas] = []
        while sum(c.size for c in canvases) < tokens and (example := next(examples, None)):
            canvases.append(canvas_of(self.engine, example, self.rng))
        return canvases

    def _cycle(self, values: Sequence[T]) -> Iterator[T]:
        while values:
            yield from self.rng.sample(values, len(values))


def pack_of(engine: EngineProtocol, pole: str, vectors: Tensor) -> Pack:
    pack = Pack.from_vectors({pole: {n: v for n, v in enumerate(vectors) if v.any()}})
    return for_replies(engine, pack, pole)


def for_replies(engine: EngineProtocol, pack: Pack, pole: str) -> Pack:
    """On a causal model, a pole leaves the prompt alone, as training does."""
    if engine.model.spec.noise != "none":
        return pack
    poles = [Pole(name=pole, positions="reply")]
    return replace(pack, attributes={pole: replace(pack.attributes[pole], poles=poles)})


def _has_stalled(losses: Sequence[float]) -> bool:
    """Whether the last two rounds gained next to nothing on the held-out text."""
    before = min(losses[:-2])
    return before - min(losses[-2:]) <= LEAST_GAIN * (losses[0] - before)
