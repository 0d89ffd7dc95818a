"""The goals for an H100, in bfloat16 with random weights at full size. Nothing is downloaded."""

from dataclasses import replace

import pytest
import torch
from turns import in_turn, random_states, whole_runs

from dlmengine.bench import hooks
from dlmengine.bench.timing import now
from dlmengine.bench.workload import Workload
from dlmengine.runtime.capture import Capturer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

STEER = list(hooks.ATTRIBUTES)
# Each call of a turn has states of its own, so that large ones are not left in the L2 cache.
CALLS = 32


def gpu_edits_in_turn(edits, source, graphs):
    """Replay gives the device's time alone. Eager calls add the host's, as a hook's would."""
    states = source.expand(CALLS, *source.shape).clone()
    each = states.unbind()

    def turn(edit):
        def calls():
            for x in each:
                edit(x)

        run = Capturer(source.device)(calls) if graphs else calls

        def mean_call(number):
            states.copy_(source)
            started = now(source.device)
            run()
            return (now(source.device) - started) / CALLS

        return mean_call

    return in_turn({name: turn(edit) for name, edit in edits.items()})


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("density", [0.5, 0.02])
def test_gpu_op_against_columns(case, density, graphs):
    pack = hooks.random_pack(4096, [0], density=density)
    x = random_states(70, 4096, torch.bfloat16, "cuda")
    columns = hooks.ColumnsHook(pack, STEER, 0, x.device, x.dtype)
    hooks.check_edit("columns", columns, pack, STEER, 0, x, x.dtype)
    edits = {"op": hooks.op_edit(pack, STEER, 0, x.device), "columns": columns}
    label = f"70 × 4096, {density:.0%} active, {'graphs' if graphs else 'eager'}"
    case.time(label, gpu_edits_in_turn(edits, x, graphs), rounds=20)
    case.figure("op", case.median("op") * 1e6, " µs")
    case.ratio("columns", "op", at_least=5)


@pytest.mark.parametrize(
    ("gate", "density", "goal"), [("linear", 0.5, 1.5), ("relu", 0.5, 5), ("relu", 0.02, 5)]
)
def test_gpu_op_against_memory(case, gate, density, goal):
    pack = replace(hooks.random_pack(768, [0], density=density), gate=gate)
    x = random_states(16_384, 768, torch.bfloat16, "cuda")
    edits = {"op": hooks.op_edit(pack, STEER, 0, x.device), "read and write": torch.Tensor.neg_}
    label = f"16384 × 768, {gate}" + (f", {density:.0%} active" if gate == "relu" else "")
    case.time(label, gpu_edits_in_turn(edits, x, graphs=True), rounds=20)
    case.figure("op", case.median("op") * 1e6, " µs")
    case.ratio("op", "read and write", at_most=goal)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("family", ["mdlm", "sedd", "llada", "dream"])
def test_gpu_steering_overhead(case, family, graphs):
    """One sample at the paper's settings (Table 20)."""
    setup = case.random_model(family, device="cuda", graphs=graphs)
    work = Workload(setup, **case.size({}, {"length": 8, "steps": 8}))
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    label = f"{setup.label}: {work.sampling.length} tokens, {work.steps} steps, "
    case.time(label + ("graphs" if graphs else "eager"), whole_runs(methods), 6 if graphs else 3)
    case.ratio("fused", "unsteered", at_most=1.01)
    goal = 1.5 if family == "mdlm" and graphs else None
    case.figure("fused", case.median("fused"), " s", at_most=goal)
    if not graphs:
        case.figure("op's share", 100 * work.op_time().share, "%")
