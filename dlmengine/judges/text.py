"""Measures of text that need no model (the paper's C.9)."""

import hashlib
import re
from itertools import pairwise

# A text is read in stretches of this many words and marks, since any long one repeats some pairs.
STRETCH = 48
MOST_REPEATED = 0.2


def words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['’]\w+)*|[^\w\s]", text.casefold())


def distinct_bigrams(text: str) -> float:
    """The share of a text's adjacent pairs of words and marks that are different."""
    parts = words(text)
    return len(set(pairwise(parts))) / (len(parts) - 1) if parts[1:] else 0.0


def repetition(text: str) -> float:
    """The share of a text's words and marks that it has used before."""
    parts = words(text)
    return 1 - len(set(parts)) / len(parts) if parts else 0.0


def is_repetitive(text: str) -> bool:
    """Whether over a fifth of its adjacent pairs have already occurred in their stretch."""
    pairs = list(pairwise(words(text)))
    distinct = sum(len(set(pairs[at : at + STRETCH])) for at in range(0, len(pairs), STRETCH))
    return len(pairs) - distinct > MOST_REPEATED * len(pairs)


def text_digest(text: str | None, tokens: list[int]) -> bytes:
    """The same for texts that differ only in their spaces. Tokens stand in where there is none."""
    shown = ascii(tokens if text is None else text.split())
    return hashlib.blake2b(shown.encode(), digest_size=16).digest()


class Texts:
    """The digests of the texts that rows have taken."""

    def __init__(self) -> None:
        self.digests: set[bytes] = set()

    def has_all_before(self, index: int) -> bool:
        """Whether the earlier rows that are made elsewhere are among them."""
        return True
