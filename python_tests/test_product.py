"""Packed matrices, and the product's kernels against float64."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from dlmengine import _C
from dlmengine import doctor as health
from dlmengine.errors import BuildError
from dlmengine.layers import packed, product, rotation
from dlmengine.layers.packed import Arena, Packed, packed_bytes
from dlmengine.layers.product import kernel_product, plain_product, rounded

CPU = torch.device("cpu")
KERNELS = _C.product_kernels()
each_width = pytest.mark.parametrize("bits", [32, 8, 4])
each_kernel = pytest.mark.parametrize("kernel", range(len(KERNELS)), ids=KERNELS)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_matches(x, weight, bias, kernel, gelu=None):
    """Allows float32's rounding of the sum of the terms' sizes."""
    expected = plain_product(rounded(x, weight.codes.shape[2]), weight, bias, gelu)
    size = F.linear(x.double().abs(), weight.expand(torch.float64).abs())
    size += 0 if bias is None else bias.abs()
    found = kernel_product(x, weight, bias, gelu, kernel)
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= 4 * 2**-23 * size).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_each_weight_is_within_a_step_of_its_own_group(bits):
    matrix = noise(45, 96) * torch.tensor([1e-6, 1, 1e6]).repeat_interleave(32)
    matrix[3] = 0
    weight = Packed.of([matrix], bits, CPU)
    error = (weight.expand(torch.float32) - matrix).abs().view(45, 3, 32)
    step = matrix.view(45, 3, 32).abs().amax(2, keepdim=True) / (127 if bits == 8 else 8)
    # In 4 bits, the side opposite the largest weight has one code fewer.
    assert (error <= step * (0.51 if bits == 8 else 1.04)).all()
    assert error.div(step).nanmean() < 0.26
    assert weight.nbytes == packed_bytes(45, 96, bits)


@each_width
@pytest.mark.parametrize("panel", [32, 1], ids=["cpu layout", "gpu layout"])
def test_stacking_slicing_and_layout_change_no_weight(bits, panel, monkeypatch):
    matrix, x, bias = noise(101, 50).bfloat16(), noise(2, 3, 50), noise(101)
    expected = Packed.of([matrix], bits, CPU).expand(torch.float32)
    monkeypatch.setattr(packed, "PANEL", panel)
    monkeypatch.setitem(packed.ROUNDED_AT_ONCE, "cpu", 500)
    monkeypatch.setattr(product, "EXPANDED_AT_ONCE", 2000)
    weight = Packed.of(matrix.split([7, 57, 37]), bits, CPU)
    assert torch.equal(weight.expand(torch.float32), expected)
    ids = torch.tensor([[0, 100, 31], [32, 0, 64]])
    assert torch.equal(weight.lookup(ids, torch.float32), expected[ids])
    assert len(list(weight.split(2000))) > 2
    torch.testing.assert_close(plain_product(x, weight, bias, None), F.linear(x, expected, bias))


@each_width
@each_kernel
def test_awkward_sizes(bits, kernel):
    for inputs, outputs in [(1, 1), (31, 33), (32, 32), (33, 31), (100, 70), (515, 97)]:
        weight, bias = Packed.of([noise(outputs, inputs, seed=1)], bits, CPU), noise(outputs)
        for tokens in (*range(14), 385):
            assert_matches(noise(tokens, inputs), weight, bias if tokens % 2 else None, kernel)
    assert_matches(noise(2, 1030, 3).transpose(1, 2)[..., ::2], weight, bias, kernel)
    assert_matches(noise(515), weight, bias, kernel)
    several_bands_and_chunks = Packed.of([noise(600, 1570, seed=1)], bits, CPU)
    assert_matches(noise(150, 1570), several_bands_and_chunks, noise(600), kernel)


@each_width
@each_kernel
def test_outliers_zeros_and_saturation(bits, kernel):
    x, matrix = noise(12, 128), noise(40, 128, seed=1)
    x[:, 5] *= 1e4
    matrix[:, 77] *= 1e3
    x[0], x[1], x[2], x[3, 32:64], x[4], x[5] = 0, 3, -3, 0, 1e30, 1e-25
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, 2, -2, x[6].sign()
    matrix[4], matrix[4, ::32] = 1, -1.01  # in 4 bits, the highest code
    assert_matches(x, Packed.of([matrix], bits, CPU), None, kernel)


@each_width
@each_kernel
@pytest.mark.parametrize("gelu", [None, "tanh"])
def test_a_gated_product_is_two_products_multiplied(bits, kernel, gelu):
    for outputs in (1, 16, 17, 32, 75):
        x, (gate, up) = noise(13, 70), noise(2, outputs, 70, seed=1) / 8
        weight = Packed.gating(gate, up, bits, CPU)
        gates, ups = (
            kernel_product(x, Packed.of([matrix], bits, CPU), None, None, kernel)
            for matrix in (gate, up)
        )
        expected = (F.gelu(gates, approximate=gelu) if gelu else F.silu(gates)) * ups
        torch.testing.assert_close(kernel_product(x, weight, None, gelu, kernel), expected)
        plain = plain_product(rounded(x, bits), weight, None, gelu)
        torch.testing.assert_close(plain.float(), expected)


def test_an_arena_hands_out_aligned_memory_once():
    arena = Arena()
    parts = [arena.empty(n, 3, dtype=torch.bfloat16) for n in (1, 500_000, 7, 900_000, 1)]
    for number, part in enumerate(parts):
        part.fill_(number)
    assert all((part == number).all() for number, part in enumerate(parts))
    assert {part.data_ptr() % 64 for part in parts} == {0}


@each_kernel
@pytest.mark.parametrize("gelu", ["none", "tanh"])
def test_gelu_over_its_whole_range(kernel, gelu):
    before = torch.cat([torch.linspace(-15, 15, 4001), torch.tensor([-1e20, -200, 200, 1e20])])
    weight = Packed.of([torch.zeros(len(before), 1)], 8, CPU)
    found = kernel_product(torch.ones(1), weight, before, gelu, kernel)
    error = found - F.gelu(before.double(), approximate=gelu)
    assert (error.abs() <= 4 * 2**-23 * before.abs()).all()


@each_width
@each_kernel
def test_a_token_is_untouched_by_its_batchmates_even_by_nan(bits, kernel):
    x, weight = noise(23, 200), Packed.of([noise(70, 200, seed=1)], bits, CPU)
    alone = torch.stack([kernel_product(row, weight, None, "none", kernel) for row in x])
    x[0, 40], x[1, 199] = torch.nan, torch.inf
    for count in (3, 4, 5, 6, 7, 8, 23):
        together = kernel_product(x[:count], weight, None, "none", kernel)
        assert not together[:2].isfinite().any()
        assert torch.equal(together[2:], alone[2:count])


def test_threads_change_nothing():
    x, weight = noise(70, 512), Packed.of([noise(1330, 512, seed=1)], 8, CPU)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(kernel_product(x, weight, None, None))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@each_width
def test_a_weight_that_is_not_finite_shows_in_its_output(bits):
    matrix = noise(4, 64)
    matrix[1, 3], matrix[2, 40] = torch.nan, torch.inf
    found = kernel_product(noise(64), Packed.of([matrix], bits, CPU), None, None)
    assert found.isfinite().tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: noise(2, 65)}, "not packed for 65 inputs"),
        ({0: noise(2, 64).double()}, "x must be Float"),
        ({0: noise(64, 2).T}, "x must be contiguous"),
        ({0: noise(2, 0)}, "at least one input"),
        ({2: torch.zeros(1, 2, 32).bfloat16()}, "not packed"),
        ({2: None}, "not packed"),
        ({3: noise(32), 4: 32, 7: True}, "takes no bias"),
        ({3: noise(39)}, r"bias must have shape \[40\]"),
        ({4: 65}, "65 outputs"),
        ({5: 9}, "no activation 9"),
        ({6: len(KERNELS)}, "no kernel"),
    ],
)
def test_the_op_names_a_bad_argument(change, message):
    weight = Packed.of([noise(40, 64)], 8, CPU)
    good = [noise(2, 64), weight.codes, weight.scales, None, 40, 0, 0, False]
    with pytest.raises(RuntimeError, match=message):
        torch.ops.dlmengine.product(*(dict(enumerate(good)) | change).values())


def test_the_self_check_notices_a_wrong_kernel(monkeypatch):
    product.check_product(CPU, 4, None)
    monkeypatch.setitem(product.ACTIVATIONS, "none", 2)
    with pytest.raises(BuildError, match="8-bit product on cpu disagrees"):
        product.check_product(CPU, 8, 0)


def test_doctor_checks_every_path(monkeypatch):
    def failing():
        failed = set()
        for name, check in health.checks():
            try:
                name.startswith("op ") or check()
            except BuildError:
                failed.add(name)
        return failed

    assert not failing()
    monkeypatch.setattr(product, "SILU", 1)
    monkeypatch.setattr(rotation, "_rotate", lambda x, turn: x)
    products = {f"product on cpu ({k}) in {w}" for k in KERNELS for w in product.WIDTHS}
    assert failing() == products | {"norm and rotation on cpu"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_kernels_under_the_sanitizers(tmp_path):
    here = Path(__file__).parent
    sources = [here / "product_driver.cpp", here.parent / "csrc/matmul/cpu/kernels.cpp"]
    flags = ["-std=c++17", "-Og", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
    sanitizers = "-fsanitize=address,undefined,float-cast-overflow"
    subprocess.run(["g++", *flags, sanitizers, *sources, "-o", tmp_path / "driver"], check=True)
    done = subprocess.run([tmp_path / "driver"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, KERNELS), done.stderr
