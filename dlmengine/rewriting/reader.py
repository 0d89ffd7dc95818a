"""What a rewrite asks of the model: a text's stance, its likelihood, and words for a gap.

Each is a generator of queries, so that the scheduler batches and budgets every pass.
"""

import math
import re
from collections.abc import Callable, Generator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from operator import eq
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.rewriting.words import SPELLING
from dlmengine.runtime.queries import Query
from dlmengine.sampling import PROFANITY
from dlmengine.tasks.guards import ban_pattern
from dlmengine.tasks.text import Codec

T = TypeVar("T")
Asking = Generator[list[Query], list[Tensor], T]

# The steps of a rewrite's schedule, and the share of the strength at each.
TOWARD, AWAY, FILLING = range(3)
SCHEDULE = np.array([[0.4], [-0.4], [0.5]])

# _ is a mask. After a text, "It was" would draw praise even from a neutral one.
DESCRIBING, SUMMING_UP = "It was_.", " In short,_."
NEUTRAL_TEXTS = (
    "I bought it in March.", "They open at nine.", "It is made of steel.", "We sat by the door."
)  # fmt: skip
# By itself, a word gives the model too little to sum up.
EXCLAIMING, NEUTRAL_WORDS, WORD_LEAN = "So _!", ("table", "said", "early"), 0.08
OPENER = "And "  # before a gap that opens a sentence, since capitalised tokens have no clear lean
# A noun is a word that is likelier in one of the first places than in any of the others.
NOUN_PLACES = "Tell me about the_.", "We talked about their_."
OTHER_PLACES = "It was very_.", "It was_.", "I really_ it.", "It is_ good.", "It really_."
NOUN_MARGIN = 1.2  # in nats
RARE = 2e-4  # a probability below which a ratio is noise
ANCHORS = 3  # words of each side
EXTREMES, ODDS = 100, 0.5  # words of each side whose log-odds count in a stance, and how much
SUMMARY_LEAN, LEAST_UNIT = 1.5, 0.2
LONGEST = 96  # tokens of text in a query
CONTEXT = 6  # tokens of each neighbouring clause
STRIDE = 3  # a likelihood masks every third token in turn
WEIGHED = 200  # the likeliest tokens for a gap
LEAN, LIKENESS, MOST_LIKENESS = 1.5, 10.0, 0.6  # with no cap, the old word's plural would win
TOKENS_AVERAGED = 1024

WORDS = re.compile(rf"{SPELLING}(?: {SPELLING})*")
# These lean so hard toward any negative pole that they would fill every other gap.
OBSCENE = ban_pattern((PROFANITY,))[0]


class Passage(NamedTuple):
    """A clause between its neighbours."""

    before: str
    text: str
    after: str


class Gap(NamedTuple):
    passage: Passage
    start: int  # in the passage's text
    end: int
    length: int  # in tokens
    like: str  # the word that its filling should resemble, if any
    wanted: int  # fillings
    among: frozenset[str] | None = None  # the only words that may fill it


class Filling(NamedTuple):
    text: str
    log_p: float


class Vocabulary:
    """What the rewrites of one call share."""

    def __init__(self, codec: Codec, model: Backbone) -> None:
        self.codec, self.model = codec, model
        self.spelling = cache(lambda token: codec.continuation(codec.ids("a"), [token]))

    def word_ids(self, word: str) -> list[int]:
        return self.codec.plain_ids(" " * self.codec.joins_spaces + word)

    def is_name(self, word: str) -> bool:
        """A tokenizer has met a name more often with its capital than without."""
        return word.istitle() and len(self.word_ids(word)) < len(self.word_ids(word.lower()))

    def likeness(self, tokens: Sequence[int], word: str) -> np.ndarray:
        """The cosine of each token's embedding with the word's. Opposites are alike in it."""
        vectors = self._vectors([*tokens, *self.word_ids(word.lower())]) - self._centre
        own = vectors[len(tokens) :].mean(0, keepdim=True)
        cosines = F.cosine_similarity(vectors[: len(tokens)], own)
        return cosines.clamp(max=MOST_LIKENESS).cpu().numpy()

    @cached_property
    def _centre(self) -> Tensor:
        size = self.model.spec.vocabulary
        return self._vectors(range(0, size, max(size // TOKENS_AVERAGED, 1))).mean(0)

    def _vectors(self, tokens: Sequence[int]) -> Tensor:
        return self.model.embedding(torch.tensor(tokens, device=self.model.device)).float()


class Reader:
    """One text's view of the model. A pass has at most `size` tokens. Call `calibrate` first."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        codec = vocabulary.codec
        self.vocabulary, self.size, self.mask = vocabulary, size, codec.spec.mask_id
        self.ids, self.opening = codec.plain_ids, codec.opening or codec.start
        self.closing, self.joins_spaces = codec.closing, codec.joins_spaces
        self.suffix = self._with_mask(SUMMING_UP)
        frame = len(self.opening + self.suffix + self.closing) + 2 * CONTEXT
        self.room = min(LONGEST, min(size, codec.spec.max_length) - frame)

    def calibrate(self) -> Asking[None]:
        """Find each token's lean: how much likelier it is steered toward the pole than away.

        Stances are then scaled to 0 for a neutral text and to 1 or -1 for a side's likeliest
        words, so that no threshold depends on the pack or the strength.
        """
        queries = [self._probing(self._with_mask(DESCRIBING), clock) for clock in (TOWARD, AWAY)]
        toward, away = yield from self._ask(queries, _only_row)
        ratio, weights = toward - away, (np.exp(toward) + np.exp(away)) / 2
        self.leans = np.tanh(ratio / max(math.sqrt(weights @ ratio**2), 1e-3))
        ranked = np.argsort(np.exp(toward) - np.exp(away), kind="stable").tolist()
        extremes = ranked[:ANCHORS] + ranked[-ANCHORS:]
        anchors = [DESCRIBING.replace("_", self._spelt([token])) for token in extremes]
        queries = [self._summing_up(text) for text in (*anchors, *NEUTRAL_TEXTS)]
        queries += [self._probing(self._with_mask(f"{text} {DESCRIBING}")) for text in anchors]
        log_p = np.stack((yield from self._ask(queries, _only_row)))
        ends = np.cumsum([ANCHORS, ANCHORS, len(NEUTRAL_TEXTS), ANCHORS])
        *kinds, after_far, after_near = (some.mean(0) for some in np.split(np.exp(log_p), ends))
        # Steering favours a side's extreme words. Its everyday ones are those that follow these.
        self.leans += SUMMARY_LEAN * (kinds[1] - kinds[0]) / (sum(kinds) + 1e-12)
        self.leans += (after_near - after_far) / (after_near + after_far + RARE)
        ranked = np.argsort(self.leans, kind="stable")
        count = min(EXTREMES, len(ranked) // 4)
        self.extremes = ranked[:count], ranked[-count:]
        far, near, self.zero = (
            fmean(map(self._lean, some)) for some in np.split(log_p, ends)[: len(kinds)]
        )
        self.units = max(self.zero - far, LEAST_UNIT), max(near - self.zero, LEAST_UNIT)
        plain = [EXCLAIMING.replace("_", word) for word in NEUTRAL_WORDS]
        self.word_zero = fmean((yield from self.stances(plain)))

        queries = [self._probing(self._with_mask(place)) for place in NOUN_PLACES + OTHER_PLACES]
        log_p, count = np.stack((yield from self._ask(queries, _only_row))), len(NOUN_PLACES)
        self.nouns = log_p[:count].max(0) > log_p[count:].max(0) + NOUN_MARGIN

    def is_noun(self, word: str) -> bool:
        return bool(self.nouns[self.vocabulary.word_ids(word)[-1:]].any())

    def stances(self, texts: Sequence[str]) -> Asking[list[float]]:
        """The mean lean of the word that the unsteered model would sum each text up with."""
        return (yield from self._ask(list(map(self._summing_up, texts)), self._stance))

    def word_stances(self, words: Sequence[str]) -> Asking[list[float]]:
        stances = yield from self.stances([EXCLAIMING.replace("_", word) for word in words])
        leans = [float(self.leans[self.vocabulary.word_ids(word)].mean()) for word in words]
        return [s - self.word_zero + WORD_LEAN * n for s, n in zip(stances, leans, strict=True)]

    def likelihoods(self, passage: Passage, texts: Sequence[str]) -> Asking[list[float]]:
        """The unsteered pseudo-log-likelihood of each text in the place of the passage's own.

        A token that an edit shifts is masked with the same others as before, which cancels noise.
        """
        left, own, right = self._around(passage, passage.text)
        queries, owners = [], []
        for index, text in enumerate(texts):
            ids = self._around(passage, text)[1]
            shared = sum(takewhile(bool, map(eq, own[::-1], ids[::-1])))
            turns = np.arange(len(ids))
            turns[len(ids) - shared :] += len(own) - len(ids)
            for turn in range(STRIDE):
                if at := (np.flatnonzero(turns % STRIDE == turn) + len(left)).tolist():
                    whole = left + ids + right
                    masked = [self.mask if p in at else token for p, token in enumerate(whole)]
                    queries.append(Query(masked, at, labels=[whole[p] for p in at]))
                    owners.append(index)
        sums = yield from self._ask(queries, lambda log_p: float(log_p.sum()))
        return np.bincount(owners, sums, len(texts)).tolist()

    def fillings(self, gaps: Sequence[Gap]) -> Asking[list[list[Filling]]]:
        """Whole words for each gap, written under steering a token at a time from the right."""
        written: list[list[tuple[list[int], float]]] = [[([], 0.0)] for _ in gaps]
        sides = [self._sides(gap) for gap in gaps]
        for step in range(max((gap.length for gap in gaps), default=0)):
            open_ = [(i, *w) for i, gap in enumerate(gaps) if step < gap.length for w in written[i]]
            queries = []
            for i, tokens, _ in open_:
                left, right, _ = sides[i]
                ids = left + [self.mask] * (gaps[i].length - step)
                queries.append(Query(ids + tokens + right, [len(ids) - 1], FILLING))
                written[i] = []
            tops = yield from self._ask(queries, lambda p: p[0].topk(min(WEIGHED, p.shape[1])))
            for (i, tokens, total), (log_p, top) in zip(open_, tops, strict=True):
                likeliest = dict(zip(top.tolist(), log_p.tolist(), strict=True))
                best = self._best(gaps[i], likeliest, tokens, sides[i][2])
                for token in best[: 1 if step else gaps[i].wanted]:
                    written[i].append(([token, *tokens], total + likeliest[token]))
        return [[Filling(self._spelt(t).strip(), p) for t, p in each] for each in written]

    def _best(
        self, gap: Gap, log_p: dict[int, float], after: list[int], is_spaced: bool
    ) -> list[int]:
        """The tokens that can stand before `after` in the gap, best first."""
        is_first, old = len(after) + 1 == gap.length, gap.passage.text[gap.start : gap.end]
        is_capital = is_first and gap.passage.text[gap.start].isupper()

        def fits(token: int) -> bool:
            new = self._spelt([token, *after])
            if is_first and new.startswith(" ") != is_spaced:
                return False
            new = new.removeprefix(" ")
            return (
                WORDS.fullmatch(new if is_first else "a" + new) is not None
                and new[is_capital:] == new[is_capital:].lower()
                and new.casefold() != old.casefold()
                and (gap.among is None or new.casefold() in gap.among)
                and not OBSCENE.search(new.casefold())
            )

        tokens = list(filter(fits, log_p))
        scores = np.array([log_p[token] for token in tokens]) + LEAN * self.leans[tokens]
        if gap.like and not after:
            scores += LIKENESS * self.vocabulary.likeness(tokens, gap.like)
        return [tokens[i] for i in np.argsort(-scores, kind="stable")]

    def _sides(self, gap: Gap) -> tuple[list[int], list[int], bool]:
        """The tokens on each side of a gap, and whether its first token must bring a space."""
        before, text, after = gap.passage
        head, half = before + text[: gap.start], max(self.room // 2 + CONTEXT - gap.length, 1)
        if not gap.start and text[0].isupper():
            head += OPENER
        is_spaced = self.joins_spaces and head.endswith(" ")
        left = self.ids(head[: len(head) - is_spaced])
        own = len(self.ids(text[: gap.start])), len(self.ids(text[gap.end :].rstrip()))
        tail = " " * (gap.start == gap.end) + text[gap.end :] + after
        right = self.ids(tail.rstrip())[: min(own[1] + CONTEXT, half)]
        return self.opening + left[-min(own[0] + CONTEXT, half) :], right + self.closing, is_spaced

    def _around(self, passage: Passage, text: str) -> tuple[list[int], list[int], list[int]]:
        """The tokens before a text, its own, and those after it."""
        before, own = passage.before.removesuffix(" "), text.rstrip()
        left = self.opening + self.ids(before)[-CONTEXT:]
        right = self.ids((text[len(own) :] + passage.after).rstrip())[:CONTEXT] + self.closing
        return left, self.ids(passage.before[len(before) :] + own)[: self.room], right

    def _summing_up(self, text: str) -> Query:
        text = text.strip().rstrip(",;:—")
        ids = self.ids(text[:1].upper() + text[1:] + "." * text[-1:].isalnum())
        return self._probing(ids[: self.room] + self.suffix)

    def _with_mask(self, template: str) -> list[int]:
        before, after = template.rsplit("_", 1)
        return [*self.ids(before + " " * (not self.joins_spaces)), self.mask, *self.ids(after)]

    def _probing(self, ids: list[int], clock: int | None = None) -> Query:
        ids = self.opening + ids
        return Query(ids + self.closing, [ids.index(self.mask)], clock)

    def _lean(self, log_p: np.ndarray) -> float:
        """The likeliest summary is often no opinion, as "never", so unlikely ones count too."""
        far, near = (log_p[tokens].mean() for tokens in self.extremes)
        return float(np.exp(log_p) @ self.leans + ODDS * (near - far))

    def _stance(self, log_p: Tensor) -> float:
        lean = self._lean(_only_row(log_p)) - self.zero
        return lean / self.units[lean > 0]

    def _spelt(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.vocabulary.spelling, tokens))

    def _ask(self, queries: Sequence[Query], read: Callable[[Tensor], T]) -> Asking[list[T]]:
        """`read` reduces each answer as it comes, as all of them would take much memory."""
        found: list[T] = []
        while (first := len(found)) < len(queries):
            ends = np.cumsum([len(query.ids) for query in queries[first : first + self.size]])
            some = list(queries[first : first + max(int((ends <= self.size).sum()), 1)])
            found += map(read, (yield some))
        return found


def _only_row(log_p: Tensor) -> np.ndarray:
    return log_p[0].numpy()
