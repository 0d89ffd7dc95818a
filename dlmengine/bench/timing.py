"""Clocks, the order of methods in a round, and ratios of their times with an interval."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

CONFIDENCE = 0.95


class Ratio(NamedTuple):
    median: float
    low: float
    high: float
    confidence: float  # of the interval; fewer than six rounds cannot reach 95%


def now(device: torch.device) -> float:
    """The time, once the device has finished all that it was given."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def turn_order(names: Iterable[str], number: int) -> list[str]:
    """Rotated and mirrored, so that no method always runs first or always follows the same one."""
    order = list(names)
    first = number // 2 % max(len(order), 1)
    order = order[first:] + order[:first]
    return order[::-1] if number % 2 else order


def ratio(times: Sequence[float], against: Sequence[float]) -> Ratio:
    """The median of each round's ratio, in which the machine's slow drift cancels.

    The interval is the sign test's, so it assumes nothing about the shape of the noise.
    """
    ratios = sorted(a / b for a, b in zip(times, against, strict=True))
    rounds = len(ratios)

    def coverage(dropped: int) -> float:
        return 1 - 2 * sum(math.comb(rounds, k) for k in range(dropped + 1)) / 2**rounds

    dropped = 0
    while coverage(dropped + 1) >= CONFIDENCE:
        dropped += 1
    median = statistics.median(ratios)
    return Ratio(median, ratios[dropped], ratios[-1 - dropped], coverage(dropped))
