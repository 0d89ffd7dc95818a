"""What the samplers share whose model never looks past the block that it is writing."""

from collections.abc import Iterator, Sequence

import numpy as np

from dlmengine.backbones import Spec
from dlmengine.samplers.policy import Move, Policy, Rules
from dlmengine.sampling import Sampling


def origin(ids: Sequence[int], spec: Spec, rules: Rules) -> int:
    """A position at which a block begins."""
    return ids.index(spec.mask_id) if rules.blocks_from == "prompt" else 0


class Blockwise(Policy):
    """A finished block's keys and values are final, so caching them is exact. They are computed
    in the next block's first pass, which saves a pass for each block."""

    def __init__(
        self, ids: Sequence[int], seed: int, sampling: Sampling, spec: Spec, rules: Rules
    ) -> None:
        extra = [spec.mask_id] * self.overhang(ids, sampling, spec, rules)
        super().__init__([*ids, *extra], seed, sampling, spec, rules)
        self.generated = self.was_masked & (np.arange(len(self.canvas)) < len(ids))
        self.size, self.origin = sampling.block or 1, origin(ids, spec, rules)
        self.ticks, self.cached = len(self.masks), 0
        # Only the last run of masks can end the text.
        self.tail = int(np.flatnonzero(~self.was_masked).max(initial=-1)) + 1

    @classmethod
    def overhang(cls, ids: Sequence[int], sampling: Sampling, spec: Spec, rules: Rules) -> int:
        if not rules.fills_last_block or ids[-1] != spec.mask_id:
            return 0
        missing = (origin(ids, spec, rules) - len(ids)) % (sampling.block or 1)
        return min(missing, spec.max_length - len(ids))

    def reach(self, move: Move) -> np.ndarray | None:
        if move.window is not None and move.window[0] >= max(self.cached, 1):
            return None  # the pass holds only the block that is being written
        return np.minimum(self.block_of(np.arange(move.visible)) + self.size, move.visible)

    def block_of(self, positions: np.ndarray) -> np.ndarray:
        """Where the block of each begins."""
        return positions - (positions - self.origin) % self.size

    def blocks(self) -> Iterator[tuple[np.ndarray, int]]:
        """Each block's masks and its end, up to the first block that has an end token."""
        starts = self.block_of(self.masks)
        for at in np.split(self.masks, np.flatnonzero(np.diff(starts)) + 1):
            yield at, min(int(self.block_of(at[0])) + self.size, len(self.canvas))
            written = self.canvas[max(at[0], self.tail) : at[-1] + 1].tolist()
            if ends := [token for token in written if token in self.spec.end_ids]:
                self.canvas[at[-1] + 1 :] = ends[0]
                return

    def window(self, final: int, end: int) -> tuple[int, int] | None:
        """That of the next pass, after which the first `final` positions are in the cache."""
        start, self.cached = self.cached, final
        return (start, end) if self.uses_cache else None
