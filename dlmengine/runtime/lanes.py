"""A lane: one sequence of one pass, on the host."""

from typing import NamedTuple

import numpy as np


class Lane(NamedTuple):
    ids: np.ndarray  # all that it attends to
    window: np.ndarray  # the positions that this pass computes
    read: np.ndarray
    steered: np.ndarray | bool
    cache_slots: np.ndarray
    row: int  # in the α table
    step: int
    time: float
    reach: np.ndarray | None = None  # how many keys each position sees; None is all
    feedback: np.ndarray | None = None  # for the positions that are read
