"""A checkpoint's files, in a folder or on the hub. No code of theirs is fetched or run."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from dlmengine.errors import LoadError
from dlmengine.io.files import PathLike, read_json, reading
from dlmengine.io.hub import download, download_matching, served_commit
from dlmengine.loading import adapter
from dlmengine.loading.tensors import TensorFiles

logger = logging.getLogger(__name__)

# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CONFIG_FILES = ["config.json", "generation_config.json", adapter.CONFIG_FILE]
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


class Source:
    """A folder, or a repository on the hub of which the small files have been fetched."""

    def __init__(self, source: PathLike, revision: str | None) -> None:
        folder = Path(source).expanduser()
        self.revision: str | None = None
        if folder.is_dir():
            if revision is not None:
                raise LoadError(f"{source} is a folder, so it has no revision {revision!r}.")
            self.folder, self.id = folder.absolute(), folder.resolve().name
        elif not isinstance(source, str) or source.startswith(("/", ".", "~")) or folder.exists():
            raise LoadError(f"There is no checkpoint folder at {source}.")
        else:
            small = [*CONFIG_FILES, *WEIGHT_FILES[1::2], *TOKENIZER_FILES]
            self.revision = served_commit(source, ["config.json", adapter.CONFIG_FILE], revision)
            self.folder, self.id = download_matching(source, small, self.revision), source

    @property
    def name(self) -> str:
        """In lower case, and without its owner."""
        path = self.folder.resolve()
        name = path.parts[-3] if path.parent.name == "snapshots" else path.name  # the hub's cache
        return name.rpartition("--")[2].casefold()

    @cached_property
    def weight_files(self) -> list[Path]:
        reasons = []
        for name in WEIGHT_FILES:
            if name.endswith(".json"):
                if (self.folder / name).is_file():
                    return self._shards(self.folder / name)
                continue
            try:
                path = self._fetch(name)
            except LoadError as failure:
                reasons.append(failure)
                continue
            if (self.folder / f"{name}.index.json").is_file():
                logger.warning("%s: reading %s, and not the shard index beside it.", self.id, name)
            return [path]
        if any(self.folder.glob("*-of-*")):
            raise LoadError(
                f"{self.id} has shards, but their index, {WEIGHT_FILES[1]}, is missing."
            )
        raise LoadError(f"{self.id} has no weights that can be read. {reasons[0]}")

    def _shards(self, index: Path) -> list[Path]:
        with reading(index):
            shards = sorted(set(read_json(index)["weight_map"].values()))
        try:
            return [self._fetch(Path(shard).name) for shard in shards]
        except LoadError as failure:
            raise LoadError(f"{failure} The index {index.name} lists it.") from None

    def _fetch(self, name: str) -> Path:
        if self.revision is not None:
            return download(self.id, name, self.revision)
        if not (self.folder / name).is_file():
            raise LoadError(f"{self.folder / name} is missing.")
        return self.folder / name


class Checkpoint(Source):
    """Opening one reads its config. The weights are fetched only when first needed.

    An adapter is merged into the weights beside it or, with none there, into those of its `base`.
    """

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        super().__init__(source, revision)
        self.base: Source = self
        self.adapter_config = self._adapter_config()
        if self.adapter_config is not None and not self._has_own_weights():
            self.base = self._base(self.adapter_config)
        self.config = read_json(self.base.folder / "config.json")
        if (generation := self.base.folder / "generation_config.json").is_file():
            self.config["generation_config"] = read_json(generation)

    @property
    def tokenizer_folder(self) -> Path:
        has_own = any((self.folder / name).is_file() for name in ("tokenizer.json", "vocab.json"))
        return self.folder if has_own else self.base.folder

    @property
    def files(self) -> list[Path]:
        return self.base.weight_files

    @cached_property
    def adapter_files(self) -> list[Path]:
        if self.adapter_config is None:
            return []
        reasons = []
        for name in adapter.WEIGHT_FILES:
            try:
                return [self._fetch(name)]
            except LoadError as failure:
                reasons.append(failure)
        raise reasons[0]

    @cached_property
    def tensors(self) -> TensorFiles:
        return TensorFiles(self.files)

    @property
    def contents(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """Each tensor's file and shape."""
        return self.tensors.contents

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self.contents.items()}

    def read(self, name: str) -> Tensor:
        tensor, path = self.tensors.read(name), self.contents[name][0]
        if tensor.dtype not in FLOATS:
            raise LoadError(f"{path}: {name} is quantised to {tensor.dtype}. Only floats load.")
        return tensor if self._adapter is None else self._adapter.merged(name, tensor)

    def check_ties(self, ties: Mapping[str, str]) -> None:
        """The model uses each value in place of its key, which is right only if they agree."""
        for copy, original in ties.items():
            if self._adapter is not None and (copy in self._adapter or original in self._adapter):
                raise LoadError(f"The adapter changes {original} or {copy}, which are tied.")
            if copy in self.shapes and not torch.equal(self.read(copy), self.read(original)):
                raise LoadError(
                    f"{self.id}: tie_word_embeddings is true, but {copy} differs from {original}."
                )

    @cached_property
    def _adapter(self) -> adapter.Adapter | None:
        if self.adapter_config is None:
            return None
        return adapter.Adapter(self.adapter_config, self.adapter_files[0], self.shapes)

    def _adapter_config(self) -> adapter.AdapterConfig | None:
        if (path := self.folder / adapter.CONFIG_FILE).is_file():
            return adapter.AdapterConfig.read(path)
        for name in adapter.WEIGHT_FILES:
            if (self.folder / name).is_file():
                raise LoadError(f"{self.folder / name} is an adapter, but {path.name} is missing.")
        return None

    def _has_own_weights(self) -> bool:
        is_there = self.revision or any((self.folder / name).is_file() for name in WEIGHT_FILES)
        return bool(is_there) and (self.folder / "config.json").is_file()

    def _base(self, config: adapter.AdapterConfig) -> Source:
        if not (source := config.base_model_name_or_path):
            raise LoadError(f"{self.id} is an adapter, and base_model_name_or_path names no model.")
        try:
            base = Source(source, config.revision)
        except LoadError as failure:
            raise LoadError(
                f"{self.id} is an adapter whose base cannot be had. {failure}"
            ) from None
        if (base.folder / adapter.CONFIG_FILE).is_file():
            raise LoadError(f"The base of the adapter {self.id}, {source}, has an adapter too.")
        return base
