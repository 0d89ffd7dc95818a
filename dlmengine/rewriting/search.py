"""The search for edits. In each round, every clause that is still on the wrong side gets one."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from dlmengine.rewriting.reader import Asking, Gap, Passage, Reader
from dlmengine.rewriting.words import (
    DROPPABLE,
    MODIFIERS,
    NUMBERS,
    Clause,
    Edit,
    Word,
    deleting,
    edited,
    has_negation,
    is_content,
    replacing,
    split,
)
from dlmengine.samplers.random import Purpose, seed_key, uniform

ROUNDS = 4
NEGATED = 3  # words after a negation
TARGETS, FILLINGS, FINALISTS = 2, 5, 3  # words that a round tries, fillings of each, and edits

# Stances, where -1 is the far side and 1 the pole. All were tuned on Yelp's development set.
NEUTRAL = 0.15  # a clause that is no further than this on the far side stays
ENOUGH = 0.3  # one that has been edited goes on until it is here
PLENTY = 0.8  # beyond which a gain counts for nothing
LEAST_GAIN = 0.15
# Of a word by itself: one that is edited even in a neutral clause, one that may not stay in an
# edited clause, and one that says nothing.
STRONG, MILD, SLIGHT = 0.45, 0.25, 0.12
STRONG_NOUN = 0.8  # such as "masterpiece"; any other noun is what the text is about
LEAST_NEW = 0.2  # of a word that an edit brings in
LEAST_TURN = 0.5  # from an old word to a new one; less would only change the subject

# An edit's score, in nats, has these weights.
GAIN, FLUENCY, MOST_FLUENCY, ALIKE, TURN, PER_WORD = 12.0, 0.6, 2.0, 6.0, 4.0, 2.5


@dataclass(eq=False)
class Part:
    """A clause, as far as it has been rewritten."""

    clause: Clause
    place: int
    stance: float = 0.0
    edits: list[Edit] = field(default_factory=list)


class Candidate(NamedTuple):
    edit: Edit
    span: list[Word]  # the original's words that it changes
    likeness: float = 0.5  # of the new word to the old


class Search:
    """`budget` is the most words that may change. `push` is 1 at the recommended strength."""

    def __init__(
        self,
        text: str,
        clauses: Sequence[Clause],
        reader: Reader,
        budget: int,
        push: float,
        temperature: float,
        seed: int,
    ) -> None:
        self.text, self.reader, self.budget, self.push = text, reader, budget, push
        self.temperature, self.seed = temperature, seed
        self.alone: dict[str, float] = {}  # the stance of each word by itself
        self.parts = [Part(clause, place) for place, clause in enumerate(clauses)]

    @property
    def edits(self) -> list[Edit]:
        return sorted((e for part in self.parts for e in part.edits), key=lambda e: e["start"])

    @property
    def is_turned(self) -> bool:
        """Whether the clauses that take a side are, on balance, on the pole's."""
        return sum(part.stance for part in self.parts if abs(part.stance) > NEUTRAL) > 0

    def run(self) -> Asking[None]:
        yield from self.reader.calibrate()
        parts = [part for part in self.parts if part.clause.words and self.push]
        for part in parts:
            [part.stance] = yield from self.reader.stances([self._text(part)])
            if part.stance < NEUTRAL / 2:
                yield from self._read_words(word.folded for word in self._free(part))
        parts = [
            part
            for part in parts
            if part.stance < NEUTRAL * (self.push - 2)
            or (part.stance < NEUTRAL / 2 and self._opinions(part, STRONG))
        ]
        for _ in range(ROUNDS):
            unfinished = []
            for part in sorted(parts, key=lambda part: part.stance):
                if self.budget and (yield from self._improve(part)):
                    unfinished.append(part)
            parts = unfinished

    def _improve(self, part: Part) -> Asking[bool]:
        """Make the best edit, if any is better than none."""
        candidates = yield from self._candidates(part, (yield from self._targets(part)))
        yield from self._read_words(w for each in candidates for w in split(each.edit["new"]))
        merits = {self._text(part, c.edit): (c, self._merit(c)) for c in reversed(candidates)}
        texts = [text for text, (_, merit) in merits.items() if merit > -np.inf]
        stances = np.array((yield from self.reader.stances(texts)))
        gains = stances.clip(max=PLENTY) - min(part.stance, PLENTY)
        scores = GAIN * self.push * gains + np.array([merits[text][1] for text in texts])
        is_gain = stances > part.stance + LEAST_GAIN
        if part.stance >= ENOUGH:  # the clause has little left to gain, so its words decide
            is_swap = np.array([not _changes_negation(merits[t][0].edit) for t in texts], bool)
            is_gain |= is_swap & (stances > min(part.stance, PLENTY))
        ranked = [i for i in np.argsort(-scores, kind="stable") if is_gain[i]]
        if not (finalists := [i for i in ranked[:FINALISTS] if scores[i] > 0]):
            return False
        passage = self._passage(part)
        own, *others = yield from self.reader.likelihoods(
            passage, [passage.text, *(texts[i] for i in finalists)]
        )
        scores = scores[finalists] + FLUENCY * np.minimum(np.array(others) - own, MOST_FLUENCY)
        if scores.max() <= 0:
            return False
        chosen = finalists[self._draw(part, np.where(scores > 0, scores, -np.inf))]
        candidate, _ = merits[texts[chosen]]
        part.edits.append(candidate.edit)
        part.stance, self.budget = float(stances[chosen]), self.budget - len(candidate.span)
        return True

    def _read_words(self, words: Iterable[str]) -> Asking[None]:
        new = [w for w in dict.fromkeys(words) if w not in self.alone and is_content(w)]
        for word, stance in zip(new, (yield from self.reader.word_stances(new)), strict=True):
            is_subject = self.reader.is_noun(word) and abs(stance) < STRONG_NOUN
            self.alone[word] = math.nan if is_subject else stance  # which fails every test

    def _stance(self, word: str) -> float:
        return self.alone.get(word, 0.0)

    def _merit(self, candidate: Candidate) -> float:
        """An edit's score before the model reads it in place. It is -inf for one that would
        change what the text is about, or bring in a word from the far side."""
        old, new = split(candidate.edit["old"]), split(candidate.edit["new"])
        removed = [self._stance(w) for w in old if w not in new and is_content(w)]
        added = [self._stance(w) for w in new if w not in old and is_content(w)]
        turn = min(added, default=0) - max(removed, default=0)
        if _changes_negation(candidate.edit):
            turn += LEAST_TURN
        elif not added:
            return -np.inf
        is_clear = all(s > LEAST_NEW for s in added) and all(s < SLIGHT for s in removed)
        # Two new words that each say something, or the start of the old one, are often fragments.
        is_whole = len(added) <= 1 and not (added and old[-1].startswith(new[-1]))
        if turn < LEAST_TURN or not is_clear or not is_whole or NUMBERS.intersection(new):
            return -np.inf
        return TURN * min(turn, 1) + ALIKE * candidate.likeness - PER_WORD * max(len(old), len(new))

    def _targets(self, part: Part) -> Asking[list[Word]]:
        """The words that hold the clause back most: by their own stance, and by their absence."""
        free = self._free(part)
        if part.stance >= ENOUGH * self.push:  # where one word's absence no longer shows
            return [*self._opinions(part, MILD), *(w for w in free if w.is_negation)][:TARGETS]
        most = -SLIGHT if part.edits else SLIGHT  # a word may take a side only in its place
        words = [w for w in free if w.is_negation or self.alone.get(w.folded, math.nan) < most]
        if len(words) <= TARGETS:
            return words
        without = [Edit(start=word.start, end=word.end, old="", new="") for word in words]
        texts = [" ".join(self._text(part, edit).split()).replace(" .", ".") for edit in without]
        stances = yield from self.reader.stances(texts)
        blame = {
            word: stance - part.stance - self._stance(word.folded) / 2
            for word, stance in zip(words, stances, strict=True)
        }
        return sorted(words, key=lambda word: -blame[word])[:TARGETS]

    def _opinions(self, part: Part, least: float) -> list[Word]:
        """The far side's words that are left and not negated, the furthest first."""
        text = self._text(part)
        words = [
            word
            for word in self._free(part)
            if self._stance(word.folded) < -least
            and not has_negation(split(text[: self._offset(part, word.start)])[-NEGATED:])
        ]
        return sorted(words, key=lambda word: self._stance(word.folded))

    def _candidates(self, part: Part, targets: Sequence[Word]) -> Asking[list[Candidate]]:
        """Each target is dropped, or masked alone and with a neighbour, or given a word before."""
        passage, found, gaps, plans = self._passage(part), [], [], []
        for target in targets:
            if target.folded in DROPPABLE and (edit := deleting(self.text, target)):
                found.append(Candidate(edit, [target]))
            for span, length, count in self._shapes(part, target):
                start, end = (self._offset(part, at) for at in (span[0].start, span[-1].end))
                like = span[-1].text if target is span[-1] else ""
                gaps.append(Gap(passage, start, end, length, like, count))
                plans.append((span, ""))
            start = self._offset(part, target.start)
            if passage.text[start].islower() and not target.is_negation and not part.edits:
                gaps.append(Gap(passage, start, start, 1, "", 2))
                plans.append(([target], f" {target.text}"))
        fillings = yield from self.reader.fillings(gaps)
        for (span, kept), gap, options in zip(plans, gaps, fillings, strict=True):
            for new in options:
                candidate = Candidate(replacing(self.text, span, new + kept), span)
                if gap.like:
                    vocabulary = self.reader.vocabulary
                    [alike] = vocabulary.likeness(vocabulary.word_ids(new.lower())[-1:], gap.like)
                    candidate = candidate._replace(likeness=float(alike))
                found.append(candidate)
        return [c for c in found if not any(_overlap(c.edit, edit) for edit in part.edits)]

    def _shapes(self, part: Part, target: Word) -> Iterator[tuple[list[Word], int, int]]:
        """Each span around a word, a length in tokens for it, and how many fillings to try."""
        yield [target], 1, FILLINGS
        yield [target], 2, 1
        for word in self._free(part) if self.budget > 1 else ():
            if word.folded not in MODIFIERS:
                continue
            if target.is_negation and self.text[target.end : word.start] == " ":
                yield [target, word], 1, 2
            elif self.text[word.end : target.start] == " ":
                yield [word, target], 2 if word.folded in ("a", "an") else 1, 2

    def _free(self, part: Part) -> list[Word]:
        return [
            word
            for word in part.clause.words
            if not any(e["start"] < word.end and word.start < e["end"] for e in part.edits)
            and not self.reader.vocabulary.is_name(word.text)
        ]

    def _text(self, part: Part, *more: Edit) -> str:
        """As the model is shown it. Capitals are restored, since it reads badly without them."""
        text = edited(self.text, [*part.edits, *more], part.clause.start, part.clause.end)
        capitals = r"^[a-z]|\bi\b" if part.clause.opens_sentence else r"\bi\b"
        return re.sub(capitals, lambda letter: letter[0].upper(), text)

    def _offset(self, part: Part, at: int) -> int:
        """Where a character of the original now stands in its clause."""
        earlier = (edit for edit in part.edits if edit["end"] <= at)
        return at - part.clause.start + sum(len(e["new"]) - len(e["old"]) for e in earlier)

    def _passage(self, part: Part) -> Passage:
        before = self.parts[max(part.place - 1, 0) : part.place]
        after = self.parts[part.place + 1 : part.place + 2]
        return Passage(*("".join(map(self._text, some)) for some in (before, [part], after)))

    def _draw(self, part: Part, scores: np.ndarray) -> int:
        if not self.temperature:
            return int(scores.argmax())
        seed, position = torch.tensor([self.seed, part.clause.start], device="cpu")
        chance = float(uniform(seed_key(seed), Purpose.TOKEN, len(part.edits), position))
        weights = np.exp((scores - scores.max()) / self.temperature).cumsum()
        return int(weights.searchsorted(chance * weights[-1], side="right"))


def _changes_negation(edit: Edit) -> bool:
    return has_negation(split(edit["old"])) != has_negation(split(edit["new"]))


def _overlap(one: Edit, other: Edit) -> bool:
    return one["start"] < other["end"] and other["start"] < one["end"]
