"""The op alone on the CPU, with random states and features, against the same edit in torch."""

import pytest
import torch
from turns import edits_in_turn, random_states

from dlmengine.bench import hooks
from dlmengine.steering.op import DTYPES, extension

CPU, STEER = torch.device("cpu"), list(hooks.ATTRIBUTES)
# MDLM's and LLaDA's dictionaries, by width.
FEATURES = {768: 12_288, 4096: 16_384}
GOALS = {32: 1.5, 128: 1.3, 1024: 1.1}


def checked(hook, pack, x, **more):
    """Products stay float32 for all states, as many CPUs are far slower in 16 bits."""
    edit = hook(pack, STEER, 0, CPU, torch.float32, **more)
    hooks.check_edit(hook.__name__, edit, pack, STEER, 0, x, torch.float32)
    return edit


def against_columns(case, label, pack, x, **goal):
    edits = {"op": hooks.op_edit(pack, STEER, 0, CPU)}
    edits["columns"] = checked(hooks.ColumnsHook, pack, x)
    case.time(label, edits_in_turn(edits, x), rounds=12)
    case.figure("op", case.median("op") * 1e6, " µs")
    case.ratio("columns", "op", **goal)


@pytest.mark.parametrize("tokens", GOALS)
@pytest.mark.parametrize("width", FEATURES)
def test_op_against_dictionary(case, width, tokens):
    pack, x = hooks.random_pack(width, [0]), random_states(tokens, width)
    edits = {"op": hooks.op_edit(pack, STEER, 0, CPU)}
    features = case.size(FEATURES[width], 256)
    edits["dictionary"] = checked(hooks.DictionaryHook, pack, x, features=features)
    # The check has warmed both.
    case.time(f"{tokens} × {width}, 50% active", edits_in_turn(edits, x), rounds=3, warm_up=False)
    case.figure("dictionary", case.median("dictionary") * 1e3, " ms")
    case.ratio("dictionary", "op", at_least=100)


@pytest.mark.parametrize("tokens", GOALS)
@pytest.mark.parametrize("width", FEATURES)
@pytest.mark.parametrize("density", [0.5, 0.02])
def test_op_against_columns(case, density, width, tokens):
    pack, x = hooks.random_pack(width, [0], density=density), random_states(tokens, width)
    label = f"{tokens} × {width}, {density:.0%} active"
    against_columns(case, label, pack, x, at_least=GOALS[tokens])


@pytest.mark.parametrize("selected", [12, 40, 480, 1920])
def test_op_by_feature_count(case, selected):
    label = f"128 × 768, 50% active, {selected} selected"
    against_columns(case, label, hooks.random_pack(768, [0], selected), random_states(128, 768))


@pytest.mark.parametrize("dtype", DTYPES)
def test_op_by_dtype(case, dtype):
    x = random_states(128, 768, DTYPES[dtype])
    against_columns(case, f"128 × 768, 50% active, {dtype}", hooks.random_pack(768, [0]), x)


@pytest.mark.parametrize("kernel", extension.cpu_kernels())
def test_op_by_cpu_path(case, kernel):
    """torch keeps to its own best instructions throughout."""
    pack, x, best = hooks.random_pack(768, [0]), random_states(128, 768), extension.cpu_kernel()
    extension.use_cpu_kernel(kernel)
    try:
        against_columns(case, f"128 × 768, 50% active, {kernel}", pack, x)
    finally:
        extension.use_cpu_kernel(best)
