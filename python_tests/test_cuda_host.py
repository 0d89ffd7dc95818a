"""The CUDA kernels' own source, run on the host under sanitizers: a test of logic, not of a GPU."""

import runpy
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from dlmengine.steering.reference import steer_reference

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]  # in the order of csrc/steer/edit.h
PATHS = ["linear", "small", "large", "streamed"]  # in the order of csrc/steer/cuda/geometry.h
# `undefined` checks that each vector access is aligned as a GPU demands.
SANITIZERS = {"thread": "thread", "address": "address,undefined"}
LAYER = 1


class Device(NamedTuple):
    multiprocessors: int
    shared_bytes: int = 227 * 1024
    max_cluster: int = 1


class Geometry(NamedTuple):
    path: str
    aligned: bool = True
    cluster: int = 1


H100 = Device(132, max_cluster=8)
A100 = Device(108, 163 * 1024)
T4 = Device(40, 64 * 1024)


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """The command that runs the driver, for each sanitizer."""
    build = runpy.run_path(str(ROOT / "setup.py"))
    if not (nvcc := build["find_nvcc"]()):
        pytest.skip("needs the CUDA toolkit's headers: nvcc is absent, or DLMENGINE_CUDA=0")
    folder = tmp_path_factory.mktemp("cuda_host")
    command = [
        *["g++", "-std=c++20", "-O0", "-g1", "-pthread"],
        *["-fno-sanitize-recover=all", "-Wno-tsan", "-I", ROOT / "csrc/steer"],
        *["-isystem", build["toolkit_of"](nvcc)[0] / "include"],
        ROOT / "python_tests/cuda_host/driver.cpp",
    ]
    jobs = [
        subprocess.Popen([*command, f"-fsanitize={flag}", "-o", folder / name])
        for name, flag in SANITIZERS.items()
    ]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    # Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
    fixed = ["setarch", "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"]).returncode:
        fixed = []
    return {name: [*fixed, folder / name] for name in SANITIZERS}


def ints(*values):
    return struct.pack(f"{len(values)}q", *values)


def storage_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def encode(tensor):
    if tensor is None:
        return ints(0)
    storage = storage_of(tensor).numpy().tobytes()
    offset = tensor.storage_offset() * tensor.element_size()
    return ints(len(storage), offset, *tensor.stride()) + storage


def ask(driver, device, dtype, clamp, sizes, tensors):
    """Return the geometry, the number of blocks, and what follows them: x's storage."""
    request = ints(*device, DTYPES.index(dtype), clamp, *sizes) + b"".join(map(encode, tensors))
    done = subprocess.run(driver, input=request, capture_output=True, timeout=300)
    if done.returncode or done.stderr:
        raise RuntimeError(done.stderr.decode())
    path, aligned, cluster, blocks = struct.unpack_from("4q", done.stdout)
    return Geometry(PATHS[path], bool(aligned), cluster), blocks, done.stdout[32:]


def steer_on_host(driver, device, x, alpha, clamp, **rest):
    """Edit x in place, as the op would, and return the geometry."""
    table = alpha[:, :, LAYER]
    names = ["row", "step", "delta", "w_enc", "b_enc", "w_dec", "mask", "h", "scale"]
    sizes = [*x.shape, *table.shape, rest["delta"].shape[1]]
    geometry, _, storage = ask(
        driver, device, x.dtype, clamp, sizes, [x, table, *map(rest.get, names)]
    )
    storage_of(x).copy_(torch.frombuffer(bytearray(storage), dtype=torch.uint8))
    return geometry


def geometry_of(driver, device, shape, clamp=True, features=120):
    sizes = [*shape, 1, 1, 1, features]
    return ask(driver, device, torch.bfloat16, clamp, sizes, [None] * 11)[:2]


@dataclass
class Case:
    expected: Geometry
    device: Device
    shape: tuple[int, int, int]
    features: int
    layout: str = "contiguous"
    extras: str = ""  # which of mask, h and scale to pass

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        parts = [self.expected.path, shape, f"k{self.features}", self.layout, *self.extras.split()]
        return "-".join(parts)


def states(shape, dtype, layout):
    batch, length, width = shape
    if layout == "padded":  # aligned, with gaps that must stay as they are
        return torch.randn(batch, length + 2, width + 8).to(dtype)[:, 1:-1, 4:-4]
    if layout == "offset":
        return torch.randn(batch * length * width + 1).to(dtype)[1:].view(shape)
    if layout == "odd-pitch":
        return torch.randn(batch, length, width + 1).to(dtype)[..., :-1]
    if layout == "transposed":
        return torch.randn(width, length, batch).to(dtype).permute(2, 1, 0)
    return torch.randn(shape).to(dtype)


def inputs(case, dtype):
    torch.manual_seed(0)
    (batch, length, width), features = case.shape, case.features
    skew = int(case.layout == "offset-weights")

    def weights():
        return (torch.randn(features * width + skew) / width**0.5)[skew:].view(features, width)

    delta = torch.randn(3, features)
    delta[:, 5::7] = 0
    extras = {
        "mask": (torch.rand(length, batch) < 0.7).T,
        "h": torch.randn(features, batch, length).permute(1, 2, 0),
        "scale": (torch.rand(length, batch) + 0.5).T,
    }
    return {
        "x": states(case.shape, dtype, case.layout),
        "alpha": torch.randn(3, 2, 4, batch).permute(3, 2, 1, 0),
        "row": torch.arange(batch).flip(0),
        "step": torch.randint(4, (batch, 2))[:, 0],
        "delta": delta,
        "w_enc": weights(),
        "b_enc": torch.randn(features) / 2,
        "w_dec": weights(),
        "clamp": case.expected.path != "linear",
        **{name: extras[name] for name in case.extras.split()},
    }


def check(driver, case, arguments):
    x = arguments["x"]
    expected = steer_reference(layer=LAYER, **arguments).clone()
    original, storage = x.clone(), storage_of(x).clone()
    assert steer_on_host(driver, case.device, **arguments) == case.expected

    # Float32 sums of terms near 1 are good to 2e-5, which can tip a rounding to the next value.
    eps = torch.finfo(x.dtype).eps
    torch.testing.assert_close(x, expected, rtol=eps, atol=2e-5, equal_nan=True)
    if x.dtype != torch.float32:
        assert (x != expected)[~expected.isnan()].float().mean() < 0.01, "x was rounded twice"

    # With the tokens that the reference changed put back, every byte must be as it was.
    changed = (expected.nan_to_num() != original.nan_to_num()).any(-1)
    assert changed.any()
    x[changed] = original[changed]
    assert torch.equal(storage_of(x), storage)


LINEAR, SMALL, LARGE, STREAMED = map(Geometry, PATHS)
TINY = Device(1, shared_bytes=4096)
CASES = [
    Case(LINEAR, H100, (1, 1, 4), 1),
    Case(LINEAR, Device(1), (2, 261, 132), 129, "padded", "mask scale"),
    Case(LINEAR, H100, (1, 129, 256), 120),
    Case(Geometry("linear", False), H100, (2, 19, 131), 17, "transposed", "mask h scale"),
    Case(Geometry("linear", False), H100, (1, 3, 8), 9, "offset"),
    Case(SMALL, H100, (1, 1, 4), 3),
    Case(SMALL, Device(1), (1, 15, 644), 137, "padded", "scale"),
    Case(SMALL, H100, (2, 9, 516), 33, "contiguous", "mask h scale"),
    Case(Geometry("small", True, 2), Device(3, max_cluster=2), (1, 7, 900), 120),
    Case(Geometry("small", False, 3), H100, (1, 9, 515), 13, "transposed", "mask scale"),
    Case(Geometry("small", False), H100, (2, 3, 1), 9),
    Case(Geometry("small", False), H100, (1, 3, 8), 9, "odd-pitch"),
    Case(Geometry("small", False), H100, (1, 3, 8), 9, "offset-weights"),
    Case(LARGE, Device(1), (1, 97, 132), 21, "padded", "mask scale"),
    Case(LARGE, Device(1), (1, 33, 1028), 65),
    Case(LARGE, Device(4), (1, 65, 516), 33, "contiguous", "mask h"),
    Case(Geometry("large", True, 2), Device(4, max_cluster=8), (1, 65, 388), 17, extras="scale"),
    Case(STREAMED, TINY, (1, 2, 260), 257, "padded"),
    Case(Geometry("streamed", False), TINY, (2, 5, 33), 513, "transposed", "mask h scale"),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference_within_bounds(drivers, case, dtype):
    check(drivers["address"], case, inputs(case, dtype))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference_without_races(drivers, case):
    check(drivers["thread"], case, inputs(case, torch.bfloat16))


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize(
    "case",
    [
        Case(LINEAR, Device(1), (8, 18, 8), 6),
        Case(SMALL, Device(1), (8, 10, 8), 6),
        Case(Geometry("small", True, 2), Device(40, max_cluster=2), (8, 10, 260), 6),
        Case(LARGE, Device(1), (8, 34, 8), 6),
        Case(STREAMED, Device(1, shared_bytes=1100), (8, 3, 8), 6),
    ],
    ids=str,
)
def test_idle_rows_and_tokens_keep_their_bits(drivers, case, sanitizer):
    arguments = inputs(case, torch.float16)
    # Four rows out of range, one of zero strength, one all raised, one all lowered, one masked.
    arguments["row"] = torch.tensor([-1, 8, 2, 3, 4, 5, 6, 7])
    arguments["step"] = torch.tensor([0, 0, -1, 2**32, 0, 1, 2, 3])
    arguments["delta"].abs_()
    arguments["alpha"][4:7] = torch.tensor([0.0, 1.0, -1.0]).view(3, 1, 1, 1)
    arguments["mask"] = torch.ones(case.shape[:2], dtype=torch.bool)
    arguments["mask"][7, :-1] = False
    # Adding zero would change both of these: -0 to +0, and a NaN's payload.
    for idle in (arguments["x"][:5], arguments["x"][7, :-1]):
        idle.view(torch.int16)[..., :2] = torch.tensor([-0x8000, 0x7C01], dtype=torch.int16)
    check(drivers[sanitizer], case, arguments)


@pytest.mark.parametrize(
    "case",
    [
        Case(SMALL, H100, (1, 3, 8), 9),
        Case(LARGE, Device(1), (1, 17, 8), 9),
        Case(STREAMED, Device(1, shared_bytes=1100), (1, 3, 8), 9),
    ],
    ids=str,
)
def test_a_nan_spreads_through_its_own_token_only(drivers, case):
    arguments = inputs(case, torch.float32)
    arguments["x"][0, -1, 0] = torch.nan
    assert steer_reference(layer=LAYER, **arguments).isnan().sum() == case.shape[2]
    check(drivers["address"], case, arguments)


@pytest.mark.parametrize(
    ("device", "shape", "clamp", "expected", "blocks"),
    [
        (H100, (1, 70, 4096), True, Geometry("small", True, 8), 72),
        (H100, (1, 1024, 768), True, Geometry("large", True, 3), 96),
        (H100, (16, 1024, 768), True, LARGE, 256),
        (H100, (16, 1024, 768), False, LINEAR, 192),
        (A100, (1, 70, 4096), True, SMALL, 9),
        (T4, (1, 70, 4096), True, SMALL, 9),
        (T4, (16, 1024, 768), True, LARGE, 128),
        (T4, (1, 4096, 4096), True, SMALL, 128),
        (H100, (4, 2**20, 4096), True, LARGE, 2**15),
        (H100, (2**20, 1, 2**17), True, SMALL, 2**20),
    ],
)
def test_geometry_at_full_size(drivers, device, shape, clamp, expected, blocks):
    assert geometry_of(drivers["address"], device, shape, clamp) == (expected, blocks)


def test_long_feature_lists_give_up_the_cluster_and_then_the_tile(drivers):
    found = [
        geometry_of(drivers["address"], H100, (1, 70, 4096), features=features)[0]
        for features in (3000, 5000, 131072)
    ]
    assert found == [Geometry("small", True, 8), SMALL, STREAMED]


def test_an_edit_that_cannot_be_launched_is_refused(drivers):
    with pytest.raises(RuntimeError, match="neither 131072 features nor a token of width 65536"):
        geometry_of(drivers["address"], H100, (1, 1, 65536), features=131072)
    with pytest.raises(RuntimeError, match="split the batch"):
        geometry_of(drivers["address"], H100, (2**31, 1, 4))
