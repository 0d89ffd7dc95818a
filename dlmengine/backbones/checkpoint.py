"""A checkpoint's files, in a folder or on the hub. No code of theirs is fetched or run."""

from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from dlmengine.errors import LoadError
from dlmengine.files import PathLike, download, download_matching, read_json, reading

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


class Checkpoint:
    """Opening one reads its config. The weights are fetched only when first needed."""

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        folder = Path(source).expanduser()
        self.revision: str | None = None
        if folder.is_dir():
            if revision is not None:
                raise LoadError(f"{source} is a folder, so it has no revision {revision!r}.")
            self.folder, self.id = folder, folder.resolve().name
        elif not isinstance(source, str) or source.startswith(("/", ".", "~")) or folder.exists():
            raise LoadError(f"There is no checkpoint folder at {source}.")
        else:
            small = ["config.json", *WEIGHT_FILES[::2], *TOKENIZER_FILES]
            self.folder = download_matching(source, small, revision)
            self.id, self.revision = source, self.folder.name
        self.config = read_json(self.folder / "config.json")

    @cached_property
    def files(self) -> list[Path]:
        reasons = []
        for name in WEIGHT_FILES:
            path = self.folder / name
            if name.endswith(".json"):
                if path.is_file():
                    with reading(path):
                        shards = sorted(set(read_json(path)["weight_map"].values()))
                    return [self._fetch(Path(shard).name) for shard in shards]
                continue
            try:
                return [self._fetch(name)]
            except LoadError as failure:
                reasons.append(failure)
        raise LoadError(f"{self.id} has no weights that can be read. {reasons[0]}")

    @cached_property
    def contents(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """Each tensor's file and shape."""
        found: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in self.files:
            with reading(path):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        shapes = {n: file.get_slice(n).get_shape() for n in file.keys()}  # noqa: SIM118
                else:
                    shapes = {n: tensor.shape for n, tensor in _unpickle(path).items()}
            found |= {name: (path, tuple(shape)) for name, shape in shapes.items()}
        return found

    def read(self, name: str) -> Tensor:
        """Map the file anew for each tensor: one lasting map would keep all its pages resident."""
        path = self.contents[name][0]
        with reading(path):
            if path.suffix != ".safetensors":
                return _unpickle(path)[name]
            with safe_open(path, "pt") as file:
                return file.get_tensor(name)

    def _fetch(self, name: str) -> Path:
        if self.revision is not None:
            return download(self.id, name, self.revision)
        if not (self.folder / name).is_file():
            raise LoadError(f"{self.folder / name} is missing.")
        return self.folder / name


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
