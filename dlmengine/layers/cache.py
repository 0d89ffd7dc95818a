"""Keys and values that outlive their pass."""

import math
from collections.abc import Sequence

import torch


class KVCache:
    """A pool with one place for each token, so that rows of any lengths fill it with no waste.

    `shapes` has each layer's key heads and their size. Keys are stored rotated.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        places: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.places = places
        self.layers = [
            torch.zeros(2, places, *shape, device=device, dtype=dtype).unbind() for shape in shapes
        ]

    @staticmethod
    def bytes_per_token(shapes: Sequence[tuple[int, int]], dtype: torch.dtype) -> int:
        return 2 * sum(map(math.prod, shapes)) * dtype.itemsize
