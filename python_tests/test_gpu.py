"""The CUDA kernel and CUDA graphs. Nothing here downloads."""

import pytest
import torch
from safetensors.torch import load_file
from support import DATA, MODELS, PAPER_MODELS, SETTINGS, OpCase, mixed_requests, random_pack
from torch.testing import assert_close

from dlmengine import Engine, Steering
from dlmengine.errors import NumericError
from dlmengine.steering import op

pytestmark = pytest.mark.gpu
needs_nvcc = pytest.mark.skipif(not op.extension.cuda_archs, reason="was built without nvcc")
each_dtype = pytest.mark.parametrize("dtype", op.DTYPES.values(), ids=op.DTYPES)
PACK = random_pack()

# Between them these reach every kernel, with and without clusters (csrc/steer/cuda/geometry.h).
CASES = {
    "few wide tokens": {"shape": (1, 70, 4096), "selected": 120},
    "one long row": {"shape": (1, 1024, 768), "selected": 120},
    "many rows": {"shape": (16, 1024, 768), "selected": 120},
    "linear": {"shape": (3, 200, 768), "selected": 120, "gate": "linear"},
    "odd width": {"shape": (3, 37, 333)},
    "odd width, linear": {"shape": (3, 37, 333), "gate": "linear"},
    "activations given": {"shape": (2, 70, 1024), "gate": "native", "scaled": True},
    "3,000 features": {"shape": (1, 70, 1024), "selected": 3000, "attributes": 1},
    "8,000 features": {"shape": (2, 9, 1024), "selected": 8000, "attributes": 1},
}


@needs_nvcc
@each_dtype
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_equals_the_whole_dictionary_edit(name, masked, dtype):
    case = OpCase(dtype=dtype, masked=masked, **CASES[name])
    result = case.run("cuda")
    case.check(result)
    assert torch.equal(case.run("cuda"), result)


@needs_nvcc
@each_dtype
def test_an_unaligned_view_and_an_unsteered_row(dtype):
    case = OpCase((2, 40, 768), dtype)
    case.row[:], case.alpha[1] = torch.tensor([0, 1]), 0
    frame = torch.full((2, 42, 771), 7, dtype=dtype, device="cuda")
    inside = frame[:, 1:-1, 1:-2].copy_(case.x)
    op.steer_(inside, *(a.to("cuda") if torch.is_tensor(a) else a for a in case.arguments))
    case.check(inside.cpu())
    assert torch.equal(inside[1].cpu(), case.x[1])
    inside.fill_(7)
    assert (frame == 7).all()


def test_runs_on_the_current_stream():
    steering, x = Steering(PACK, "sports"), torch.randn(2, 9, 32)
    expected = steering(x.clone(), 1)
    steering.to("cuda")
    source, hidden, side = x.to("cuda"), torch.zeros_like(x, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # A launch on any other stream would run during this wait, and be overwritten.
        torch.cuda._sleep(100_000_000)
        steering(hidden.copy_(source), 1)
    side.synchronize()
    assert_close(hidden.cpu(), expected)


def test_a_hosts_own_graph_follows_new_strengths_and_steps():
    on_cpu, on_gpu = (Steering(PACK, steps=2, schedule=[1, -2]).to(at) for at in ("cpu", "cuda"))
    x, graph = torch.randn(2, 9, 32), torch.cuda.CUDAGraph()
    hidden = x.to("cuda", copy=True)
    with torch.cuda.graph(graph):
        on_gpu(hidden, 1)
    for steer, step in (({"sports": 5}, 0), ({"formal": 1}, 1), ({"sports": 0}, 0), (None, 1)):
        for steering in (on_cpu, on_gpu):
            steering.update(steer)
            steering.set_step(step)
        hidden.copy_(x)
        graph.replay()
        assert_close(hidden.cpu(), on_cpu(x.clone(), 1))


@pytest.mark.parametrize("family", PAPER_MODELS)
def test_logits_match_the_oracle(family):
    expected = load_file(DATA / family / "expected.safetensors")
    engine = Engine.load(DATA / family, device="cuda", dtype="float32")
    logits = engine.logits(expected["input_ids"], sigma=expected.get("sigma")).cpu()
    atol, rtol = (5e-5, 5e-5) if "sigma" in expected else (5e-4, 0)
    assert_close(logits, expected["logits"], atol=atol, rtol=rtol)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("family", "settings"), SETTINGS, ids=str)
def test_float32_gives_the_cpus_tokens(tiny_with_tokenizer, tiny_engine, family, settings, graphs):
    engine = Engine.load(tiny_with_tokenizer[family], PACK, "cuda", "float32", graphs=graphs)
    expected = tiny_engine(family).generate(mixed_requests(), pack=PACK, **settings)
    assert engine.generate(mixed_requests(), **settings) == expected


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_strength_5_then_0_then_none(tiny, family, graphs):
    engine = Engine.load(tiny[family], PACK, graphs=graphs)
    assert (engine.device.type, engine.dtype) == ("cuda", torch.bfloat16)
    strong, zero, plain, again = (
        engine.generate([5, 9], steer=steer, length=12, steps=12, seed=0)[0].tokens
        for steer in ({"sports": 5}, {"sports": 0}, None, {"sports": 5})
    )
    assert again == strong != zero == plain
    assert not graphs or len(engine.runner.idle_graphs[0].recordings) == 2  # steered, and not


@pytest.mark.parametrize("graphs", [False, True])
def test_an_overflow_is_an_error(tiny, graphs):
    engine = Engine.load(tiny["llada"], PACK, "cuda", "float16", graphs=graphs)
    with pytest.raises(NumericError):
        engine.generate([5], steer={"sports": 1e6}, length=4, steps=4)
