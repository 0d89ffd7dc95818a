"""How much memory a piece of work needs, beyond what was held before it began."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    counter = _LiveTensors()
    with counter:
        work()
    return counter.peak


def _storages(values: object) -> dict[int, torch.UntypedStorage]:
    tensors = [v for v in tree_leaves(values) if isinstance(v, Tensor) and not v.is_mkldnn]
    return {storage.data_ptr(): storage for storage in map(Tensor.untyped_storage, tensors)}


class _LiveTensors(TorchDispatchMode):
    """Counts tensors as operators return them and as they are freed.

    The process's own size would not do: malloc keeps what an earlier method has freed.
    """

    live = peak = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operator(*arguments, **options or {})
        given = _storages((arguments, options))
        for address, storage in _storages(result).items():
            if address not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self.live += change
        self.peak = max(self.peak, self.live)
