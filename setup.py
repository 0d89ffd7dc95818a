"""Builds the extension. Everything else about the package is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pybind11
import torch
from setuptools import Extension, find_packages, setup
from torch.utils import cpp_extension

COMMON_FLAGS = ["-O3", "-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
NVCC_FLAGS = [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "--threads=0"]

# 7.5 is the T4. Code for 8.0 runs on every 8.x, and the driver compiles 9.0's PTX for the newer.
DEFAULT_ARCHS = "7.5;8.0;9.0+PTX"
OLDEST_ARCH = 70  # the V100, which nvcc 13 has dropped
NAMED_ARCHS = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
OLDEST_NVCC = (11, 8)  # the first with thread block clusters
WAY_OUT = "or set DLMENGINE_CUDA=0 to build for the CPU alone"


def run_nvcc(nvcc: str, *arguments: str) -> str:
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{nvcc} failed:\n{done.stderr}Repair it, {WAY_OUT}.")
    return done.stdout + done.stderr


def find_nvcc() -> str | None:
    """Return the CUDA compiler to build with, or None for a build without CUDA."""
    wanted = os.environ.get("DLMENGINE_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"DLMENGINE_CUDA must be 0 or 1, not {wanted!r}.")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, (shutil.which(place) for place in places if place)), None)
    if nvcc is None and wanted == "1":
        sys.exit("DLMENGINE_CUDA=1 needs nvcc: install the CUDA toolkit, and set CUDA_HOME to it.")
    return nvcc


def toolkit_of(nvcc: str) -> tuple[Path, list[str]]:
    """Return the toolkit's root and library folders. The nvcc on PATH may be only a wrapper."""
    release = re.search(r"release (\d+)\.(\d+)", run_nvcc(nvcc, "--version"))
    if release and (int(release[1]), int(release[2])) < OLDEST_NVCC:
        sys.exit(f"{nvcc} is {release[0]}: install CUDA 11.8 or later, {WAY_OUT}.")
    plan = run_nvcc(nvcc, "--dryrun", "-c", "any.cu")
    top = re.search(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)
    root = (Path(top[1]) if top else Path(nvcc).parents[1]).resolve()
    folders = [*re.findall(r'"-L([^"]+)"', plan), str(root / "lib64"), str(root / "lib")]
    return root, [folder for folder in folders if not folder.endswith("stubs")]


def oldest_arch(nvcc: str) -> int:
    known = re.findall(r"compute_(\d+)", run_nvcc(nvcc, "--list-gpu-arch"))
    return max(OLDEST_ARCH, min(map(int, known)))


def parse_archs(text: str, oldest: int = OLDEST_ARCH) -> list[str]:
    """Turn a TORCH_CUDA_ARCH_LIST into nvcc's names for code: `sm_90`, or `compute_90` for PTX."""
    for name, archs in NAMED_ARCHS.items():
        text = text.replace(name, archs)
    codes, limit = [], f"this nvcc builds the kernel for {oldest / 10} and later"
    if oldest > OLDEST_ARCH:
        limit += f" (that of CUDA 12 from {OLDEST_ARCH / 10})"
    for entry in (text.strip() or DEFAULT_ARCHS).replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST: {entry!r} is not of the form 8.6 or 9.0+PTX.")
        if int(match[1] + match[2][0]) < oldest:
            # Container images preset long lists, so an old entry alone is no reason to stop.
            print(f"TORCH_CUDA_ARCH_LIST: leaving out {entry}, as {limit}", file=sys.stderr)
            continue
        codes.append(f"sm_{match[1]}{match[2]}")
        if match[3]:
            codes.append(f"compute_{match[1]}{match[2]}")
    if not codes:
        sys.exit(f"TORCH_CUDA_ARCH_LIST leaves no GPU, as {limit}: add one, {WAY_OUT}.")
    return list(dict.fromkeys(codes))


def gencode_flags(codes: list[str]) -> list[str]:
    """One flag for each architecture, so that its machine code and PTX share a compilation."""
    by_arch: dict[str, list[str]] = {}
    for code in codes:
        by_arch.setdefault(code.split("_")[1], []).append(code)
    return [
        f"-gencode=arch=compute_{arch},code=[{','.join(outputs)}]"
        for arch, outputs in by_arch.items()
    ]


def add_cuda(extension: Extension, nvcc: str) -> None:
    """CUDAExtension would need a CUDA build of torch, and link the binary to it."""
    root, library_dirs = toolkit_of(nvcc)
    codes = parse_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), oldest_arch(nvcc))
    cpp_extension.CUDA_HOME = str(root)
    # The runtime is linked statically, so torch's demand that nvcc match its own CUDA is moot.
    torch.version.cuda = None

    extension.sources += ["csrc/steer/cuda/run.cpp", "csrc/steer/cuda/launch.cu"]
    extension.library_dirs += library_dirs
    extension.libraries += ["cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args += ["-Wl,--exclude-libs,libcudart_static.a"]
    extension.extra_compile_args["cxx"] += [
        "-DDLMENGINE_CUDA",
        f'-DDLMENGINE_CUDA_ARCHS="{" ".join(codes)}"',
    ]
    extension.extra_compile_args["nvcc"] = [*NVCC_FLAGS, *gencode_flags(codes)]


def make_extension() -> Extension:
    extension = cpp_extension.CppExtension(
        "dlmengine._C",
        sources=sorted(str(p) for p in Path("csrc").rglob("*.cpp") if "cuda" not in p.parts),
        depends=sorted(map(str, Path("csrc").rglob("*.*h"))),
        include_dirs=[pybind11.get_include()],
        extra_compile_args={
            "cxx": [*COMMON_FLAGS, "-g0", "-fvisibility=hidden", "-ffp-contract=fast"],
        },
    )
    # The default also links c10 and torch_python, which would tie the binary to one torch release.
    extension.libraries = ["torch_cpu"]
    if nvcc := find_nvcc():
        add_cuda(extension, nvcc)
    else:
        print("dlmengine: building without CUDA", file=sys.stderr)
    return extension


def layout(is_editable: bool) -> dict[str, Any]:
    """models/ is installed inside the package. A clone's is found beside it.

    Any mapping of folders would make `pip install -e` use an import hook, which hides the package
    from type checkers.
    """
    packages = find_packages(include=["dlmengine*"])
    if is_editable:
        return {"packages": packages, "package_dir": {"": "."}}
    return {
        "packages": [*packages, "dlmengine.models"],
        "package_dir": {"dlmengine.models": "models"},
        "package_data": {
            "dlmengine": ["py.typed", "*.pyi"],
            "dlmengine.models": ["*/*"],
            "dlmengine.serve": ["*.html"],
        },
    }


if __name__ == "__main__":
    setup(
        **layout("editable_wheel" in sys.argv),
        include_package_data=False,
        ext_modules=[make_extension()],
        cmdclass={"build_ext": cpp_extension.BuildExtension},
        # setuptools would keep a binary that was built under other values of the variables above.
        options={"build_ext": {"force": True}},
    )
