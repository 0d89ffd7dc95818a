"""A rewrite's passes: some to find the gaps, and some to fill them.

Each canvas is run twice, steered toward the pole and away from it. A token's lean is how much
likelier it is under the first, in nats. What both runs share, such as the subject, cancels out.
"""

import math
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.engine.rewrite_words import Lexicon, Word
from dlmengine.samplers import Move, Offer, Policy
from dlmengine.samplers.policy import Moves
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.samplers.tokens import Draws

TOWARD, AWAY = 0, 1  # the clock's values
STRIDE = 3  # a probe masks every third word
MOST_ROUNDS = 8  # of filling; a long text fills several gaps in each
CANDIDATES = 256
# A candidate's score is its log-probability, plus these times its lean and its likeness.
LEAN_WEIGHT, LIKENESS_WEIGHT = 6.0, 15.0
MOST_LIKENESS = 0.6  # or the word itself would always win


class Options(NamedTuple):
    """For one masked position. The last token is the one that stood there."""

    tokens: np.ndarray
    toward: np.ndarray  # log-probabilities
    lean: np.ndarray


class Editing(Policy):
    """`ids` has no mask: at most `most_gaps` of `words` get one, and then one token each."""

    def __init__(
        self, words: Sequence[Word], most_gaps: int, lexicon: Lexicon, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.words, self.most_gaps, self.lexicon = words, most_gaps, lexicon
        self.original, self.ticks = self.canvas.tolist(), 2
        self.gaps: list[Word] = []
        self.changes: dict[Word, int] = {}
        self._asked: dict[int, tuple[Word | None, int]] = {}  # by position, with its own token
        self._options: dict[int, Options] = {}
        self._clock = TOWARD

    def moves(self) -> Moves:
        if not self.words:  # a row leaves only after a pass
            yield Move(*[np.zeros(1, np.int64)] * 2, 0, TOWARD, len(self.canvas), 0)
            return
        self.gaps = yield from self._find_gaps()
        yield from self._fill()

    def _find_gaps(self) -> Generator[Move, Offer, list[Word]]:
        """The words whose best substitute leans furthest beyond their own lean."""
        gains = {}
        for group in (self.words[first::STRIDE] for first in range(min(STRIDE, len(self.words)))):
            self._show({word: [self.spec.mask_id] * len(word.at) for word in group})
            asked = {
                p: (w if p == w.at[0] else None, self.original[p]) for w in group for p in w.at
            }
            options = yield from self._weigh(asked)
            for word in group:
                first = options[word.at[0]]
                best = self._scores(word, first).argmax()
                own = sum(options[p].lean[-1] for p in word.at)
                gains[word] = first.lean[best] - own if best < len(first.tokens) - 1 else 0
        ranked = sorted(self.words, key=lambda word: -gains[word])
        return [word for word in ranked[: self.most_gaps] if gains[word] > 0]

    def _fill(self) -> Moves:
        """The best-scored gap first. One that draws its own word again is left as it was."""
        left, count = list(self.gaps), math.ceil(len(self.gaps) / MOST_ROUNDS)
        while left:
            filled = {word: [token] for word, token in self.changes.items()}
            places = self._show(filled | {word: [self.spec.mask_id] for word in left})
            options = yield from self._weigh({places[w]: (w, self.original[w.at[0]]) for w in left})
            scores = {word: self._scores(word, options[places[word]]) for word in left}
            left.sort(key=lambda word: -scores[word].max())
            for word in left[:count]:
                tokens, drawn = options[places[word]].tokens, self._draw(word, scores[word])
                if drawn < len(tokens) - 1:
                    self.changes[word] = int(tokens[drawn])
            del left[:count]
        self._show({word: [token] for word, token in self.changes.items()})

    def _weigh(
        self, asked: dict[int, tuple[Word | None, int]]
    ) -> Generator[Move, Offer, dict[int, Options]]:
        self._asked, self._options = asked, {}
        at, size = np.array(sorted(asked)), len(self.canvas)
        for self._clock in (TOWARD, AWAY):
            yield Move(at, self.predictors(at), 0, self._clock, size, len(at) / size)
        return self._options

    def offer(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Keep what `_weigh` returns. An offer has room for only one token at a position."""
        places = draws.table["position"].tolist() if self._asked else []
        for place, log_p in zip(places, logits.log_softmax(1).cpu(), strict=False):
            word, own = self._asked[place]
            if self._clock == AWAY:
                kept = self._options[place]
                self._options[place] = kept._replace(lean=kept.toward - log_p.numpy()[kept.tokens])
                continue
            best = log_p.topk(min(CANDIDATES, len(log_p))).indices.tolist()
            tokens = np.array([*(t for t in best if word and self.lexicon.fits(t, word, own)), own])
            self._options[place] = Options(tokens, log_p.numpy()[tokens], np.zeros(len(tokens)))
        return logits.new_zeros(len(logits), dtype=torch.int64), logits.new_zeros(
            len(logits)
        ).double()

    def _scores(self, word: Word, options: Options) -> np.ndarray:
        likeness = self.lexicon.likeness(options.tokens, [self.original[p] for p in word.at])
        scores = options.toward + LEAN_WEIGHT * options.lean
        scores += LIKENESS_WEIGHT * np.minimum(likeness, MOST_LIKENESS)
        if len(word.at) > 1 and len(scores) > 1:
            scores[-1] = -np.inf  # that is only the word's first piece
        return scores

    def _draw(self, word: Word, scores: np.ndarray) -> int:
        if not self.sampling.temperature:
            return int(scores.argmax())
        seed, step, place = torch.tensor([[self.seed], [0], [word.at[0]]], device="cpu")
        weights = np.exp((scores - scores.max()).astype(float) / self.sampling.temperature).cumsum()
        chance = float(uniform(seed_key(seed), Purpose.TOKEN, step, place))
        return int(weights.searchsorted(chance * weights[-1]))

    def _show(self, instead: Mapping[Word, list[int]]) -> dict[Word, int]:
        """Make the canvas the original with these words replaced, and return where each starts."""
        ids, places, done = [], {}, 0
        for word in sorted(instead, key=lambda word: word.start):
            ids += self.original[done : word.at.start]
            places[word], done = len(ids), word.at.stop
            ids += instead[word]
        self.canvas = np.array(ids + self.original[done:])
        return places

    def kind(self, move: Move) -> Hashable:
        return self  # `offer` writes to this row

    @property
    def expected_passes(self) -> int:
        return 2 * (STRIDE + min(self.most_gaps, MOST_ROUNDS))
