"""Prompts that start alike compute that start once. Only an exact cache allows it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dlmengine.layers.cache import KVCache
from dlmengine.runtime.lanes import Lane

LEAST_SHARED = 8  # tokens; fewer are not worth the copy
STARTS_KEPT = 64


class Start(NamedTuple):
    """The first tokens of a lane: those whose keys and values no later pass changes."""

    alpha: bytes
    tokens: np.ndarray  # [3, n]: each one's id, its reach, and whether it is steered
    places: np.ndarray

    @classmethod
    def of(cls, lane: Lane, alpha: bytes) -> "Start":
        assert lane.reach is not None
        count = int(lane.reach.searchsorted(lane.read.min(), "right"))
        tokens = np.stack(np.broadcast_arrays(lane.ids, lane.reach, lane.steered))
        return cls(alpha, tokens[:, :count], lane.places[:count])

    def shared_with(self, other: "Start") -> int:
        """How many tokens see nothing in which the two differ."""
        if self.alpha != other.alpha:
            return 0
        count = min(len(self.places), len(other.places))
        differs = (self.tokens[:, :count] != other.tokens[:, :count]).any(0)
        alike = int(differs.argmax()) if differs.any() else count
        return int(self.tokens[1].searchsorted(alike, "right"))


class Starts:
    """A start outlives its row, until another row writes to its places."""

    def __init__(self) -> None:
        self.kept: deque[Start] = deque(maxlen=STARTS_KEPT)

    @contextmanager
    def shared(
        self, lanes: Sequence[Lane], alphas: Sequence[bytes | None], cache: KVCache
    ) -> Iterator[list[Lane]]:
        """The lanes of a pass, less what is known. A lane with no α computes all its own."""
        lanes, fresh = list(lanes), [b for b, lane in enumerate(lanes) if lane.window[0] == 0]
        new = {b: Start.of(lanes[b], a) for b in fresh if (a := alphas[b]) is not None}
        before, after, in_pass = [], [], list[Start]()
        for b, start in new.items():
            lane, known = lanes[b], [*self.kept, *in_pass]
            counts = [start.shared_with(other) for other in known]
            if (count := max(counts, default=0)) >= LEAST_SHARED:
                best = counts.index(count)
                source, places = known[best].places[:count], lane.places
                if best < len(self.kept):
                    before.append((source, places[:count]))
                else:
                    # Each layer writes its keys before it reads any, so those of this pass serve.
                    after.append((source, places[:count]))
                    places = np.concatenate([source, places[count:]])
                lanes[b] = lane._replace(window=lane.window[count:], places=places)
            in_pass.append(start._replace(places=lanes[b].places[: len(start.places)]))
        if fresh and self.kept:
            written = np.zeros(cache.places, bool)
            written[np.concatenate([*(lanes[b].places for b in fresh), *(t for _, t in after)])] = 1
            self.kept = deque((s for s in self.kept if not written[s.places].any()), STARTS_KEPT)
        cache.copy(before)
        yield lanes
        cache.copy(after)
        self.kept.extend(start for start in new.values() if len(start.places) >= LEAST_SHARED)
