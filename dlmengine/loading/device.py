"""Choosing the device and dtype."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
import torch

from dlmengine.errors import BuildError, InputError, unknown
from dlmengine.steering import op

OLDEST_GPU = (7, 0)
OLDEST_WITH_NVCC_13 = (7, 5)
OLDEST_WITH_BFLOAT16 = (8, 0)

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the files of the limit and the usage, and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

logger = logging.getLogger(__name__)


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and (reason := why_unusable(torch.cuda.current_device())):
            logger.warning("Using the CPU. %s", reason)
            device = "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.") from None
    op.kernel_name(chosen)  # raises if the build has no kernel for it
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        lacking = "a GPU and its driver" if torch.version.cuda else "a CUDA build of torch"
        raise InputError(f"{chosen} is not available: it needs {lacking}.")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no {chosen}: torch sees {torch.cuda.device_count()} GPUs.")
    if reason := why_unusable(index):
        raise BuildError(reason)
    return torch.device("cuda", index)


def why_unusable(index: int) -> str | None:
    """What keeps this installation from running on a GPU, and the cure."""
    if not op.extension.cuda_archs:
        return "There is a GPU, but dlmengine was built without nvcc."
    capability = torch.cuda.get_device_capability(index)
    arch = "{}.{}".format(*capability)
    card = f"The {torch.cuda.get_device_name(index)} has compute capability {arch}"
    if capability < OLDEST_GPU:
        return f"{card}, and dlmengine needs 7.0 or later."
    toolkit = " and CUDA 12" if capability < OLDEST_WITH_NVCC_13 else ""
    if (torchs := torch.cuda.get_arch_list()) and not runs_on(capability, torchs):
        return (
            f"{card}, but this torch was built for {' '.join(torchs)}. "
            f"Install a torch built with {arch}{toolkit}."
        )
    if not runs_on(capability, op.extension.cuda_archs.split()):
        return (
            f"{card}, but dlmengine was built for {op.extension.cuda_archs}. "
            f"Install it again with TORCH_CUDA_ARCH_LIST={arch}{toolkit}."
        )
    return None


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


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    is_gpu = device.type == "cuda"
    # torch.cuda.is_bf16_supported() counts emulation, and asks only of the current device.
    lacks_bfloat16 = is_gpu and torch.cuda.get_device_capability(device) < OLDEST_WITH_BFLOAT16
    if dtype is None:
        return torch.float16 if lacks_bfloat16 else torch.bfloat16 if is_gpu else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in op.DTYPES:
        raise unknown("dtype", name, op.DTYPES)
    if name == "bfloat16" and lacks_bfloat16:
        logger.warning("%s only emulates bfloat16: float16 is much faster there.", device)
    return op.DTYPES[name]


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """Under a container's limits: those of this process's control group and of its parents."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = CGROUP_FILES[controllers]
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / controllers / each for each in (own, *own.parents)):
            limit = folder / limit_file
            if not limit.exists() or not (text := limit.read_text().strip()).isdigit():
                continue
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The kernel drops cached files before it kills anything.
            cached = sum(
                int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
            )
            yield max(int(text) - int((folder / usage_file).read_text()) + cached, 0)
