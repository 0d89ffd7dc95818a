"""Attention sinks: the few tokens whose states are vastly longer than the rest.

Large models park spare attention on them. They say nothing of the text, yet one can outweigh
thousands of other tokens in a squared error, and dozens in a mean.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

SINK_RATIO = 10  # times the median length


def ordinary_tokens(layers: Iterable[Tensor]) -> Tensor:
    """Given the same N tokens' states [N, d] at some layers: [N], True for a sink at none of them.

    Pass a whole batch without its padding, so that the median is that of ordinary tokens.
    """
    lengths = torch.stack([torch.linalg.vector_norm(x.float(), dim=1) for x in layers])
    if lengths.shape[1] == 0:
        return lengths[0].bool()
    return (lengths <= SINK_RATIO * lengths.median(1, keepdim=True).values).all(0)
