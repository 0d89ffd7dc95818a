"""This CPU's multiply-add peak and memory bandwidth, and how near the op and a step come."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from turns import edits_in_turn, random_states

from dlmengine.bench import hooks
from dlmengine.bench.workload import SEED, Workload
from dlmengine.layers.linear import Linear

CPU, STEER = torch.device("cpu"), list(hooks.ATTRIBUTES)


class Limits:
    """Each measure is the seconds for 1e9 operations or bytes, on as many threads as torch has."""

    def __init__(self, library, pool, size):
        self.library, self.pool = library, pool
        library.multiply_add.restype = library.read_all.restype = ctypes.c_double
        # torch aligns each tensor for the widest vectors.
        threads = torch.get_num_threads()
        self.parts = [torch.ones(size // 4 // threads) for _ in range(threads)]

    def measure(self):
        def multiply_add(part):
            return self.library.multiply_add(ctypes.c_int64(20_000_000))

        def read_all(part):
            address = ctypes.c_void_p(part.data_ptr())
            return self.library.read_all(address, ctypes.c_int64(part.nbytes))

        return {"GFLOP": self._seconds(multiply_add), "GB": self._seconds(read_all)}

    def _seconds(self, work):
        time.sleep(0.02)  # torch's threads spin for a while after their last job
        started = time.perf_counter()
        amount = sum(self.pool.map(work, self.parts))
        return (time.perf_counter() - started) / amount * 1e9


@pytest.fixture(scope="module")
def limits(tmp_path_factory, pytestconfig):
    size = 1 << (20 if pytestconfig.getoption("smoke") else 30)  # 1 GB is far beyond any cache
    built, source = tmp_path_factory.mktemp("peak") / "peak.so", Path(__file__).with_name("peak.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        yield Limits(ctypes.CDLL(str(built)), pool, size)


def against_limits(case, limits, label, play, operations=0, moved=0):
    """A limit is the best seen in any round, and the work's own time is its median."""
    case.time(label, lambda number: limits.measure() | play(number), rounds=5)
    for unit, amount, limit in (("GFLOP", operations, "peak"), ("GB", moved, "bandwidth")):
        if amount:
            rate, best = amount / 1e9 / case.median("work"), 1 / min(case.record["seconds"][unit])
            case.figure(limit, best, f" {unit}/s")
            case.figure(f"reached of {limit}", 100 * rate / best, "%")


@pytest.mark.parametrize(("tokens", "width"), [(32, 768), (128, 768), (1024, 768), (1024, 4096)])
def test_op_against_peak(case, limits, tokens, width):
    """Every feature is active, so the op skips nothing and its operations can be counted."""
    pack = hooks.random_pack(width, [0], density=1)
    lowered = int((hooks.shifts(pack, STEER, 0) < 0).sum())
    play = edits_in_turn({"work": hooks.op_edit(pack, STEER, 0, CPU)}, random_states(tokens, width))
    operations = 2 * 2 * tokens * width * lowered  # to encode, and to decode
    against_limits(case, limits, f"{tokens} × {width}, all active", play, operations)


def test_op_against_bandwidth(case, limits):
    """The linear gate is one read and one write. The limit is for reading, so it can be passed."""
    pack = replace(hooks.random_pack(768, [0]), gate="linear")
    x = random_states(case.size(131_072, 1024), 768)
    play = edits_in_turn({"work": hooks.op_edit(pack, STEER, 0, CPU)}, x)
    against_limits(case, limits, f"{x.shape[1]} × 768, linear gate", play, moved=2 * x.nbytes)


@pytest.mark.parametrize(("rows", "length"), [(1, 8), (1, 32), (1, 128), (8, 128)])
def test_step_against_limits(case, limits, rows, length):
    """All of a steered step's time, against the work in its linear maps alone."""
    length = case.size(length, 8)
    work = Workload(case.random_model("mdlm"), rows, length=length, steps=length)
    method, counts = work.method("fused"), {"operations": 0, "moved": 0}

    def second_step(before=lambda: None):
        run = method.start(SEED)
        next(run)
        before()
        started = time.perf_counter()
        next(run)
        return {"work": time.perf_counter() - started}

    def count(linear, inputs, output):
        per_output = inputs[0].shape[-1] * (2 if getattr(linear.weight, "gated", 0) else 1)
        counts["operations"] += 2 * per_output * output.numel()
        counts["moved"] += per_output * output.shape[-1] * output.element_size()

    linears, handles = [m for m in work.engine.model.modules() if isinstance(m, Linear)], []
    second_step(lambda: handles.extend(m.register_forward_hook(count) for m in linears))
    for handle in handles:
        handle.remove()
    label = f"{work.setup.label}: {rows} × {length}"
    against_limits(case, limits, label, lambda number: second_step(), **counts)
