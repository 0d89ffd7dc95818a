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
from dlmengine.errors import BuildError
from dlmengine.loading.device import choose_device, choose_dtype, free_memory, say_if_folded
from dlmengine.steering import op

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
        ("", "sm_75 sm_80 sm_90 compute_90"),
        ("6.1;7.0;Turing", "sm_70 sm_75 compute_75"),
        ("8.6", "sm_86"),
        ("8.0 9.0a;12.0+PTX", "sm_80 sm_90a sm_120 compute_120"),
        ("Ampere;8.0", "sm_80 sm_86 compute_86"),
    ],
)
def test_arch_list(build, text, codes):
    assert build.parse_archs(text) == codes.split()


def test_old_architectures_are_left_out_aloud(build, capsys):
    assert build.parse_archs("7.0+PTX 8.9", oldest=75) == ["sm_89"]
    assert re.search(r"leaving out 7.0\+PTX.*CUDA 12", capsys.readouterr().err)


@pytest.mark.parametrize(("listed", "oldest"), [("50 70 100", 70), ("100 75 80", 75)])
def test_the_oldest_architecture_is_the_kernels_or_nvccs(build, tmp_path, listed, oldest):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\nprintf 'compute_%s\\n' {listed}\n")
    nvcc.chmod(0o755)
    assert build.oldest_arch(nvcc) == oldest


@pytest.fixture
def card(monkeypatch):
    """Call with a GPU's capability, and the code that dlmengine and torch were built with."""

    def card(capability, ours="sm_75 sm_80 sm_90 compute_90", torchs="sm_60 compute_60"):
        answers = {"is_available": True, "current_device": 0, "device_count": 1}
        answers |= {"get_device_capability": capability, "get_device_name": "card"}
        for name, answer in (answers | {"get_arch_list": torchs.split()}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(_C, "cuda_archs", ours)

    return card


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 1)])
def test_the_default_build_serves_a_t4_and_later_in_a_dtype_that_it_has(card, capability, caplog):
    card(capability)
    assert (device := choose_device(None)) == torch.device("cuda", 0)
    is_t4 = capability == (7, 5)
    assert choose_dtype(None, device) == (torch.float16 if is_t4 else torch.bfloat16)
    assert choose_dtype("bfloat16", device) == torch.bfloat16
    assert ("only emulates" in caplog.text) == is_t4


@pytest.mark.parametrize(
    ("capability", "ours"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 compute_90"),
        ((7, 5), "sm_80 compute_80"),
        ((8, 0), "sm_86"),
        ((9, 0), "sm_80"),
        ((10, 3), "sm_100a compute_100a"),
        ((12, 0), "compute_100f"),
    ],
)
def test_a_card_without_code_steers_in_plain_torch_and_the_advice_cures_it(
    build, card, capability, ours, caplog
):
    card(capability, ours)
    say_if_folded(device := choose_device(None))
    assert op.kernel_name(device) == "cuda (plain torch)" and "in plain torch" in caplog.text
    assert ("CUDA 12" in caplog.text) == (capability == (7, 0))
    advice = re.search(r"TORCH_CUDA_ARCH_LIST=(\d+\.\d)", caplog.text)[1]
    card(capability, " ".join(build.parse_archs(advice)))
    assert op.why_folded(device) is None


@pytest.mark.parametrize(
    ("capability", "message"), [((8, 0), "without nvcc.*on PATH"), ((6, 0), "needs 7.0 or later.$")]
)
def test_a_build_without_nvcc_uses_the_gpu_and_says_what_would_help(card, capability, message):
    card(capability, ours="")
    assert (device := choose_device(None)) == torch.device("cuda", 0)
    assert re.search(message, op.why_folded(device))


def test_a_card_that_torch_has_no_code_for_is_not_chosen(card, caplog):
    card((7, 0), "sm_70", torchs="sm_75 sm_90")
    assert choose_device(None).type == "cpu"
    with pytest.raises(BuildError, match="this torch was built") as refusal:
        choose_device("cuda")
    assert str(refusal.value) in caplog.text


def test_apples_gpu_is_chosen_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda _: torch.device("mps"))
    answers = {"is_available": True, "device_count": 1}
    answers |= {"recommended_max_memory": 900, "current_allocated_memory": 200}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer)
    assert (device := choose_device(None)) == choose_device("mps") == torch.device("mps", 0)
    assert (choose_dtype(None, device), free_memory(device)) == (torch.bfloat16, 700)
    assert op.kernel_name(device) == "mps (plain torch)"


@pytest.mark.parametrize(("text", "message"), [("sm_90", "not of the form"), ("6.1", "no GPU")])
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


@pytest.mark.slow
def test_the_kernels_compile_without_warnings_or_local_memory(build, tmp_path):
    if not (nvcc := build.find_nvcc()):
        pytest.skip("nvcc is absent, or DLMENGINE_CUDA=0")
    report = output_of(
        nvcc,
        *build.NVCC_FLAGS,
        *build.gencode_flags(build.parse_archs("8.0;9.0")),  # each takes long
        *["--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "--resource-usage"],
        *["-c", ROOT / "csrc/steer/cuda/launch.cu", "-o", tmp_path / "launch.o"],
    )
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(local) == report.count("Compiling entry function") > 0
    assert set(local) == {("0", "0")}, report
