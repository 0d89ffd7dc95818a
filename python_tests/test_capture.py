"""Sets of CUDA graphs: against a stand-in for torch.cuda's workspaces, and on a GPU."""

from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from dlmengine.runtime import capture
from dlmengine.runtime.capture import Capturer

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """As in torch, a stream has one workspace, which the end of any of its graphs frees."""
    state = SimpleNamespace(workspaces=defaultdict(object), graphs=[], capturing=False, reserved=0)

    class Graph:
        stream = None

        def replay(self):
            assert state.workspaces.get(self.stream) is self.workspace, "illegal address"

        def reset(self):
            assert not state.capturing
            state.workspaces.pop(self.stream, None)
            self.stream = None

        __del__ = reset

    @contextmanager
    def capturing(graph, pool, stream, capture_error_mode):
        graph.stream, graph.workspace = stream, state.workspaces[stream]
        state.graphs.append((pool, stream))
        state.capturing = True
        try:
            yield
        finally:
            state.capturing = False

    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": object,
        "device": nullcontext,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
        "memory_reserved": lambda: state.reserved,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(capture, "private_stream", lambda device: object())
    monkeypatch.setattr(capture, "_spare_streams", defaultdict(list))
    return state


def idle():
    pass


def test_a_set_shares_a_pool_and_outlives_other_sets_and_its_own_failures(cuda):
    def fail():
        if cuda.capturing:
            raise MemoryError

    kept, other = Capturer(DEVICE), Capturer(DEVICE)
    replay = kept(idle)
    kept(idle)
    other(idle)
    with pytest.raises(MemoryError):
        kept(fail)
    assert cuda.graphs[0] == cuda.graphs[1]
    assert not set(cuda.graphs[0]) & set(cuda.graphs[2])
    del kept, other
    replay()
    assert len(cuda.workspaces) == 1
    del replay
    assert not cuda.workspaces


def test_a_set_dropped_during_a_capture_ends_after_it_and_its_stream_is_used_again(cuda):
    doomed = [Capturer(DEVICE)(idle)]
    replay = Capturer(DEVICE)(lambda: cuda.capturing and doomed.clear())
    assert list(cuda.workspaces) == [cuda.graphs[1][1]]
    Capturer(DEVICE)(idle)()
    assert cuda.graphs[2][1] is cuda.graphs[0][1]
    replay()


def test_bytes_counts_what_its_own_captures_reserved(cuda):
    def reserve():
        cuda.reserved += 100 * cuda.capturing

    capturer = Capturer(DEVICE)
    capturer(reserve)
    cuda.reserved += 5000
    capturer(reserve)
    assert capturer.bytes == 200


@pytest.mark.gpu
def test_a_graph_survives_forty_other_sets():
    a = torch.randn(32768, 640, device=DEVICE).half()
    out = a.new_empty(640, 640)

    def product():  # long sums are split, which needs the workspace
        out.copy_(a.T @ a)

    capturer = Capturer(DEVICE)
    replay = capturer(product)
    expected = out.clone()
    for _ in range(40):
        Capturer(DEVICE)(product)()
    torch.cuda.empty_cache()
    out.zero_()
    replay()
    assert torch.equal(out, expected)
    assert capturer.bytes >= out.nbytes
