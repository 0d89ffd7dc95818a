"""Weights in 8 and 4 bits on the CPU: the product alone, and the default model."""

# torch's quantised products have no public names.
# ruff: noqa: SLF001

import statistics
import subprocess
import sys
from functools import partial

import pytest
import torch
from turns import edits_in_turn, in_turn, random_states, step_by_step, whole_runs

from dlmengine.bench.workload import Workload
from dlmengine.layers.linear import Linear
from dlmengine.layers.packed import Arena, Packed
from dlmengine.layers.product import WIDTHS, kernel_product
from dlmengine.steering.op import extension

GROUP = 32  # of torch's 4-bit weights


def torchs_own(matrix):
    """oneDNN's integer product, with no rotation, and the products that leave the inputs in
    bfloat16, which torchao's weight-only formats call. The codes change no timing."""
    rows, columns = matrix.shape
    codes, aten = torch.randint(16, matrix.shape, dtype=torch.int32), torch.ops.aten
    eight, scales = codes.to(torch.int8), torch.ones(rows).bfloat16()
    four = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    groups = torch.ones(columns // GROUP, rows, 2).bfloat16()
    prepacked, zeros = torch.ops.onednn.qlinear_prepack(eight, None), torch.zeros(rows).long()
    after = scales.float(), zeros, None, 1.0, 0, torch.float32, "none", [], ""
    return {
        "oneDNN int8": lambda x: torch.ops.onednn.qlinear_pointwise(
            x[0].to(torch.uint8), 1.0, 0, prepacked, *after
        ),
        "torch int8": lambda x: aten._weight_int8pack_mm(x[0].bfloat16(), eight, scales),
        "torch int4": lambda x: aten._weight_int4pack_mm_for_cpu(
            x[0].bfloat16(), four, GROUP, groups
        ),
    }


@pytest.mark.parametrize("tokens", [8, 128])
def test_the_product(case, tokens):
    rows, columns = case.size((12_288, 4096), (64, 64))
    matrix = random_states(rows, columns)[0]
    products = {"oneDNN": Linear(matrix, None, tuned=True)} | torchs_own(matrix)
    for name, bits in WIDTHS.items():
        given = {"weight": Packed.of([matrix], bits, Arena()), "bias": None, "gelu": None}
        for number, kernel in enumerate(extension.product_kernels()):
            products[f"{name} {kernel}"] = partial(kernel_product, **given, kernel=number)
    x = random_states(tokens, columns)
    case.time(f"{tokens} × {columns} × {rows}", edits_in_turn(products, x), rounds=3)
    for name in list(products)[1:]:
        case.ratio("oneDNN", name)


def default_model(case, weights):
    return Workload(case.default_model(weights), 1, length=case.size(28, 4))


def test_int8_against_float32(case):
    methods = {w or "float32": default_model(case, w).method("fused") for w in (None, "int8")}
    case.time("the default model, batch 1, steered", whole_runs(methods), rounds=12)
    case.figure("int8", case.size(28, 4) / case.median("int8"), " tokens/s")
    case.ratio("float32", "int8", at_least=2)


def test_steering_in_int8(case):
    work = default_model(case, "int8")
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    case.time("the default model, batch 1", step_by_step(methods), rounds=24)
    case.ratio("fused", "unsteered", at_most=1.02)
    case.figure("op's share", 100 * work.op_time().share, "%")


@pytest.mark.parametrize("weights", [None, "int8"])
def test_beside_a_busy_process(case, weights):
    method = default_model(case, weights).method("fused")

    def busy(number):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                return statistics.mean(method.run(number).seconds for _ in range(case.size(3, 1)))
            finally:
                other.kill()

    def idle(number):
        method.run(number)  # in which the threads come back
        return method.run(number).seconds

    case.time(
        f"the default model in {weights or 'float32'}", in_turn({"idle": idle, "busy": busy}), 6
    )
    case.ratio("busy", "idle", at_most=1.8)
