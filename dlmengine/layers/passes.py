"""One forward pass as a value: all that a backbone reads.

A lane is one sequence that attends to itself. A row has one, and a second under guidance. States
are [B, L, d] when the lanes are equally long, and otherwise lie end to end as [1, N, d], so that
the linear maps do no work on padding.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from dlmengine.layers.cache import KVCache
from dlmengine.layers.varlen import Varlen


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index] for an index of any shape. `index_select` is the faster by far on a CPU."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape)


class Packing(NamedTuple):
    places: Tensor  # [1, N]: each token's place in [B, L], flattened
    # [B, L]: the token at each place. Padding repeats one of its own lane, since attention would
    # carry another lane's NaN through a mask.
    sources: Tensor


class Tokens(NamedTuple):
    """The tokens that a block computes."""

    positions: Tensor  # shaped as the states are
    sees: Tensor | None = None  # [B, 1, 1, keys]: false at the keys that are hidden
    packing: Packing | None = None
    among: Tensor | None = None  # if they are only some of the pass's tokens, which
    steered: Tensor | None = None  # [B, L]
    reach: Tensor | None = None  # [B, L]: how many of its lane's keys each one sees; None is all
    anchor: Tensor | None = None  # [B, L]: the key that each one's window counts back from
    is_canvas: Tensor | None = None  # shaped as the states are; false where they are read causally
    # Each lane's queries and keys, given where they are so uneven that lanes attend one by one.
    lanes: Sequence[Sequence[int]] | None = None
    varlen: Varlen | None = None  # given on a GPU, where uneven lanes have no `reach`

    def pick(self, x: Tensor) -> Tensor:
        """These tokens' share of values that cover all of the pass's tokens."""
        return x if self.among is None else take(x.flatten(0, 1), self.among)

    def spread(self, x: Tensor) -> Tensor:
        """From the states' shape to [B, L, ...]."""
        return x if self.packing is None else take(x[0], self.packing.sources)

    def pack(self, x: Tensor) -> Tensor:
        """From [B, L, ...] to the states' shape."""
        return x if self.packing is None else take(x.flatten(0, 1), self.packing.places)

    def by_lane(self, values: Tensor) -> Tensor:
        """From [B or 1, 1, d] to something that broadcasts over the states."""
        if self.packing is None or len(values) == 1:
            return values
        return take(values[:, 0], self.packing.places // self.packing.sources.shape[1])


class Cached(NamedTuple):
    """Where a pass keeps its keys and values, and where it finds those that it attends to."""

    cache: KVCache
    written: Tensor  # shaped as the states are
    read: Tensor  # [B, keys]


# Runs after each block, on its output and its number. It may edit the states in place.
Tap = Callable[[Tensor, int, Tokens], None]


class Pass(NamedTuple):
    ids: Tensor
    shown: Tokens
    sigma: Tensor | None = None  # [B or 1]: the noise level
    wanted: Tokens | None = None  # the outputs that are needed; None is all
    cached: Cached | None = None
    taps: Sequence[Tap] = ()
    feedback: Tensor | None = None  # [..., d], as the states are: the last pass's prediction


class Context(NamedTuple):
    """What the blocks of one pass share."""

    run: Pass
    queries: Tokens  # those shown or, from the last block on, those wanted
    rotation: Tensor | None = None
    modulation: Sequence[Tensor] = ()  # the DiT's adaLN outputs, each [B or 1, 1, d]
    local_rotation: Tensor | None = None  # ModernBERT's, for the blocks that have a window
