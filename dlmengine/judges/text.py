"""Measures of text that need no model (the paper's C.9)."""

import hashlib
from itertools import pairwise

from dlmengine.tasks.guards import words


def distinct_bigrams(text: str) -> float:
    """The share of a text's adjacent pairs of words and marks that are different."""
    parts = words(text)
    return len(set(pairwise(parts))) / (len(parts) - 1) if parts[1:] else 0.0


def repetition(text: str) -> float:
    """The share of a text's words and marks that it has used before."""
    parts = words(text)
    return 1 - len(set(parts)) / len(parts) if parts else 0.0


def text_digest(text: str | None, tokens: list[int]) -> bytes:
    """The same for texts that differ only in their spaces. Tokens stand in where there is none."""
    shown = ascii(tokens if text is None else text.split())
    return hashlib.blake2b(shown.encode(), digest_size=16).digest()
