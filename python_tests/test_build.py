"""What setup.py decides, and what comes out of the compilers."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dlmengine import _C

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def build():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF with binutils")
def test_the_extension_needs_only_torchs_stable_interface():
    imported = output_of("nm", "--dynamic", "--undefined-only", "--demangle", _C.__file__)
    assert re.findall(r".*\b(?:at|c10|caffe2|torch)::.*", imported) == []
    # Any other would keep it from loading beside a CPU-only torch, or without a driver.
    library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    exported = output_of("nm", "--dynamic", "--defined-only", library).split()
    c_names = set(re.findall(r" U ((?:aoti_|torch_|_*cu)\w+)", imported))
    assert c_names
    assert c_names.difference(exported) == set()
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", _C.__file__))
    assert [name for name in needed if re.search("torch|c10|cuda", name)] == ["libtorch_cpu.so"]


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("", "sm_80 sm_90 compute_90"),
        ("8.6", "sm_86"),
        ("8.0 9.0a;12.0+PTX", "sm_80 sm_90a sm_120 compute_120"),
        ("Ampere;8.0", "sm_80 sm_86 compute_86"),
    ],
)
def test_arch_list(build, text, codes):
    assert build.parse_archs(text) == codes.split()


def test_old_architectures_are_left_out_aloud(build, capsys):
    assert build.parse_archs("7.5+PTX 8.9") == ["sm_89"]
    assert "leaving out 7.5+PTX" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [("sm_90", "not of the form"), ("7.5", "no GPU")])
def test_unusable_arch_list(build, text, message):
    with pytest.raises(SystemExit, match=message):
        build.parse_archs(text)


def test_ptx_shares_a_compilation_with_its_machine_code(build):
    assert build.gencode_flags(["sm_80", "sm_90", "compute_90"]) == [
        "-gencode=arch=compute_80,code=[sm_80]",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    ]


def test_cuda_can_be_turned_off(build, monkeypatch):
    monkeypatch.setenv("DLMENGINE_CUDA", "0")
    assert [name for name in build.make_extension().sources if "cuda" in name] == []
    monkeypatch.setenv("DLMENGINE_CUDA", "off")
    with pytest.raises(SystemExit, match="must be 0 or 1"):
        build.make_extension()


def test_a_missing_nvcc_stops_only_a_build_that_asked_for_cuda(build, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.delenv("DLMENGINE_CUDA", raising=False)
    assert build.find_nvcc() is None
    monkeypatch.setenv("DLMENGINE_CUDA", "1")
    with pytest.raises(SystemExit, match="install the CUDA toolkit"):
        build.find_nvcc()


def test_the_kernels_compile_without_warnings_or_local_memory(build, tmp_path):
    if not (nvcc := build.find_nvcc()):
        pytest.skip("nvcc is absent, or DLMENGINE_CUDA=0")
    report = output_of(
        nvcc,
        *build.NVCC_FLAGS,
        *build.gencode_flags(build.parse_archs("")),
        *["--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "--resource-usage"],
        *["-c", ROOT / "csrc/steer/cuda/launch.cu", "-o", tmp_path / "launch.o"],
    )
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(local) == report.count("Compiling entry function") > 0
    assert set(local) == {("0", "0")}, report
