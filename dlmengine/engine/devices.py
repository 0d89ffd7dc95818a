"""Choosing the device and dtype."""

import logging

import torch

from dlmengine.errors import InputError, unknown
from dlmengine.steering import op

logger = logging.getLogger(__name__)


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        has_gpu = torch.cuda.is_available()
        if has_gpu and not op.extension.cuda_archs:
            logger.warning("Using the CPU: there is a GPU, but dlmengine was built without nvcc.")
        device = "cuda" if has_gpu and op.extension.cuda_archs else "cpu"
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
    return torch.device("cuda", index)


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in op.DTYPES:
        raise unknown("dtype", name, op.DTYPES)
    return op.DTYPES[name]
