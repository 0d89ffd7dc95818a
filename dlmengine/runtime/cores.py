"""Sharing the CPU's cores with other programs.

A parallel op waits for its slowest thread, so with more threads than free cores a pass is slower
than on one. Linux says how long each thread has waited for a core, and a pass then uses fewer.
"""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import psutil
import torch

SECONDS_BETWEEN_LOOKS = 0.1  # Linux counts idle time in hundredths
LONGEST_LOOK = 5.0  # after a longer pause, what happened meanwhile says little
SLACK = 0.3  # of a core
TASKS = Path("/proc/self/task")

# Unlike `torch.set_num_threads`, OpenMP's own setting belongs to the calling thread alone.
_set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)  # noqa: SLF001


class Usage(NamedTuple):
    """Running totals, in seconds."""

    clock: float
    waited: float  # by this process's threads, for a core
    idle: float  # the cores that it may use


def usage() -> Usage:
    waited = 0
    for task in os.listdir(TASKS):
        with suppress(OSError):  # it may have ended
            waited += int((TASKS / task / "schedstat").read_bytes().split()[1])
    own, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    if max(own) < len(times):  # some containers list only their own, under other numbers
        times = [times[core] for core in own]
    idle = sum(core.idle + core.iowait for core in times)
    return Usage(time.monotonic(), waited / 1e9, idle)


class Cores:
    """How many of torch's threads to leave out. There is one for the process."""

    def __init__(self) -> None:
        self.spared, self._last, self._lock = 0, Usage(-math.inf, 0, 0), Lock()

    def threads(self, most: int) -> int:
        with self._lock:
            if time.monotonic() - self._last.clock >= SECONDS_BETWEEN_LOOKS:
                self.look(usage(), most)
            return max(most - self.spared, 1)

    def look(self, now: Usage, most: int) -> None:
        seconds, waited, idle = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        if seconds <= LONGEST_LOOK:
            short = math.ceil((max(waited, 0) - idle) / seconds - SLACK)
            self.spared = min(max(self.spared + short, 0), most - 1)


_cores = Cores()
_can_share = _set_threads is not None and Path("/proc/self/schedstat").exists()


@contextmanager
def free_cores(device: torch.device) -> Iterator[None]:
    """Within it, this thread's ops use only as many threads as have a core to run on."""
    most = torch.get_num_threads()
    if most == 1 or device.type != "cpu" or not _can_share:
        yield
        return
    assert _set_threads is not None
    _set_threads(_cores.threads(most))
    try:
        yield
    finally:
        _set_threads(most)
