"""Grouping sequences for work that pads them to one length."""

from collections.abc import Iterator, Sequence


def like_lengths(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, in batches of at most `most_tokens` when padded, or of one."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        count = max(most_tokens // max(lengths[order[start]], 1), 1)
        yield order[start : start + count]
        start += count
