"""The search for edits. In each round, every clause that is still on the wrong side gets one."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from dlmengine.rewriting.candidates import Candidate, Draft, candidates_for
from dlmengine.rewriting.reader import Asking, Passage, Reader
from dlmengine.rewriting.words import (
    NUMBERS,
    Clause,
    Edit,
    Word,
    edited,
    has_negation,
    is_content,
    is_modifier,
    split,
)
from dlmengine.samplers.random import Purpose, seed_key, uniform

ROUNDS = 4
NEGATED = 3  # words after a negation
TARGETS, FINALISTS = 3, 3  # words that a round tries, and edits whose likelihood it reads

# Stances, where -1 is the far side and 1 the pole. All were tuned on Yelp's development set.
NEUTRAL = 0.2  # a clause that is no further than this on the far side stays
FAINT = 0.08  # but the furthest one past this is edited, if no other takes a side
CLEAR = 0.3  # short of this, only its opinions, negations and adverbs may change
PLENTY = 0.6  # beyond which a gain counts for nothing
LEAST_GAIN = 0.15
# Of a word by itself: one that is edited even in a neutral clause, one that may not stay in an
# edited clause, and one that says nothing.
STRONG, MILD, SLIGHT = 0.5, 0.2, 0.15
EXTREME = 0.7  # such as "masterpiece"; any milder noun is what the text is about
LEAST_TURN = 0.4  # from an old word to a new one; less would only change the subject
LEAST_LIKENESS = 0.16  # of their embeddings; a word that is less alike is seldom an opposite

# An edit's score, in nats, has these weights.
GAIN, FLUENCY, ALIKE, TURN, PER_WORD, NEGATING = 17.0, 0.8, 6.0, 4.0, 2.0, 1.0
FIT, LEAST_FIT = 0.8, -7.5  # a word's log-likelihood in its gap, which picks the finalists
# Of a change in the clause's log-likelihood: the most gain that counts, and a loss that only
# says that the new opinion is unexpected.
MOST_FLUENCY, SURPRISE = 2.0, 4.0


@dataclass(eq=False)
class Part:
    """A clause, as far as it has been rewritten."""

    clause: Clause
    place: int
    stance: float = 0.0
    edits: list[Edit] = field(default_factory=list)
    tried: set[Word] = field(default_factory=set)  # in vain


class Finalist(NamedTuple):
    candidate: Candidate
    stance: float  # of the clause after it
    score: float  # but for fluency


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
        """Whether the text is on the pole's side, with no clause or strong word left against it."""
        return max((part.stance for part in self.parts), default=0) > NEUTRAL and not any(
            part.stance < -NEUTRAL or self._opinions(part, EXTREME) for part in self.parts
        )

    def run(self) -> Asking[None]:
        yield from self.reader.calibrate()
        parts = [part for part in self.parts if part.clause.words and self.push]
        for part in parts:
            [part.stance] = yield from self.reader.stances([self._text(part)])
            if part.stance < PLENTY:
                yield from self._read_words(word.folded for word in self._free(part))
        stances = [part.stance for part in parts]
        least = NEUTRAL if max(stances, default=0) > NEUTRAL else FAINT
        least = min(max(-min(stances, default=0), least), NEUTRAL) * (2 - self.push)
        parts = [part for part in parts if part.stance <= -least or self._opinions(part, STRONG)]
        for _ in range(ROUNDS):
            unfinished = []
            for part in sorted(parts, key=lambda part: part.stance):
                if not self.budget or not (targets := (yield from self._targets(part))):
                    continue
                if (yield from self._improve(part, targets)):
                    unfinished.append(part)
                elif part.stance < 0 and not part.tried:  # it gets one round with other words
                    part.tried.update(targets)
                    unfinished.append(part)
            parts = unfinished

    def _improve(self, part: Part, targets: Sequence[Word]) -> Asking[bool]:
        """Make the best edit, if any is better than none."""
        if not (finalists := (yield from self._finalists(part, targets))):
            return False
        passage = self._passage(part)
        texts = [self._text(part, each.candidate.edit) for each in finalists]
        own, *others = yield from self.reader.likelihoods(passage, [passage.text, *texts])
        pairs = zip(finalists, others, strict=True)
        scores = np.array([f.score + self._fluency(f.candidate, new - own) for f, new in pairs])
        if scores.max() <= 0:
            return False
        candidate, part.stance, _ = finalists[
            self._draw(part, np.where(scores > 0, scores, -np.inf))
        ]
        part.edits.append(candidate.edit)
        self.budget -= len(candidate.span)
        return True

    def _finalists(self, part: Part, targets: Sequence[Word]) -> Asking[list[Finalist]]:
        """The few best edits that move the clause toward the pole."""
        candidates = yield from candidates_for(self._draft(part), targets, self.reader)
        candidates = [c for c in candidates if not any(_overlap(c.edit, e) for e in part.edits)]
        yield from self._read_words(w for each in candidates for w in split(each.edit["new"]))
        by_text = {
            self._text(part, each.edit): each
            for each in reversed(candidates)
            if self._merit(each) > -np.inf and (part.stance < 0 or not self._is_stretch(each))
        }
        found, stances = [], (yield from self.reader.stances(list(by_text)))
        for candidate, stance in zip(by_text.values(), stances, strict=True):
            gain = min(stance, PLENTY) - min(part.stance, PLENTY)
            score = GAIN * self.push * gain + self._merit(candidate)
            if score > 0 and stance > _least_stance(part, candidate.edit):
                found.append(Finalist(candidate, stance, score))
        return sorted(found, key=lambda f: -f.score - FIT * f.candidate.log_p)[:FINALISTS]

    def _fluency(self, candidate: Candidate, change: float) -> float:
        """The score for a change in the clause's log-likelihood."""
        if change < -SURPRISE and self._is_stretch(candidate):
            return -np.inf
        least = -SURPRISE if candidate.is_regular else -np.inf
        return FLUENCY * min(max(change, least), MOST_FLUENCY)

    def _is_stretch(self, candidate: Candidate) -> bool:
        """Whether the new word is unlike the old. A rare word's pieces say nothing of that."""
        old = candidate.span[-1].folded
        is_rare = len(self.reader.vocabulary.word_ids(old)) > 1 and self._stance(old) < -MILD
        is_alike = candidate.likeness >= LEAST_LIKENESS
        return not (is_alike or is_rare or _changes_negation(candidate.edit))

    def _read_words(self, words: Iterable[str]) -> Asking[None]:
        new = [w for w in dict.fromkeys(words) if w not in self.alone and is_content(w)]
        for word, stance in zip(new, (yield from self.reader.word_stances(new)), strict=True):
            is_subject = self.reader.is_noun(word) and abs(stance) < EXTREME
            self.alone[word] = math.nan if is_subject else stance  # which fails every test

    def _stance(self, word: str) -> float:
        return self.alone.get(word, 0.0)

    def _merit(self, candidate: Candidate) -> float:
        """An edit's score before the model reads it in place. It is -inf for one that would
        change what the text is about, or bring in a word from the far side."""
        old, new = split(candidate.edit["old"]), split(candidate.edit["new"])
        gone = [w for w in old if w not in new and is_content(w)]
        removed = [self._stance(w) for w in gone if len(old) == 1 or not is_modifier(w)]
        added = [self._stance(w) for w in new if w not in old and is_content(w)]
        merit = ALIKE * candidate.likeness - PER_WORD * max(len(old), len(new))
        # Two new words that each say something, or the start of the old one, are often fragments.
        is_whole = len(added) <= 1 and not (added and old[-1].startswith(new[-1]))
        is_whole &= all(w in old or is_modifier(w) or has_negation([w]) for w in new[:-1])
        if not is_whole or NUMBERS.intersection(new) or not all(s < SLIGHT for s in removed):
            return -np.inf
        if _changes_negation(candidate.edit):
            is_clear = all(stance > -SLIGHT for stance in added)
            is_clear &= not (has_negation(new) and removed)
            return merit + TURN * LEAST_TURN - NEGATING * has_negation(new) if is_clear else -np.inf
        if not added or not added[0] > SLIGHT or candidate.log_p < LEAST_FIT * len(new):
            return -np.inf
        turn = added[0] - max(removed, default=-LEAST_TURN * bool(set(old) - set(new)))
        return merit + TURN * min(turn, 1) if turn >= LEAST_TURN else -np.inf

    def _targets(self, part: Part) -> Asking[list[Word]]:
        """The words that hold the clause back most: by their own stance, and by their absence."""
        free = self._free(part)
        if any(map(_adds_negation, part.edits)):
            return []  # another edit would undo that one
        if part.stance > -CLEAR * (2 - self.push):  # its plain words may be only facts
            opinions = self._opinions(part, MILD if part.edits else CLEAR)
            words = [*opinions, *(w for w in free if w.is_negation)]
            if part.stance < 0 and not part.edits:
                words += [word for word in free if word.is_adverb]  # as in "will definitely"
            return [word for word in words if word not in part.tried][:TARGETS]
        most = -SLIGHT if part.edits else SLIGHT  # a word may take a side only in its place
        words = [w for w in free if w.is_negation or self.alone.get(w.folded, math.nan) < most]
        words = [word for word in words if word not in part.tried]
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

    def _draft(self, part: Part) -> Draft:
        is_stuck = part.stance < 0 and bool(part.edits or part.tried)
        neighbours = self._free(part) if self.budget > 1 else []
        offset = partial(self._offset, part)
        return Draft(self.text, self._passage(part), offset, neighbours, bool(part.edits), is_stuck)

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


def _least_stance(part: Part, edit: Edit) -> float:
    """Where an edit must bring its clause."""
    if not _changes_negation(edit):
        # A clause that has little left to gain need only keep its side.
        return min(part.stance, PLENTY) if part.stance >= CLEAR else part.stance + LEAST_GAIN
    # A new negation that leaves it on the far side has denied the wrong thing.
    return max(part.stance + LEAST_GAIN, 0 if _adds_negation(edit) else -np.inf)


def _changes_negation(edit: Edit) -> bool:
    return has_negation(split(edit["old"])) != has_negation(split(edit["new"]))


def _adds_negation(edit: Edit) -> bool:
    return has_negation(split(edit["new"])) > has_negation(split(edit["old"]))


def _overlap(one: Edit, other: Edit) -> bool:
    return one["start"] < other["end"] and other["start"] < one["end"]
