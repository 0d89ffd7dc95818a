"""Capturing CUDA graphs, in sets that share memory and are dropped together."""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

from dlmengine.errors import Error

Step = Callable[[], object]
NON_BLOCKING = 1  # or a capture would forbid other threads the default stream

_capturing = threading.Lock()  # torch allows one capture at a time
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_dropped: list[tuple[torch.device, torch.cuda.Stream, list[torch.cuda.CUDAGraph]]] = []


class Capturer:
    """Makes graphs that are never replayed at the same time, and write only to outside buffers.

    A graph holds the address of its capture stream's cuBLAS workspace, and destroying any graph of
    that stream frees it (pytorch#193402). So a set has a stream to itself, and no graph of it is
    destroyed until the Capturer and all of its replay functions are gone.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._bytes = 0
        self._pool = torch.cuda.graph_pool_handle()
        with _capturing:
            spare = _spare_streams[device]
            self._stream = spare.pop() if spare else private_stream(device)
        weakref.finalize(self, _drop, device, self._stream, self._graphs).atexit = False

    @property
    def bytes(self) -> int:
        """What the device's reserved memory grew by in the captures: the pool and the workspace."""
        return self._bytes

    def __call__(self, step: Step) -> Callable[[], None]:
        """Return a function that repeats `step`. It really runs once here, as a warm-up."""
        try:
            with _capturing, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                graph = self._capture(step)
        finally:
            _destroy_dropped()

        def replay() -> None:
            with torch.cuda.device(self.device):  # naming `self` keeps the whole set alive
                graph.replay()

        return replay

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        step()  # libraries set themselves up on first use, which must not happen during capture
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)  # even one that fails would take the workspace with it
        # On entry this waits for the warm-up, and gives its memory back.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        self._bytes += max(0, torch.cuda.memory_reserved() - before)
        return graph


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 streams in turn, to the host program too."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes the device's context current in this thread
        status = ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), NON_BLOCKING)
    if status:
        raise Error(f"CUDA could not create a stream on {device}: driver error {status}.")
    return torch.cuda.ExternalStream(handle.value, device)


def _drop(
    device: torch.device, stream: torch.cuda.Stream, graphs: list[torch.cuda.CUDAGraph]
) -> None:
    _dropped.append((device, stream, graphs))
    _destroy_dropped()


def _destroy_dropped() -> None:
    """The garbage collector may drop a set in mid-capture, where destroying a graph is an error."""
    while _dropped and _capturing.acquire(blocking=False):
        try:
            while _dropped:
                device, stream, graphs = _dropped.pop()
                for graph in graphs:
                    graph.reset()
                _spare_streams[device].append(stream)
        finally:
            _capturing.release()
