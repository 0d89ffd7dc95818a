"""The compiled op against the whole-dictionary edit, on every path that this CPU has."""

import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import OpCase

from dlmengine.errors import BuildError
from dlmengine.steering import op
from dlmengine.steering.reference import steer_reference

CPU = torch.device("cpu")
each_dtype = pytest.mark.parametrize("dtype", op.DTYPES.values(), ids=op.DTYPES)

LAYOUTS = {
    "contiguous": lambda x: x,
    "sliced": lambda x: torch.nn.functional.pad(x, (1, 2, 1, 1))[:, 1:-1, 1:-2],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "length first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.fixture(params=op.extension.cpu_kernels())
def kernel(request):
    before = op.extension.cpu_kernel()
    op.extension.use_cpu_kernel(request.param)
    yield
    op.extension.use_cpu_kernel(before)


def bits(x):
    return x.contiguous().view(torch.uint8)


@each_dtype
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(
        st.integers(1, 4),
        st.sampled_from([1, 3, 4, 5, 16, 32, 33, 69]),
        st.sampled_from([1, 3, 8, 17, 48, 67, 128, 133, 257, 1024, 1043]),
    ),
    selected=st.integers(1, 30),
    attributes=st.integers(1, 4),
    gate=st.sampled_from(["relu", "relu", "linear", "native"]),
    masked=st.booleans(),
    scaled=st.booleans(),
    layout=st.sampled_from(list(LAYOUTS)),
    seed=st.integers(0, 10**6),
)
def test_equals_the_whole_dictionary_edit(
    kernel, dtype, shape, selected, attributes, gate, masked, scaled, layout, seed
):
    case = OpCase(shape, dtype, selected, attributes, gate, masked, scaled, seed)
    x = LAYOUTS[layout](case.x.clone())
    op.steer_(x, *case.arguments)
    case.check(x)
    case.check(steer_reference(case.x, *case.arguments))


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_change_no_bit(kernel, threads):
    case = OpCase((3, 131, 768), selected=120, masked=True)
    results, before = [], torch.get_num_threads()
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            results.append(case.run())
    finally:
        torch.set_num_threads(before)
    case.check(results[1])
    assert torch.equal(*results)


@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
def test_tokens_end_to_end_get_the_bits_of_their_padded_rows(kernel, gate):
    case = OpCase((6, 41, 37), gate=gate, masked=True, scaled=True)
    case.row[:] = torch.tensor([0, 0, 0, -1, 1, 1])
    case.step[:] = torch.tensor([2, 2, 1, 0, 1, 1])
    is_real = torch.arange(41) < torch.tensor([1, 41, 3, 5, 34, 2])[:, None]
    expected, lane = case.run()[is_real], is_real.nonzero()[:, 0]
    case.row, case.step = case.row[lane], case.step[lane]
    for name in ("x", "mask", "h", "scale"):
        if (padded := getattr(case, name)) is not None:
            setattr(case, name, padded[is_real][:, None])
    assert torch.equal(case.run()[:, 0], expected) and not torch.equal(case.x[:, 0], expected)


@each_dtype
@pytest.mark.parametrize("gate", ["relu", "linear"])
def test_unsteered_rows_and_masked_tokens_keep_their_bits(kernel, dtype, gate):
    case = OpCase((6, 9, 40), dtype, gate=gate, masked=True)
    case.x[..., :4] = torch.tensor([-0.0, torch.inf, torch.nan, 1e-40])
    case.alpha[1] = 0
    case.row[:] = torch.tensor([1, -1, len(case.alpha), 0, 0, 0])
    case.step[:] = torch.tensor([0, 0, 0, -1, case.alpha.shape[1], 0])
    after = case.run()
    assert torch.equal(bits(after[:5]), bits(case.x[:5]))
    assert torch.equal(bits(after[5][~case.mask[5]]), bits(case.x[5][~case.mask[5]]))
    assert not torch.equal(bits(after[5]), bits(case.x[5]))


@each_dtype
def test_writes_nothing_outside_a_view(kernel, dtype):
    case = OpCase((2, 7, 37), dtype)
    frame = torch.full((2, 9, 45), 7, dtype=dtype)
    inside = frame[:, 1:-1, 3:40].copy_(case.x)
    op.steer_(inside, *case.arguments)
    case.check(inside)
    inside.fill_(7)
    assert (frame == 7).all()


def test_reads_every_input_through_its_strides(kernel):
    case = OpCase((3, 6, 20), gate="native", masked=True, scaled=True)
    for name in ("alpha", "row", "step", "mask", "h", "scale"):
        setattr(case, name, getattr(case, name).repeat_interleave(2, -1)[..., ::2])
    case.check(case.run())


def test_a_broken_token_spoils_only_itself(kernel):
    case = OpCase((1, 8, 32))
    healthy = case.run()
    case.x[0, 2, 5] = torch.nan
    after, others = case.run(), torch.arange(8) != 2
    assert after[0, 2].isnan().any()
    assert torch.equal(after[0, others], healthy[0, others])


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8)])
def test_takes_empty_states(shape):
    assert OpCase(shape).run().shape == shape


@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
def test_opcheck(gate):
    case = OpCase((2, 5, 16), gate=gate, masked=True, scaled=gate == "native")
    results = torch.library.opcheck(op.steer_, (case.x, *case.arguments))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda t: t.double(), "x must be float32, bfloat16 or float16"),
        ("x", lambda t: t[0], "x must have shape"),
        ("x", lambda t: t[:1].expand_as(t), "x overlaps itself"),
        ("alpha", lambda t: t[:, :, :1], "layer 1 is not among"),
        ("alpha", lambda t: t.half(), "alpha must be"),
        ("row", lambda t: t[:1], r"row must have shape \[2\]"),
        ("step", lambda t: t.int(), "step must be"),
        ("delta", lambda t: t[:1], "delta must have shape"),
        ("w_enc", lambda t: t[:, 1:], "w_enc must have shape"),
        ("w_dec", lambda t: t.T.contiguous().T, "w_dec must be contiguous"),
        ("mask", lambda t: t.long(), "mask must be"),
        ("h", lambda t: t[..., 1:], "h must have shape"),
        ("scale", lambda t: t[:, 1:], "scale must have shape"),
    ],
)
def test_names_a_bad_argument(name, spoil, message):
    case = OpCase((2, 5, 16), gate="native", masked=True, scaled=True)
    setattr(case, name, spoil(getattr(case, name)))
    with pytest.raises(RuntimeError, match=message):
        op.steer_(case.x, *case.arguments)


@each_dtype
def test_the_self_check_passes_this_kernel_and_catches_a_wrong_one(kernel, dtype, monkeypatch):
    op.check_kernel(CPU, dtype)
    right = op.steer_
    monkeypatch.setattr(op, "steer_", lambda *a: right(*a[:9], False, *a[10:]))  # never clamps
    with pytest.raises(BuildError, match="disagrees with the reference"):
        op.check_kernel(CPU, dtype)


def test_a_missing_extension_says_how_to_build_it():
    code = "import sys; sys.modules['dlmengine._C'] = None; from dlmengine import Steering"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "BuildError" in result.stderr and "make install" in result.stderr
