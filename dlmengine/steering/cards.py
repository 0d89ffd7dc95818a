"""Which CUDA devices a build has code for."""

import re
from collections.abc import Iterable

import torch

OLDEST_GPU = (7, 0)  # for the fused op
OLDEST_WITH_NVCC_13 = (7, 5)


def runs_on(capability: tuple[int, int], codes: Iterable[str]) -> bool:
    """Machine code (sm_) runs on later GPUs of its major version, and PTX (compute_) on all later.

    The suffix `f` binds either to the major version, and `a` to the one GPU.
    """
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(codes)):
        built = int(major), int(minor)
        is_portable = kind == "compute" and not suffix
        is_later = suffix != "a" and capability > built
        if capability == built or (is_later and (is_portable or capability[0] == built[0])):
            return True
    return False


def why_torch_fails(index: int) -> str | None:
    """What keeps this torch from running on a GPU at all, and the cure."""
    capability, built = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if torch.version.hip or not built or runs_on(capability, built):
        return None
    return (
        f"{_card(index)}, but this torch was built for {' '.join(built)}. "
        f"Install a torch built with {_target(capability)}."
    )


def why_kernel_fails(index: int | None, built: str) -> str | None:
    """What keeps our kernel, `built` for some GPUs or none, from running on one, and the cure."""
    if torch.version.hip:
        return "The fused op is not written for AMD's GPUs."
    if (capability := torch.cuda.get_device_capability(index)) < OLDEST_GPU:
        return f"{_card(index)}, and the fused op needs 7.0 or later."
    if not built:
        return (
            "dlmengine was built without nvcc. For the fused op, put the CUDA toolkit's nvcc on "
            "PATH, and install dlmengine again with pip's --no-cache-dir."
        )
    if not runs_on(capability, built.split()):
        return (
            f"{_card(index)}, but dlmengine was built for {built}. For the fused op, install it "
            f"again with TORCH_CUDA_ARCH_LIST={_target(capability)}."
        )
    return None


def _card(index: int | None) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"The {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}"


def _target(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability) + " and CUDA 12" * (capability < OLDEST_WITH_NVCC_13)
