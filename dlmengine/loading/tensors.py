"""Reading tensors by name from safetensors files and pickles."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from dlmengine.errors import LoadError
from dlmengine.io.files import reading

# An open file keeps every page that was read resident, and opening one parses its whole header.
REOPEN_AFTER_BYTES = 2**26


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.contents: dict[str, tuple[Path, tuple[int, ...]]] = {}  # file and shape, by name
        self.versions: dict[Path, object] = {}  # from before any tensor is read
        self._open: dict[Path, Callable[[str], Tensor]] = {}
        self._bytes_read = 0
        for path in paths:
            self.versions[path] = file_version(path)
            with reading(path):
                shapes = _shapes(path)
            if twice := min(shapes.keys() & self.contents.keys(), default=None):
                first = self.contents[twice][0]
                raise LoadError(f"{twice} is in two shards: {first.name} and {path.name}.")
            self.contents |= {name: (path, shape) for name, shape in shapes.items()}

    def read(self, name: str) -> Tensor:
        """Memory-mapped: copy it to keep it."""
        path = self.contents[name][0]
        with reading(path):
            get = self._open[path] = self._open.get(path) or _getter(path)
            tensor = get(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= REOPEN_AFTER_BYTES:
            self._open, self._bytes_read = {}, 0
        return tensor


def file_version(path: Path) -> object:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _getter(path: Path) -> Callable[[str], Tensor]:
    if path.suffix != ".safetensors":
        return _unpickle(path).__getitem__
    return safe_open(path, "pt").get_tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
