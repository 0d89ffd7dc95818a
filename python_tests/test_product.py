"""Packed matrices, and the product's kernels against float64."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from dlmengine import _C
from dlmengine import doctor as health
from dlmengine.errors import BuildError
from dlmengine.layers import packed, product, rotation
from dlmengine.layers.experts import GroupedLinear
from dlmengine.layers.packed import Arena, Packed, interleaved, packed_bytes
from dlmengine.layers.product import integer_product, kernel_product, plain_product, rounded

CPU = torch.device("cpu")
KERNELS = _C.product_kernels()
each_width = pytest.mark.parametrize("bits", [32, 8, 5])
each_kernel = pytest.mark.parametrize("kernel", range(len(KERNELS)), ids=KERNELS)


def noise(*shape, seed=0):
    """In few digits, so that rotating is exact, and the kernel rounds as the reference does."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 256).round() / 256


def gating(gate, up, bits):
    return replace(Packed.of(interleaved(gate, up), bits), gated=len(gate))


def assert_matches(x, weight, bias, kernel):
    """Allows float32's rounding of the sum of the terms' sizes."""
    inputs, matrix = x.double(), weight.expand(torch.float64)
    if weight.bits < 32:
        integers, scales = rounded(x, weight)
        inputs = integers * scales.double()
        matrix = weight.integers()[: weight.rows] * weight.row_scales[:, None].double()
    expected = F.linear(inputs, matrix, None if bias is None else bias.double())
    size = F.linear(inputs.abs(), matrix.abs()) + (0 if bias is None else bias.abs())
    found = kernel_product(x, weight, bias, None, kernel)
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= 4 * 2**-23 * size).all()


@each_kernel
@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (5, 0.053)])
@pytest.mark.parametrize("columns", [96, 320, 512, 1024, 6144])
def test_each_row_is_rounded_as_well_as_normal_numbers_can_be(bits, error, columns, kernel):
    matrix = noise(45, columns) * torch.logspace(-6, 6, 45)[:, None]
    matrix[3], matrix[4], matrix[5, 7] = 0, 1, 1e3
    weight = Packed.of([matrix], bits, kernel=kernel)
    errors = (weight.expand(torch.float32) - matrix).norm(dim=1) / matrix.norm(dim=1).clamp(1e-30)
    assert errors.mean() < error
    assert errors.max() < 1.5 * error
    assert weight.nbytes == packed_bytes(45, columns, bits)
    assert torch.equal(weight.codes, Packed.of([matrix], bits).codes)


@each_kernel
@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (5, 0.07)])
def test_gains_spare_the_weights_of_a_large_input(bits, error, kernel):
    x, matrix, gains = noise(9, 512) / 3, noise(64, 512, seed=1), torch.ones(512)
    x[:, 5], matrix[:, 5], gains[5] = x[:, 5] * 400, matrix[:, 5] / 400, 1 / 20
    errors = [
        (kernel_product(x, weight, None, None, kernel) - x @ matrix.T).norm()
        / (x @ matrix.T).norm()
        for weight in (Packed.of([matrix], bits, gains=gains), Packed.of([matrix], bits))
    ]
    assert errors[0] < error < errors[1] / 4


@each_width
def test_stacking_and_slicing_change_no_weight(bits, monkeypatch):
    matrix, x, bias = noise(101, 50).bfloat16(), noise(2, 3, 50), noise(101)
    gains = noise(50).abs() + 1
    expected = Packed.of([matrix], bits, gains=gains).expand(torch.float32)
    monkeypatch.setattr(packed, "ROUNDED_AT_ONCE", 500)
    monkeypatch.setattr(product, "EXPANDED_AT_ONCE", 2000)
    weight = Packed.of(matrix.split([7, 57, 37]), bits, gains=gains)
    assert torch.equal(weight.expand(torch.float32), expected)
    ids = torch.tensor([[0, 100, 31], [32, 0, 64]])
    assert torch.equal(weight.lookup(ids, torch.float32), expected[ids])
    assert len(list(weight.split(2000))) > 2
    torch.testing.assert_close(plain_product(x, weight, bias, None), F.linear(x, expected, bias))


@pytest.mark.parametrize("bits", [8, 5])
@pytest.mark.parametrize("tokens", [1, 40])
def test_torchs_integer_product_equals_the_kernel(bits, tokens, monkeypatch):
    monkeypatch.setattr(product, "EXPANDED_AT_ONCE", 4000)
    x, weight, bias = noise(2, tokens, 100), Packed.of([noise(70, 100, seed=1)], bits), noise(70)
    found = integer_product(x, weight, bias, "tanh")
    torch.testing.assert_close(found, kernel_product(x, weight, bias, "tanh"))


@each_width
@each_kernel
def test_a_residual_is_added_last(bits, kernel):
    x, weight, residual = noise(2, 7, 70), Packed.of([noise(45, 70)], bits), noise(2, 7, 45)
    given = x, weight, noise(45), "none", kernel
    torch.testing.assert_close(kernel_product(*given, residual), kernel_product(*given) + residual)


@each_width
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_grouped_product_is_each_experts_own(bits, is_gated):
    counts = torch.tensor([0, 150, 1, 0, 13, 0])
    x, weight = noise(164, 200), Packed.of([noise(6 * 96, 200, seed=1)], bits)
    maps = GroupedLinear(weight, 6, 40 if is_gated else 70, True, None, is_gated)
    assert maps.is_one_product
    assert torch.equal(maps(x, counts), maps.one_by_one(x, counts))


@each_width
@each_kernel
def test_awkward_sizes(bits, kernel):
    for inputs, outputs in [(1, 1), (31, 33), (32, 32), (33, 31), (100, 70), (515, 97)]:
        weight, bias = Packed.of([noise(outputs, inputs, seed=1)], bits), noise(outputs)
        for tokens in (*range(14), 385):
            assert_matches(noise(tokens, inputs), weight, bias if tokens % 2 else None, kernel)
    assert_matches(noise(2, 1030, 3).transpose(1, 2)[..., ::2], weight, bias, kernel)
    assert_matches(noise(515), weight, bias, kernel)
    several_bands_and_chunks = Packed.of([noise(600, 1570, seed=1)], bits)
    assert_matches(noise(150, 1570), several_bands_and_chunks, noise(600), kernel)


@each_width
@each_kernel
def test_outliers_zeros_and_saturation(bits, kernel):
    x, matrix = noise(12, 128), noise(40, 128, seed=1)
    x[:, 5] *= 2**10
    matrix[:, 77] *= 1e3
    x[0], x[1], x[2], x[3, 32:64], x[4], x[5] = 0, 3, -3, 0, 2.0**100, 2.0**-80
    # A single channel rotates into nothing but the largest codes.
    x[6:8], matrix[:3] = 0, 0
    x[6, 9], x[7, 9], matrix[1, 9], matrix[2, 9] = 1, -1, 2, -2
    assert_matches(x, Packed.of([matrix], bits), None, kernel)


@each_width
@each_kernel
@pytest.mark.parametrize("gelu", [None, "tanh"])
def test_a_gated_product_is_two_products_multiplied(bits, kernel, gelu):
    for outputs in (1, 16, 17, 32, 75):
        x, (gate, up) = noise(13, 70), noise(2, outputs, 70, seed=1) / 8
        weight = gating(gate, up, bits)
        gates, ups = (
            kernel_product(x, Packed.of([matrix], bits), None, None, kernel)
            for matrix in (gate, up)
        )
        expected = (F.gelu(gates, approximate=gelu) if gelu else F.silu(gates)) * ups
        torch.testing.assert_close(kernel_product(x, weight, None, gelu, kernel), expected)
        if bits == 32:
            torch.testing.assert_close(plain_product(x, weight, None, gelu), expected)
        else:
            torch.testing.assert_close(integer_product(x, weight, None, gelu), expected)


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
    weight = Packed.of([torch.zeros(len(before), 1)], 8)
    found = kernel_product(torch.ones(1), weight, before, gelu, kernel)
    error = found - F.gelu(before.double(), approximate=gelu)
    assert (error.abs() <= 4 * 2**-23 * before.abs()).all()


@each_width
@each_kernel
def test_a_token_is_untouched_by_its_batchmates_even_by_nan(bits, kernel):
    x, weight = noise(23, 200), Packed.of([noise(70, 200, seed=1)], bits)
    alone = torch.stack([kernel_product(row, weight, None, "none", kernel) for row in x])
    x[0, 40], x[1, 199] = torch.nan, torch.inf
    for count in (3, 4, 5, 6, 7, 8, 23):
        together = kernel_product(x[:count], weight, None, "none", kernel)
        assert not together[:2].isfinite().any()
        assert torch.equal(together[2:], alone[2:count])


def test_threads_change_nothing():
    x, weight = noise(70, 512), Packed.of([noise(1330, 512, seed=1)], 8)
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
    found = kernel_product(noise(64), Packed.of([matrix], bits), None, None)
    assert found.isfinite().tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: noise(2, 65)}, "not packed for 65 inputs"),
        ({0: noise(2, 64).double()}, "x must be Float"),
        ({0: noise(64, 2).T}, "x must be contiguous"),
        ({0: noise(2, 0)}, "at least one input"),
        ({2: torch.zeros(1, 2, 32)}, "not packed"),
        ({2: None}, "not packed"),
        ({3: noise(63)}, "not packed"),
        ({4: noise(32), 5: 32, 8: True}, "takes no bias"),
        ({4: noise(39)}, r"bias must have shape \[40\]"),
        ({5: 65}, "65 rows"),
        ({6: 9}, "no activation 9"),
        ({7: len(KERNELS)}, "no kernel"),
        ({9: noise(2, 39)}, "residual must be shaped"),
        ({10: torch.tensor([1])}, "counts must add up to 2"),
        ({5: 32, 10: torch.tensor([3, -1])}, "counts must add up to 2"),
    ],
)
def test_the_op_names_a_bad_argument(change, message):
    weight = Packed.of([noise(40, 64)], 8)
    good = [noise(2, 64), *weight.tensors, None, 40, 0, 0, False, None, None]
    with pytest.raises(RuntimeError, match=message):
        torch.ops.dlmengine.product(*(dict(enumerate(good)) | change).values())


def test_the_self_check_notices_a_wrong_kernel(monkeypatch):
    product.check_product(CPU, 5, plain_product)
    monkeypatch.setitem(product.ACTIVATIONS, "none", 2)
    with pytest.raises(BuildError, match="8-bit product on cpu disagrees"):
        product.check_product(CPU, 8, kernel_product)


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
    flags += ["-include", here / "amx_model.h"]
    subprocess.run(["g++", *flags, sanitizers, *sources, "-o", tmp_path / "driver"], check=True)
    done = subprocess.run([tmp_path / "driver"], capture_output=True, text=True)
    modelled = {"amx"} if {"avx512-vnni", "avx-vnni"} <= {*KERNELS} else set()
    assert done.returncode == 0, done.stderr
    assert {*done.stdout.split()} >= {*KERNELS} | modelled
