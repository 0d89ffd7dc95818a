"""The loss that a pole is trained on.

It reads three kinds of text.

- The examples, under the model's own objective.
- Drafts that the steered model has just written from neutral prompts. There it must stay close to
  the unsteered model, and not say a word again. A chat model is compared with itself as a teacher,
  which has the pole in its prompt. If the examples are sentences, the predictions are also tilted
  toward the pole's words.
- Examples that lack the pole, whose words must not become likelier.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.layers.passes import Tokens
from dlmengine.learning.canvases import (
    Canvas,
    Predictor,
    as_the_teacher_sees,
    labels_of,
    steering_tap,
)
from dlmengine.learning.lessons import Lesson, chat_ids
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack

# A corpus's wording says more of its source than of its label, which its word counts give.
CORPUS_SHARE = 0.15  # of the examples' usual weight and tokens
TAUGHT_SHARE = 0.5  # the same, where a teacher's drafts say more than the examples
FIRST_TOKEN_WEIGHT = 4  # a reply keeps the manner that it opens in

# A draft's target is the unsteered prediction with these changes.
SHARPENING = 1.2  # a small model's errors lie in its tail
REPEAT_PENALTY = 2.0  # in nats, on a word that the draft already has
MOST_TILT = 10.0  # in nats, on the pole's words; it is as much as causes the recipe's KL
SATIATION = 2.5  # that tilt is halved once the draft has this many of them
TAUGHT_TILT = 0.5  # its share where a teacher already leans that way

# A word that only one sentence has is its detail. A chat model would put it in every reply.
DETAIL_WEIGHT, DETAIL_PENALTY = 0.3, 0.5  # in the examples' loss; in nats, in a draft's target


class Batch(NamedTuple):
    examples: list[Canvas]
    drafts: list[Canvas]
    against: list[Canvas]


class Base(NamedTuple):
    """A pole that stays as it is while the vectors are trained on top of it."""

    pack: Pack
    pole: str
    kept: float = 0  # its share in the drafts' target; with none, training may undo it


class Objective:
    def __init__(
        self, engine: EngineProtocol, vocabulary: Vocabulary, lesson: Lesson, base: Base | None
    ) -> None:
        self.engine, self.vocabulary, self.lesson = engine, vocabulary, lesson
        self.predictor, self.device = Predictor(engine.model), engine.model.device
        self.taps = [] if base is None else [steering_tap(base.pack, base.pole, 1, self.device)]
        self.kept = [steering_tap(*base, self.device)] if base and base.kept else []
        self.tilt, self.example_share = 0.0, CORPUS_SHARE if lesson.is_corpus else 1.0
        self.shared = 0  # tokens that all of the teacher's prompts open with
        if lesson.teacher is not None:
            self.example_share = TAUGHT_SHARE
            prompts = [chat_ids(engine, lesson.teacher.prompt(text)) for text in "ab"]
            # The last one predicts the reply, so it is computed with it.
            self.shared = len(commonprefix([ids[:-1] for ids in prompts]))  # noqa: RUF071
        if lesson.scores is None:
            self.is_own_word = vocabulary.words_in([t for e in lesson.examples for t in e.target])
        else:
            self.is_own_word = lesson.scores > 0
        self.is_detail = torch.zeros_like(self.is_own_word)
        if lesson.teacher is not None and lesson.scores is not None:
            words = (vocabulary.words_in(example.target) for example in lesson.examples)
            self.is_detail = sum(words, self.is_detail.int()) == 1

    def __call__(self, batch: Batch, vectors: Tensor) -> Tensor:
        predictor, every = self.predictor, [canvas for part in batch for canvas in part]
        counts = [sum(len(canvas.read) for canvas in part) for part in batch]
        steered = predictor.log_probabilities(predictor.features(every, vectors, self.taps))
        own, drafted, other = steered.split(counts)
        taught = [as_the_teacher_sees(c, self.engine.model.spec, self.shared) for c in batch.drafts]
        plain = predictor.log_probabilities(
            predictor.features(taught + batch.against, taps=self.kept)
        )
        plain_drafted, plain_other = plain.split(counts[1:])
        labels, _, other_labels = labels_of(every, self.device).split(counts)

        weights = self._weights(batch.examples).where(~self.is_detail[labels], DETAIL_WEIGHT)
        rise = (other - plain_other).gather(1, other_labels[:, None])[:, 0].relu()
        return (
            self.example_share * _mean(-own.gather(1, labels[:, None])[:, 0] * weights)
            + self._draft_loss(batch.drafts, drafted, plain_drafted)
            + _mean(rise[self._is_unrelated(other_labels)])
        )

    def _draft_loss(self, drafts: Sequence[Canvas], steered: Tensor, plain: Tensor) -> Tensor:
        is_chat = self.lesson.teacher is not None
        contexts = [
            c.ids[len(c.example.prompt) * is_chat : n].tolist() for c in drafts for n in c.seen
        ]
        is_repeat = torch.stack([self.vocabulary.words_in(context) for context in contexts])
        change = plain.new_zeros(1)
        if (scores := self.lesson.scores) is not None:
            own = [scores[[token for token in c if token < len(scores)]] for c in contexts]
            shown = torch.stack([each.relu().sum() for each in own])
            change = self.tilt * scores.minimum(scores / (1 + shown[:, None] / SATIATION))
            change = change.where(~self.is_detail, -DETAIL_PENALTY)
        target = (SHARPENING * plain + change.where(~is_repeat, -REPEAT_PENALTY)).log_softmax(1)
        if is_chat:
            return _mean((_kl(target, steered) + _kl(steered, target) / 2) * self._weights(drafts))
        # This way round, the KL punishes what the target finds unlikely, so text stays fluent.
        return _mean(_kl(steered, target))

    def _weights(self, canvases: Sequence[Canvas]) -> Tensor:
        is_first = [n == len(c.example.prompt) for c in canvases for n in c.seen]
        weight = FIRST_TOKEN_WEIGHT if self.lesson.teacher else 1
        return 1 + (weight - 1) * torch.tensor(is_first, device=self.device).float()

    def _is_unrelated(self, tokens: Tensor) -> Tensor:
        return self.vocabulary.is_content[tokens] & ~self.is_own_word[tokens]

    def calibrate(self, canvases: Sequence[Canvas]) -> Tensor:
        """Scale the tilt to the recipe's KL, and return each layer's step size [layers, 1]."""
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
            self.tilt = factor * (TAUGHT_TILT if self.lesson.teacher else 1)
        return torch.stack(sizes)[:, None] / len(sizes)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(1)


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(len(values), 1)
