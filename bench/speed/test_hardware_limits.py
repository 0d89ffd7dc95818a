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

from dlmengine import Engine
from dlmengine.bench import hooks
from dlmengine.bench.setup import steered_layers
from dlmengine.bench.workload import SEED, Workload
from dlmengine.layers.linear import Linear

CPU, STEER = torch.device("cpu"), list(hooks.ATTRIBUTES)


class Limits:
    """Each measure is the seconds for 1e9 operations or bytes, on as many threads as torch has."""

    def __init__(self, library, pool, size):
        self.library, self.pool = library, pool
        for function in (library.multiply_add, library.multiply_bytes, library.read_all):
            function.restype = ctypes.c_double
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

    def integers(self):
        return self._seconds(lambda _: self.library.multiply_bytes(ctypes.c_int64(20_000_000)))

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


def test_int8_against_the_integer_peak(case, limits):
    """All of `generate` for a prompt of 128 tokens, against the work in its linear maps alone."""
    if case.is_smoke or not limits.library.multiply_bytes(ctypes.c_int64(1)):
        pytest.skip("needs AVX-512 VNNI, and downloads 3.4 GB")
    engine = Engine.load("HuggingFaceTB/SmolLM2-1.7B-Instruct", device="cpu", weights="int8")
    spec, operations = engine.model.spec, []
    engine.pack = hooks.random_pack(spec.width, steered_layers(engine.recipe, spec.depth))

    def play(number):
        prompt, started = torch.randint(100, 10_000, [128]).tolist(), time.perf_counter()
        engine.generate(prompt, steer=STEER, length=1)
        return {"work": time.perf_counter() - started, "peak": limits.integers()}

    def count(linear, inputs, output):
        operations.append(2 * inputs[0].numel() * linear.weight.rows)

    linears = [m for m in engine.model.modules() if isinstance(m, Linear)]
    handles = [linear.register_forward_hook(count) for linear in linears]
    play(0)
    for handle in handles:
        handle.remove()
    case.time("SmolLM2-1.7B: 1 × 128", play, rounds=7)
    peak = 1 / min(case.record["seconds"]["peak"])
    case.figure("peak", peak, " GOP/s")
    case.figure(
        "reached", 100 * sum(operations) / 1e9 / case.median("work") / peak, "%", at_least=40
    )
