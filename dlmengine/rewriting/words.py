"""A text as whole words, and the tokens that may stand in for one."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dlmengine.backbones import Backbone
from dlmengine.sampling import PROFANITY
from dlmengine.tasks.guards import ban_pattern
from dlmengine.tasks.text import Codec

LETTERS = r"[^\W\d_]+"
# It stands alone but for punctuation, so numbers, addresses and code are never touched.
WORD = re.compile(
    rf"""(?<![^\s—])["'“‘«(*_]*({LETTERS}(?:['’-]{LETTERS})*)[.,;:!?…"'”’»)*_]*(?![^\s—])"""
)
ONE_WORD = re.compile(f" ?{LETTERS}")
# These lean so hard toward any negative pole that they would fill every other gap.
OBSCENE = ban_pattern((PROFANITY,))[0]
TOKENS_AVERAGED = 1024


class Word(NamedTuple):
    text: str
    start: int  # in characters
    at: range  # its tokens, which may hold the space before it


def split(codec: Codec, text: str) -> tuple[list[int], list[Word]]:
    """The text's ids, cut so that no token straddles the edge of a word."""
    ids, words, done = list(codec.opening or codec.start), [], 0
    for found in WORD.finditer(text):
        start, end = found.span(1)
        first = start - text.endswith(" ", 0, start)
        ids += codec.plain_ids(text[done:first])
        own = codec.plain_ids(text[first:end])
        is_spaced_apart = len(own) > 1 and codec.text(own[:1]).isspace()
        at = range(len(ids) + is_spaced_apart, len(ids) + len(own))
        # A shifted model has no prediction for its first token.
        if at and at.start >= codec.spec.shift:
            words.append(Word(found[1], start, at))
        ids, done = ids + own, end
    return ids + codec.plain_ids(text[done:]) + codec.closing, words


class Lexicon:
    def __init__(self, codec: Codec, model: Backbone) -> None:
        self.model, self.spelling = model, cache(lambda token: codec.text([token]))
        self.frame = codec.opening or codec.start, codec.closing

    @cached_property
    def centre(self) -> torch.Tensor:
        vocabulary = self.model.spec.vocabulary
        some = np.arange(0, vocabulary, max(vocabulary // TOKENS_AVERAGED, 1))
        return self._vectors(some).mean(0)

    def fits(self, token: int, word: Word, own: int) -> bool:
        """Whether it is another word, and spaced as `own`, the first token of `word`, is."""
        new = self.spelling(token)
        return (
            ONE_WORD.fullmatch(new) is not None
            and new.startswith(" ") == self.spelling(own).startswith(" ")
            and (new.islower() or not word.text.islower())
            and new.strip().casefold() != word.text.casefold()
            and not OBSCENE.search(new.strip().casefold())
        )

    def in_place_of(self, word: Word, token: int) -> str:
        new = self.spelling(token).strip()
        if word.text.isupper() and len(word.text) > 1:
            return new.upper()
        return new[0].upper() + new[1:] if word.text[0].isupper() and word.text != "I" else new

    def likeness(self, tokens: np.ndarray, own: Sequence[int]) -> np.ndarray:
        """The cosine of each one's embedding with the word's. Opposites are alike in it."""
        vectors = self._vectors(np.concatenate([tokens, own])) - self.centre
        word = vectors[len(tokens) :].mean(0)
        return F.cosine_similarity(vectors[: len(tokens)], word[None]).cpu().numpy()

    def _vectors(self, tokens: np.ndarray) -> torch.Tensor:
        return self.model.embedding(torch.from_numpy(tokens).to(self.model.device)).float()
