"""What a device can do, and moving arrays to it and back in one copy each way."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

Arrays = dict[str, np.ndarray]

CPU = torch.device("cpu")
ALIGNMENT = 16  # bytes, of each array within a copy: what a GPU's widest loads need


@functools.cache
def runs(trial: Callable[..., object], *arguments: Any) -> bool:
    """Whether torch takes `trial(*arguments)`.

    That depends on its release and build, the device and the dtype, so trying is the surest way
    to know. `dlmengine doctor` prints what was found.
    """
    try:
        trial(*arguments)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True


def _make_float64(device: torch.device) -> None:
    torch.zeros(1, dtype=torch.float64, device=device)


def float64_device(device: torch.device) -> torch.device:
    """The device itself if it has float64, and the CPU if, like Apple's GPU, it has not."""
    return device if device.type == "cpu" or runs(_make_float64, device) else CPU


def double(x: Tensor) -> Tensor:
    """`x.double()`, on the CPU if its own device has no such type."""
    return x.to(float64_device(x.device)).double()


class Upload:
    """Arrays on their way to a device. `send` takes several uploads there in one copy."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.sent = arrays, dict[str, Tensor]()

    def on(self, device: torch.device) -> dict[str, Tensor]:
        """The arrays as tensors. They go by themselves if they have not been sent."""
        if device.type == "cpu":
            return {name: torch.from_numpy(array) for name, array in self.arrays.items()}
        if self.arrays and not self.sent:
            send([self], device)
        return self.sent


def send(uploads: Sequence[Upload], device: torch.device) -> Tensor:
    """Return the buffer on the device, in which their arrays lie end to end."""
    arrays = [(each, name, array) for each in uploads for name, array in each.arrays.items()]
    starts = list(accumulate((a.nbytes + -a.nbytes % ALIGNMENT for *_, a in arrays), initial=0))
    host = np.zeros(starts.pop(), np.uint8)
    for (*_, array), start in zip(arrays, starts, strict=True):
        host[start : start + array.nbytes] = array.ravel().view(np.uint8)
    buffer = torch.from_numpy(host).to(device)
    for (upload, name, array), start in zip(arrays, starts, strict=True):
        own = buffer[start : start + array.nbytes]
        upload.sent[name] = own.view(getattr(torch, array.dtype.name)).view(array.shape)
    return buffer


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the host, after one wait. Those that are there already stay as they are."""
    # The widest types come first, so that each starts at a multiple of its size.
    away = sorted((t for t in tensors if not t.is_cpu), key=lambda t: -t.itemsize)
    if not away:
        return list(tensors)
    flat = [t.contiguous().view(-1).view(torch.uint8) for t in away]
    parts = (torch.cat(flat) if flat[1:] else flat[0]).cpu().split([t.nbytes for t in away])
    home = {id(t): part.view(t.dtype).view(t.shape) for t, part in zip(away, parts, strict=True)}
    return [home.get(id(t), t) for t in tensors]
