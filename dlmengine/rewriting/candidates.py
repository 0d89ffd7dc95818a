"""The edits that might turn a clause: other words in a gap, and a negation more or less."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dlmengine.rewriting.reader import Asking, Gap, Passage, Reader
from dlmengine.rewriting.words import (
    AUXILIARIES,
    DROPPABLE,
    NEGATORS,
    Edit,
    Word,
    deleting,
    has_negation,
    replacing,
    split,
)

FILLINGS = 5  # of a word's own gap


class Candidate(NamedTuple):
    edit: Edit
    span: list[Word]  # the original's words that it changes
    is_regular: bool = False  # whether a rule of grammar vouches for it
    log_p: float = -2.0  # of the new words in their gap
    likeness: float = 0.5  # of the new word to the old


class Draft(NamedTuple):
    """A clause as it now stands."""

    original: str  # the whole text
    passage: Passage
    offset: Callable[[int], int]  # from a place in the original to that in the passage's text
    neighbours: list[Word]  # the words that may change along with a target
    is_edited: bool
    is_stuck: bool  # whether a round has left it on the far side

    def beside(self, word: Word) -> tuple[Word | None, Word | None]:
        """The neighbours that are one space before and after it."""
        before = (w for w in self.neighbours if self.original[w.end : word.start] == " ")
        after = (w for w in self.neighbours if self.original[word.end : w.start] == " ")
        return next(before, None), next(after, None)

    def gap(self, start: int, end: int, length: int, like: str, wanted: int) -> Gap:
        return Gap(self.passage, self.offset(start), self.offset(end), length, like, wanted)


class Plan(NamedTuple):
    gap: Gap
    span: list[Word]
    kept: str = ""  # what follows the filling, in the span's place
    is_regular: bool = False


def candidates_for(
    draft: Draft, targets: Sequence[Word], reader: Reader
) -> Asking[list[Candidate]]:
    found = [each for target in targets for each in _affirmations(draft, target)]
    plans = [plan for target in targets for plan in _replacements(draft, target)]
    if not draft.is_edited and not has_negation(split(draft.passage.text)):
        plans += _negations(draft, targets[0])
    fillings, vocabulary = (yield from reader.fillings([p.gap for p in plans])), reader.vocabulary
    for (gap, span, kept, is_regular), options in zip(plans, fillings, strict=True):
        for new, log_p in options:
            edit = replacing(draft.original, span, new + kept)
            candidate = Candidate(edit, span, is_regular, log_p)
            if gap.like:
                [alike] = vocabulary.likeness(vocabulary.word_ids(new.lower())[-1:], gap.like)
                candidate = candidate._replace(likeness=float(alike))
            found.append(candidate)
            # It is more than one token, and fits most places that "never" does.
            if gap.among and new.lower() == "never" and not is_regular:
                edit = replacing(draft.original, span, "don't" + kept)
                found.append(candidate._replace(edit=edit))
    return found


def _affirmations(draft: Draft, target: Word) -> Iterator[Candidate]:
    """A negation is dropped, alone or with a modifier, as in "didn't even"."""
    if target.folded in DROPPABLE and (edit := deleting(draft.original, target)):
        yield Candidate(edit, [target], True)
    if target.affirmed:
        _, after = draft.beside(target)
        for span in [[target], [target, after]] if after and after.is_modifier else [[target]]:
            yield Candidate(replacing(draft.original, span, target.affirmed), span, True)


def _replacements(draft: Draft, target: Word) -> Iterator[Plan]:
    """A word is masked at one and two tokens, and with a neighbour."""

    def plan(span: list[Word], length: int, wanted: int) -> Plan:
        like = target.text if target is span[-1] else ""
        return Plan(draft.gap(span[0].start, span[-1].end, length, like, wanted), span)

    yield plan([target], 1, 2 if target.affirmed else FILLINGS)
    if not target.is_negation:
        yield plan([target], 2, 1)
    before, after = draft.beside(target)
    if target.is_negation and after and after.is_modifier:
        yield plan([target, after], 1, 2)
    elif before and (before.is_modifier or draft.is_stuck):
        yield plan([before, target], 2 if before.folded in ("a", "an") else 1, 2)


def _negations(draft: Draft, target: Word) -> Iterator[Plan]:
    """After the first auxiliary, and before the target. It takes the place of an adverb there."""
    verbs = [word for word in draft.neighbours if word.folded in AUXILIARIES]
    following = [draft.beside(verb)[1] for verb in verbs]
    before, _ = draft.beside(target)
    places = [*following[:1], before if before and before.is_adverb else target]
    for word in dict.fromkeys(filter(None, places)):
        end, kept = (word.end, "") if word.is_adverb else (word.start, f" {word.text}")
        is_regular = word in following
        among = frozenset({"never"}) if word.folded == "always" and not is_regular else NEGATORS
        gap = draft.gap(word.start, end, 1, "", 1)._replace(among=among)
        yield Plan(gap, [word], kept, is_regular)
