"""Measures of text that need no model (the paper's C.9)."""

import re
from itertools import pairwise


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
