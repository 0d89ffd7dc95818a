"""A rewrite's passes: some to find the gaps, and some to fill them.

Each canvas is run twice, steered toward the pole and away from it. A token's lean is how much
likelier it is under the first, in nats. Leans propose substitutes, and the gauge reads each one
in its place: a lean alone cannot tell "worse" from "worse worse".
"""

import math
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.rewriting.gauge import Gauge
from dlmengine.rewriting.words import Lexicon, Word
from dlmengine.samplers import Move, Policy, SampledTokens
from dlmengine.samplers.policy import Moves
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.samplers.tokens import Draws

TOWARD, AWAY = 0, 1  # the clock's values
STRIDE = 3  # a probe masks every third word
MOST_ROUNDS = 8  # of filling; a long text fills several gaps in each
REACH = 16  # tokens that the gauge reads on each side of a word, so that its cost is linear
# The likeliest tokens that are weighed, and the best of them that are read in a probe and a fill.
WEIGHED, PROBED, TRIED = 256, 2, 8
LEAST_GAIN = 0.3  # of the text's best, for a word to become a gap

# Each is added to a substitute's log-probability, times the measure that it names.
PROPOSING_LEAN, CHOOSING_LEAN = 3.5, 0.5
LIKENESS, MOST_LIKENESS = 12.0, 0.6  # with no cap, the word itself would always win
GAIN = 14.0  # in units of the text's best gain


class Candidates(NamedTuple):
    """For one gap. The last token is the first of the word that stood there."""

    tokens: np.ndarray
    log_p: np.ndarray  # steered toward the pole
    likeness: np.ndarray
    lean: np.ndarray

    def scores(self, lean_weight: float) -> np.ndarray:
        return (
            self.log_p + LIKENESS * self.likeness.clip(max=MOST_LIKENESS) + lean_weight * self.lean
        )

    def best(self, count: int) -> "Candidates":
        positions = [*np.argsort(-self.scores(PROPOSING_LEAN)[:-1], kind="stable")[:count], -1]
        return Candidates(*(values[positions] for values in self))


class Editing(Policy):
    """`ids` has no mask: at most `most_gaps` of `words` get one, and then one token each."""

    def __init__(
        self, words: Sequence[Word], most_gaps: int, lexicon: Lexicon, gauge: Gauge, *common: Any
    ) -> None:
        super().__init__(*common)
        self.words, self.most_gaps, self.lexicon, self.gauge = words, most_gaps, lexicon, gauge
        self.original, self.ticks = self.canvas.tolist(), 2
        self.gaps: list[Word] = []
        self.changes: dict[Word, int] = {}
        self._clock = TOWARD
        self._word_at: dict[int, Word] = {}
        self._candidates: dict[Word, Candidates] = {}

    def moves(self) -> Moves:
        if not self.words:  # a row leaves only after a pass
            yield Move(np.array([0]), np.array([0]), 0, TOWARD, len(self.canvas), 0)
            return
        gains = yield from self._probe()
        best, *_ = ranked = sorted(self.words, key=lambda word: -gains[word])
        least = max(LEAST_GAIN * gains[best], 0)
        self.gaps = [word for word in ranked[: self.most_gaps] if gains[word] > least]
        yield from self._fill(gains[best])

    def _probe(self) -> Generator[Move, SampledTokens, dict[Word, float]]:
        """How far each word's best substitutes would move the text."""
        gains: dict[Word, float] = {}
        for first in range(min(STRIDE, len(self.words))):
            group = self.words[first::STRIDE]
            candidates = yield from self._weigh(group, group, PROBED)
            for word, gain in self._gains(candidates, {}).items():
                gains[word] = float(gain.sum()) / PROBED
        return gains

    def _fill(self, best_gain: float) -> Moves:
        """The weightiest gap first. One that draws its own word again is left as it was."""
        count = max(math.ceil(len(self.gaps) / MOST_ROUNDS), 1)
        for first in range(0, len(self.gaps), count):
            left = self.gaps[first:]
            candidates = yield from self._weigh(left[:count], left, TRIED)
            for word, gain in self._gains(candidates, self._written(left)).items():
                scores = candidates[word].scores(CHOOSING_LEAN) + GAIN * gain / best_gain
                if len(word.at) > 1 and len(scores) > 1:
                    scores[-1] = -np.inf  # that is only the word's first piece
                if (drawn := self._draw(word, scores)) < len(scores) - 1:
                    self.changes[word] = int(candidates[word].tokens[drawn])

    def _weigh(
        self, words: Sequence[Word], masked: Sequence[Word], count: int
    ) -> Generator[Move, SampledTokens, dict[Word, Candidates]]:
        ids, positions = self._replaced(self._written(masked))
        self.canvas, self._candidates = np.array(ids), {}
        self._word_at = {positions[word]: word for word in words}
        at, time = np.array(sorted(self._word_at)), len(masked) / len(ids)
        for clock in (TOWARD, AWAY):
            self._clock = clock
            yield Move(at, self.predictors(at), 0, clock, len(ids), time)
        return {word: self._candidates[word].best(count) for word in words}

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Keep the candidates here, as a pass returns only one token at a position."""
        positions = draws.table["position"].tolist() if self._word_at else []
        for place, log_p in zip(positions, logits.log_softmax(1).cpu(), strict=False):
            word = self._word_at[place]
            if self._clock == AWAY:
                kept = self._candidates[word]
                self._candidates[word] = kept._replace(lean=kept.log_p - log_p.numpy()[kept.tokens])
                continue
            own = [self.original[p] for p in word.at]
            likeliest = log_p.topk(min(WEIGHED, len(log_p))).indices.tolist()
            tokens = np.array(
                [*(t for t in likeliest if self.lexicon.fits(t, word, own[0])), own[0]]
            )
            likeness = self.lexicon.likeness(tokens, own)
            self._candidates[word] = Candidates(
                tokens, log_p.numpy()[tokens], likeness, likeness * 0
            )
        nothing = logits.new_zeros(len(logits))
        return nothing.long(), nothing.double()

    def _gains(
        self, candidates: Mapping[Word, Candidates], others: Mapping[Word, int]
    ) -> dict[Word, np.ndarray]:
        """The gauge's reading of each candidate, less its reading of the word itself."""
        opening, closing = self.lexicon.frame
        ids, positions = self._replaced(others)
        texts = []
        for word, each in candidates.items():
            start = positions.get(word, word.at.start)
            end = start + (1 if word in others else len(word.at))
            before = ids[max(start - REACH, len(opening)) : start]
            after = ids[end : min(end + REACH, len(ids) - len(closing))]
            middles = [[t] for t in each.tokens[:-1].tolist()] + [
                [self.original[p] for p in word.at]
            ]
            texts += [(*opening, *before, *middle, *after, *closing) for middle in middles]
        ends = np.cumsum([len(each.tokens) for each in candidates.values()])
        readings = np.split(self.gauge(texts), ends[:-1])
        return {word: own - own[-1] for word, own in zip(candidates, readings, strict=True)}

    def _draw(self, word: Word, scores: np.ndarray) -> int:
        if not self.sampling.temperature:
            return int(scores.argmax())
        seed, position = torch.tensor([self.seed, word.at.start], device="cpu")
        chance = float(uniform(seed_key(seed), Purpose.TOKEN, 0, position))
        weights = np.exp((scores - scores.max()) / self.sampling.temperature).cumsum()
        return int(weights.searchsorted(chance * weights[-1]))

    def _written(self, masked: Sequence[Word]) -> dict[Word, int]:
        return self.changes | dict.fromkeys(masked, self.spec.mask_id)

    def _replaced(self, tokens: Mapping[Word, int]) -> tuple[list[int], dict[Word, int]]:
        """The original with one token for each of these words, and where those stand."""
        ids, positions, done = [], {}, 0
        for word in sorted(tokens, key=lambda word: word.start):
            ids += self.original[done : word.at.start]
            positions[word], done = len(ids), word.at.stop
            ids.append(tokens[word])
        return ids + self.original[done:], positions

    def kind(self, move: Move) -> Hashable:
        return self  # `draw` writes to this row

    @property
    def expected_passes(self) -> int:
        return 2 * (STRIDE + min(self.most_gaps, MOST_ROUNDS))
