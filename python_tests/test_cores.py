"""Leaving cores to other programs."""

import sys

import pytest
import torch

from dlmengine.runtime import cores
from dlmengine.runtime.cores import Cores, Usage


def spared_after(most, *looks):
    """Each look is a second's waiting for a core, and the idle time beside it."""
    own, total, found = Cores(), Usage(0, 0, 0), []
    own.look(total, most)
    for waited, idle in looks:
        total = Usage(total.clock + 1, total.waited + waited, total.idle + idle)
        own.look(total, most)
        found.append(own.spared)
    return found


def test_threads_leave_while_they_wait_and_return_to_idle_cores():
    assert spared_after(2, (0.1, 0), (0.6, 0), (0, 0.1), (3, 0), (0, 0.9)) == [0, 1, 1, 1, 0]
    assert spared_after(16, (3.2, 0), (0.1, 0.2), (0, 2), (0, 40)) == [3, 3, 1, 0]
    assert spared_after(4, (0.5, 3)) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's waiting")
def test_a_pass_uses_fewer_threads_and_leaves_the_setting_as_it_was(tiny_engine, monkeypatch):
    engine, seen, before = tiny_engine("mdlm"), [], torch.get_num_threads()
    assert min(cores.usage()) >= 0
    monkeypatch.setattr(cores._cores, "threads", lambda most: most - 1)
    handle = engine.model.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    try:
        torch.set_num_threads(3)
        engine.generate(length=4, steps=2)
        assert (set(seen), torch.get_num_threads()) == ({2}, 3)
    finally:
        handle.remove()
        torch.set_num_threads(before)
