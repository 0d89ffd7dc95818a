"""Training a pole: one vector after each block, by Adam.

A step reads three kinds of text.

- The examples, under the model's own objective.
- Drafts that the steered model has just written from neutral prompts. There it must stay close to
  the unsteered model, and not say a word again.
- Examples that lack the pole, whose words must not become likelier.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dlmengine.errors import NumericError
from dlmengine.layers.passes import Tokens
from dlmengine.learning.canvases import (
    Canvas,
    Example,
    Predictor,
    canvas_of,
    canvases_of,
    labels_of,
    steering_tap,
)
from dlmengine.learning.lessons import Lesson, example_of, write
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack
from dlmengine.steering.records import Pole
from dlmengine.steering.schedule import recommended_for
from dlmengine.tasks.requests import Request

T = TypeVar("T")

STEPS_A_ROUND, DRAFTS_A_ROUND = 6, 6
LEAST_ROUNDS, MOST_ROUNDS = 2, 10
LEAST_GAIN = 0.03  # of the held-out gain so far
# A step moves each coordinate by this share of its layer's typical one, summed over the layers.
LEARNING_RATE, FINE_TUNING_RATE = 0.15, 0.03
AVERAGING = 0.5  # the result is a running mean of the steps, which evens out their noise
EXAMPLE_TOKENS, DRAFT_TOKENS, AGAINST_TOKENS = 110, 90, 40  # in a step
SENTENCE_REPLY_WEIGHT = 0.4  # where the pole says what to write, a reply must change more
# A corpus's wording says more of its source than of its label, which its word counts give.
CORPUS_SHARE = 0.15  # of the examples' usual weight and tokens
DRAFT_STRENGTH = 1.2  # drafts are steered too hard, so that they show the loops to come

# For a pole from sentences, a draft's target is the unsteered prediction with these changes.
SHARPENING = 1.2  # a small model's errors lie in its tail
REPEAT_PENALTY = 2.0  # in nats, on a word that the draft already has
MOST_TILT = 10.0  # in nats, on the pole's words; it is as much as causes the recipe's KL
SATIATION = 2.5  # that tilt is halved once the draft has this many of them


class Batch(NamedTuple):
    examples: list[Canvas]
    drafts: list[Canvas]
    against: list[Canvas]


class Base(NamedTuple):
    """A pole that stays as it is while the vectors are trained on top of it."""

    pack: Pack
    pole: str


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
        self.engine, self.vocabulary, self.lesson, self.base = engine, vocabulary, lesson, base
        self.predictor, self.device = Predictor(engine.model), engine.model.device
        self.taps = [] if base is None else [steering_tap(*base, 1, self.device)]
        self.rng = random.Random(0)
        self.prompts = self._cycle(lesson.prompts)
        self.tilt, self.example_share = 0.0, CORPUS_SHARE if lesson.is_corpus else 1.0
        if lesson.scores is None:
            self.is_own_word = vocabulary.words_in([t for e in lesson.examples for t in e.target])
        else:
            self.is_own_word = lesson.scores > 0

    def train(self, advance: Callable[[int], None]) -> Tensor:
        """The vectors [layers, d]. `advance` is called after each step."""
        engine, lesson, spec = self.engine, self.lesson, self.engine.model.spec
        vectors = torch.zeros(spec.depth, spec.width, device=self.device)
        drafts = self._drafts(vectors)
        scale = self._measure(canvases_of(engine, lesson.neutral or drafts, self.rng, 1))
        held_out = Batch(
            *(canvases_of(engine, e, self.rng, 2) for e in (lesson.held_out, drafts[:1], []))
        )
        free = torch.zeros_like(vectors, requires_grad=True)
        rate = LEARNING_RATE if self.base is None else FINE_TUNING_RATE
        optimizer = torch.optim.Adam([free], rate, betas=(0.7, 0.95))
        examples, against = self._cycle(lesson.examples), self._cycle(lesson.against)
        rounds, share = most_rounds(lesson), self.example_share
        losses = [float(self.loss(held_out, vectors))] if rounds > LEAST_ROUNDS else []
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
                    self.loss(batch, free * scale).backward()
                optimizer.step()
                vectors = vectors.lerp((free * scale).detach(), 1 - AVERAGING)
                advance(1)
            if not vectors.isfinite().all():
                raise NumericError(f"Training overflowed in {engine.model.dtype}.")
            if losses and number < rounds:
                losses.append(float(self.loss(held_out, vectors)))
                if number >= LEAST_ROUNDS and _has_stalled(losses):
                    break
        return vectors

    def loss(self, batch: Batch, vectors: Tensor) -> Tensor:
        predictor, every = self.predictor, [canvas for part in batch for canvas in part]
        counts = [sum(len(canvas.read) for canvas in part) for part in batch]
        steered = predictor.log_probabilities(predictor.features(every, vectors, self.taps))
        own, drafted, other = steered.split(counts)
        plain = predictor.log_probabilities(predictor.features(batch.drafts + batch.against))
        plain_drafted, plain_other = plain.split(counts[1:])
        labels, drafted_labels, other_labels = labels_of(every, self.device).split(counts)

        rise = (other - plain_other).gather(1, other_labels[:, None])[:, 0].relu()
        return (
            self.example_share * _mean(-own.gather(1, labels[:, None]))
            + self._draft_loss(batch.drafts, drafted, plain_drafted, drafted_labels)
            + _mean(rise[self._is_unrelated(other_labels)])
        )

    def _draft_loss(
        self, drafts: Sequence[Canvas], steered: Tensor, plain: Tensor, labels: Tensor
    ) -> Tensor:
        contexts = [c.ids[c.start : seen].tolist() for c in drafts for seen in c.seen]
        is_repeat = torch.stack([self.vocabulary.words_in(context) for context in contexts])
        target = plain
        if (scores := self.lesson.scores) is not None:
            own = [scores[[token for token in c if token < len(scores)]] for c in contexts]
            shown = torch.stack([each.relu().sum() for each in own])
            tilt = self.tilt * scores.minimum(scores / (1 + shown[:, None] / SATIATION))
            target = (SHARPENING * plain + tilt.where(~is_repeat, -REPEAT_PENALTY)).log_softmax(1)
        if not self.lesson.is_chat:
            # This way round, the KL punishes what the target finds unlikely, so text stays fluent.
            return _mean(_kl(steered, target))
        # A reply is free in its manner, its first word and the pole's words, but not in the rest.
        is_kept = self._is_unrelated(labels) & labels.new_tensor(list(map(len, contexts))).gt(1)
        weight = 1 if scores is None else SENTENCE_REPLY_WEIGHT
        again = (steered.exp() * (is_repeat & self.is_own_word)).sum(1).clamp(max=0.999)
        return weight * _mean(_kl(target, steered)[is_kept]) - _mean((1 - again).log())

    def _is_unrelated(self, tokens: Tensor) -> Tensor:
        return self.vocabulary.is_content[tokens] & ~self.is_own_word[tokens]

    def _measure(self, canvases: Sequence[Canvas]) -> Tensor:
        """Each layer's step size [layers, 1]. It also scales the tilt to the recipe's KL."""
        sizes: list[Tensor] = []

        def measure(x: Tensor, layer: int, tokens: Tokens) -> None:
            sizes.append(x.float().square().mean(-1).sqrt().median())

        features = self.predictor.features(canvases, taps=[measure])
        if (scores := self.lesson.scores) is not None:
            plain = self.predictor.log_probabilities(features[:: len(features) // 48 + 1])
            low, high = 0.0, MOST_TILT
            for _ in range(8):
                factor = (low + high) / 2
                kl = _kl((plain + factor * scores).log_softmax(1), plain).mean()
                low, high = (factor, high) if kl < self.engine.recipe.learned_kl else (low, factor)
            self.tilt = factor
        return torch.stack(sizes)[:, None] / len(sizes)

    def _drafts(self, vectors: Tensor) -> list[Example]:
        pack, steer = None, {}
        if self.base is not None:
            pack, pole = self.base
            steer[pole] = recommended_for(pack, pole)
        if vectors.any():
            drafted = pack_of(self.engine, "=draft", vectors)  # no user's pole has such a name
            pack, steer["=draft"] = pack.merge(drafted) if pack else drafted, DRAFT_STRENGTH
        requests = [
            Request(next(self.prompts), steer, seed=self.rng.getrandbits(32))
            for _ in range(DRAFTS_A_ROUND)
        ]
        rows = write(self.engine, requests, pack, chat=self.lesson.is_chat, no_repeat=None)
        return list(map(example_of, rows))

    def _take(self, examples: Iterator[Example], tokens: float) -> list[Canvas]:
        canvases: list[Canvas] = []
        while sum(c.size for c in canvases) < tokens and (example := next(examples, None)):
            canvases.append(canvas_of(self.engine, example, self.rng))
        return canvases

    def _cycle(self, values: Sequence[T]) -> Iterator[T]:
        while values:
            yield from self.rng.sample(values, len(values))


def pack_of(engine: EngineProtocol, pole: str, vectors: Tensor) -> Pack:
    """A causal model's prompt is never steered in training, so its pole says to leave it alone."""
    pack = Pack.from_vectors({pole: dict(enumerate(vectors))})
    if engine.model.spec.noise != "none":
        return pack
    poles = [Pole(name=pole, positions="reply")]
    return replace(pack, attributes={pole: replace(pack.attributes[pole], poles=poles)})


def _has_stalled(losses: Sequence[float]) -> bool:
    """Whether the last two rounds gained next to nothing on the held-out text."""
    before = min(losses[:-2])
    return before - min(losses[-2:]) <= LEAST_GAIN * (losses[0] - before)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(1)


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(len(values), 1)
