"""The tokens that a row may not write, and the test for a text that loops."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dlmengine.sampling import PROFANITY, Sampling
from dlmengine.tasks.patterns import Pattern
from dlmengine.tasks.text import Codec

OBSCENITIES = (
    *("*fuck*", "shit*", "*shit", "*shitting", "bitch*", "cunt*", "piss*", "slut*", "whore*"),
    *("damn", "damned", "dammit", "damnit", "goddam*", "crap", "crappy", "sucks", "wtf"),
    *("ass", "asses", "asshole*", "arsehole*", "dumbass*", "jackass*", "bastard*", "douche*"),
    *("dick", "dicks", "dickhead*", "cock", "cocks", "pussy", "twat*", "wank*"),
    *("retard", "retards", "retarded", "nigg*", "fag", "fags", "faggot*"),
)
# A letter or a digit, except in scripts that put no space between words, such as Thai and Chinese.
LETTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]"

# Pairs are counted in windows of this many words and marks, since any long text repeats some.
WINDOW, MOST_REPEATED = 48, 0.2
# Up to eight words three times running, or a few letters six times.
LOOP = re.compile(r"(?<!\S)(?!\d)((?:\S+ ){1,8}?)\1\1|([^\W\d]{1,12}?)\2{5}")


@lru_cache(64)
def ban_pattern(ban: tuple[str, ...]) -> tuple[re.Pattern[str], int]:
    """A pattern for casefolded text, and the most tokens that one of its words can take."""
    entries = [word for entry in ban for word in (OBSCENITIES if entry == PROFANITY else [entry])]
    patterns = []
    for entry in entries:
        word = entry.strip("*").casefold()
        before = "" if entry[0] == "*" or not re.match(LETTER, word) else f"(?<!{LETTER})"
        after = "" if entry[-1] == "*" or not re.match(LETTER, word[-1]) else f"(?!{LETTER})"
        patterns.append((before, r"\s+".join(map(re.escape, word.split())), after))
    # Words are grouped by their edges, as each look-around is slow to compile and to try.
    groups = groupby(sorted(patterns, key=lambda p: p[::2]), key=lambda p: p[::2])
    whole = "|".join(f"{a}(?:{'|'.join(p[1] for p in alike)}){b}" for (a, b), alike in groups)
    return re.compile(whole), max(len(entry.encode()) for entry in entries)


class Guards:
    """One row's. `ids` is its canvas at the start, with a mask wherever a token is wanted.

    Each token is checked as it is written, against all that is there by then. So the order of the
    reveals does not matter, and a pass pays only for the tokens that it reveals.
    """

    def __init__(
        self,
        ids: Sequence[int],
        sampling: Sampling,
        codec: Codec,
        space_at: int | None = None,
        pattern: Pattern | None = None,
    ) -> None:
        self.space_at, self.automaton = space_at, pattern and pattern.automaton
        self.codec, self.mask_id, self.n = codec, codec.spec.mask_id, sampling.no_repeat
        self.generated = np.array(ids) == self.mask_id
        self.ban = ban_pattern(sampling.ban) if sampling.ban and codec.tokenizer else None
        self._refused: set[tuple[int, str]] = set()  # each a position and a token's letters

    def allow(self, canvas: np.ndarray, at: int, token: int) -> bool:
        if at >= len(self.generated):
            return True  # the rest of the last block, which is no part of the text
        if at == self.space_at and token not in self.codec.spec.end_ids:
            word = self.codec.ids("a")  # as the first token of a text may lose its space
            if not self.codec.continuation(word, [token]).startswith(" "):
                return False
        canvas = canvas[: len(self.generated)].copy()
        canvas[at] = token
        if self._spells_banned(canvas, at):
            self._refused.add((at, self._letters(token)))
            return False
        # Refused " Paris", a model's next choice is "Paris", glued to the word before it.
        if self._refused and (at, self._letters(token)) in self._refused:
            return False
        # A token that no other can stand for is the pattern's own, like JSON's punctuation.
        if self.automaton and self.automaton.sizes[self.automaton.classes[token]] == 1:
            return True
        return not self._repeats(canvas, at)

    def _letters(self, token: int) -> str:
        return self.codec.text([token]).strip().casefold()

    def _repeats(self, canvas: np.ndarray, at: int) -> bool:
        """Only generated tokens count, as an answer may well quote its prompt."""
        if not self.n or self.n >= len(canvas) or (canvas == canvas[at]).sum() == 1:
            return False
        counts = self.generated & ~np.isin(canvas, (self.mask_id, *self.codec.spec.end_ids))
        grams = sliding_window_view(np.where(counts, canvas, -1), self.n)
        own = grams[max(at - self.n + 1, 0) : at + 1]
        return any((grams == gram).all(1).sum() > 1 for gram in own if gram.min() >= 0)

    def _spells_banned(self, canvas: np.ndarray, at: int) -> bool:
        if self.ban is None:
            return False
        pattern, reach = self.ban
        start, end, last = at, at + 1, min(at + reach + 2, len(canvas))
        while start > max(at - reach - 1, 0) and canvas[start - 1] != self.mask_id:
            start -= 1
        while end < last and canvas[end] != self.mask_id:
            end += 1
        ids = canvas[start:end].tolist()
        # A mask counts as the word's end: otherwise the model, having written "damn", would be
        # forced into "damnation". After a lone letter, though, the word may well go on:
        # a capital, which no casefolded word has, stands for that.
        is_open = end < last and re.fullmatch(LETTER, self.codec.text(ids[-1:]))
        # A special token ends the text, or in a gap is left out of it.
        for special in ("", "\0") if self.codec.special_ids.intersection(ids) else ("",):
            for found in pattern.finditer(self._spelt(ids, special) + "X" * bool(is_open)):
                edges = [len(self._spelt(ids[:n], special)) for n in range(len(ids) + 1)]
                first = int(np.searchsorted(edges, found.start(), "right")) - 1
                after = int(np.searchsorted(edges, found.end()))
                is_near = (
                    edges[at - start] <= found.end() and found.start() <= edges[at - start + 1]
                )
                if is_near and self.generated[start + first : start + after].any():
                    return True
        return False

    def _spelt(self, ids: list[int], special: str) -> str:
        if not special:
            return self.codec.text(ids).casefold()
        runs = groupby(ids, self.codec.special_ids.__contains__)
        texts = (special if is_special else self.codec.text(run) for is_special, run in runs)
        return "".join(texts).casefold()


def words(text: str) -> list[str]:
    """Its words and punctuation marks, casefolded."""
    return re.findall(r"\w+(?:['’]\w+)*|[^\w\s]", text.casefold())


def is_repetitive(text: str) -> bool:
    """Whether it has a loop, or over a fifth of its adjacent pairs of words have just occurred."""
    parts = words(text)
    pairs = list(pairwise(parts))
    distinct = sum(len(set(pairs[at : at + WINDOW])) for at in range(0, len(pairs), WINDOW))
    if len(pairs) - distinct > MOST_REPEATED * len(pairs):
        return True
    return LOOP.search("".join(f"{part} " for part in parts if part[0].isalnum())) is not None
