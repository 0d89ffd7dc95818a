"""Choosing the device and dtype."""

import logging
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from dlmengine.errors import BuildError, InputError, unknown
from dlmengine.steering import op
from dlmengine.steering.cards import why_torch_fails

DEVICES = "Use cpu, cuda, cuda:N or mps."
OLDEST_WITH_BFLOAT16 = (8, 0)

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the files of the limit and the usage, and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

logger = logging.getLogger(__name__)


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(_default_device() if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f"Unknown device {device!r}. {DEVICES}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        if chosen.type not in {gpu.type for gpu in gpus()}:
            raise InputError(f"{chosen} is not available: torch sees no such GPU. {DEVICES}")
        index = chosen.index or 0
    elif torch.cuda.is_available():
        index = torch.cuda.current_device() if chosen.index is None else chosen.index
    else:
        lacking = "a GPU and its driver" if torch.version.cuda else "a CUDA build of torch"
        raise InputError(f"{chosen} is not available: it needs {lacking}.")
    if index >= len(gpus()):
        raise InputError(f"There is no {chosen}: torch sees {len(gpus())} GPUs.")
    if chosen.type == "cuda" and (reason := why_torch_fails(index)):
        raise BuildError(reason)
    return torch.device(chosen.type, index)


def _default_device() -> str:
    if not torch.cuda.is_available():
        return "mps" if torch.mps.is_available() else "cpu"
    if reason := why_torch_fails(torch.cuda.current_device()):
        logger.warning("Using the CPU. %s", reason)
    return "cpu" if reason else "cuda"


def gpus() -> list[torch.device]:
    """All that torch sees. A build of torch serves one kind."""
    kind = "cuda" if torch.cuda.is_available() else torch.accelerator.current_accelerator(True)
    count = 0 if kind is None else torch.get_device_module(kind).device_count()
    return [torch.device(str(kind), index) for index in range(count)]


def say_if_folded(device: torch.device) -> None:
    if reason := op.why_folded(device):
        logger.warning("On %s, the steering op runs in plain torch. %s", device, reason)


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    is_gpu, is_cuda = device.type != "cpu", device.type == "cuda"
    # torch.cuda.is_bf16_supported() counts emulation, and asks only of the current device.
    lacks_bfloat16 = is_cuda and torch.cuda.get_device_capability(device) < OLDEST_WITH_BFLOAT16
    if dtype is None:
        return torch.float16 if lacks_bfloat16 else torch.bfloat16 if is_gpu else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in op.DTYPES:
        raise unknown("dtype", name, op.DTYPES)
    if name == "bfloat16" and lacks_bfloat16:
        logger.warning("%s only emulates bfloat16: float16 is much faster there.", device)
    return op.DTYPES[name]


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_free_in_cgroups()])
    if device.type == "mps":  # which may use a share of the machine's memory
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    gpu = torch.get_device_module(device)
    cached = gpu.memory_reserved(device) - gpu.memory_allocated(device)
    return gpu.mem_get_info(device)[0] + cached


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
