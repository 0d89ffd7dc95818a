"""Prefix caching: a prefix that prompts share is computed once. It needs an exact cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dlmengine.layers.cache import KVCache
from dlmengine.runtime.lanes import Lane

LEAST_SHARED = 8  # tokens; fewer are not worth the copy
PREFIXES_KEPT = 64


class Prefix(NamedTuple):
    """The first tokens of a lane: those whose keys and values no later pass changes."""

    alpha: bytes
    tokens: np.ndarray  # [3, n]: each one's id, its reach, and whether it is steered
    cache_slots: np.ndarray

    @classmethod
    def of(cls, lane: Lane, alpha: bytes) -> "Prefix":
        assert lane.reach is not None
        count = int(lane.reach.searchsorted(lane.read.min(), "right"))
        tokens = np.stack(np.broadcast_arrays(lane.ids, lane.reach, lane.steered))
        return cls(alpha, tokens[:, :count], lane.cache_slots[:count])

    def shared_with(self, other: "Prefix") -> int:
        """How many tokens see nothing in which the two differ."""
        if self.alpha != other.alpha:
            return 0
        count = min(len(self.cache_slots), len(other.cache_slots))
        differs = (self.tokens[:, :count] != other.tokens[:, :count]).any(0)
        alike = int(differs.argmax()) if differs.any() else count
        return int(self.tokens[1].searchsorted(alike, "right"))


class PrefixCache:
    """A prefix outlives its row, until another row writes to its cache slots."""

    def __init__(self) -> None:
        self.kept: deque[Prefix] = deque(maxlen=PREFIXES_KEPT)

    @contextmanager
    def shared(
        self, lanes: Sequence[Lane], alphas: Sequence[bytes | None], cache: KVCache
    ) -> Iterator[list[Lane]]:
        """The lanes of a pass, less what is known. A lane with no α computes all its own."""
        lanes, fresh = list(lanes), [b for b, lane in enumerate(lanes) if lane.window[0] == 0]
        new = {b: Prefix.of(lanes[b], a) for b in fresh if (a := alphas[b]) is not None}
        before, after, in_pass = [], [], list[Prefix]()
        for b, prefix in new.items():
            lane, known = lanes[b], [*self.kept, *in_pass]
            counts = [prefix.shared_with(other) for other in known]
            if (count := max(counts, default=0)) >= LEAST_SHARED:
                best = counts.index(count)
                source, cache_slots = known[best].cache_slots[:count], lane.cache_slots
                if best < len(self.kept):
                    before.append((source, cache_slots[:count]))
                else:
                    # Each layer writes its keys before it reads any, so those of this pass serve.
                    after.append((source, cache_slots[:count]))
                    cache_slots = np.concatenate([source, cache_slots[count:]])
                lanes[b] = lane._replace(window=lane.window[count:], cache_slots=cache_slots)
            in_pass.append(
                prefix._replace(cache_slots=lanes[b].cache_slots[: len(prefix.cache_slots)])
            )
        if fresh and self.kept:
            written = np.zeros(cache.slots, bool)
            written[
                np.concatenate([*(lanes[b].cache_slots for b in fresh), *(t for _, t in after)])
            ] = 1
            self.kept = deque(
                (s for s in self.kept if not written[s.cache_slots].any()), PREFIXES_KEPT
            )
        cache.copy(before)
        yield lanes
        cache.copy(after)
        self.kept.extend(
            prefix for prefix in new.values() if len(prefix.cache_slots) >= LEAST_SHARED
        )
