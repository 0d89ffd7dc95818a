"""Keys and values that outlive their pass."""

import math
from collections.abc import Sequence

import numpy as np
import torch


class KVCache:
    """A pool with one slot for each token, so that rows of any lengths fill it with no waste.

    `shapes` has each layer's key heads and their size. Keys are stored rotated.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        slots: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.slots = slots
        # Not zeroed, so that a CPU gives pages only to the slots that come to be written.
        self._pools = [torch.empty(2, slots, *s, device=device, dtype=dtype) for s in shapes]
        self.layers = [pool.unbind() for pool in self._pools]
        for pool in self._pools:
            pool[:, 0] = 0  # the spare slot, which may be read first

    def copy(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """From the first slots of each pair to the second. All are read before any is written."""
        if pairs:
            both = np.concatenate([np.stack(pair) for pair in pairs], 1)
            sources, targets = torch.from_numpy(both).to(self._pools[0].device)
            for pool in self._pools:
                pool.index_copy_(1, targets, pool.index_select(1, sources))

    @staticmethod
    def bytes_per_token(shapes: Sequence[tuple[int, int]], dtype: torch.dtype) -> int:
        return 2 * sum(map(math.prod, shapes)) * dtype.itemsize
