"""A checkpoint's files, in a folder or on the hub. No code of theirs is fetched or run."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from dlmengine.errors import InputError, LoadError
from dlmengine.io.files import PathLike, read_json, reading
from dlmengine.io.hub import download, download_existing, download_first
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
CONFIG_FILES = ["config.json", adapter.CONFIG_FILE]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
VOCABULARY_FILES = ["vocab.json", "merges.txt", "added_tokens.json"]  # in place of tokenizer.json
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Source:
    """A folder, or a repository on the hub. A file is fetched only once it is needed."""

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
            # The other files come from this one's commit, even if the branch moves meanwhile.
            self._config = download_first(source, CONFIG_FILES, revision)
            self.folder, self.id = self._config.parent, source
            self.revision = self.folder.name

    @property
    def name(self) -> str:
        """In lower case, and without its owner."""
        path = self.folder.resolve()
        name = path.parts[-3] if path.parent.name == "snapshots" else path.name  # the hub's cache
        return name.rpartition("--")[2].casefold()

    @property
    def location(self) -> str:
        """What opens it again, from any working directory."""
        return self.id if self.revision else str(self.folder.resolve())

    def fetch(self, *names: str) -> list[Path]:
        """Those of the files that exist. A download that fails is an error."""
        paths = [self.folder / name for name in names]
        if self.revision is not None and not all(path.is_file() for path in paths):
            # With the config among them something matches, or the client would warn.
            download_existing(self.id, [self._config.name, *names], self.revision)
        return [path for path in paths if path.is_file()]

    def first(self, names: Sequence[str]) -> Path:
        for name in names:
            if found := self.fetch(name):
                return found[0]
        return self.required(names[0])

    def required(self, name: str) -> Path:
        if self.revision is not None:
            return download(self.id, name, self.revision)
        if not (self.folder / name).is_file():
            raise LoadError(f"{self.folder / name} is missing.")
        return self.folder / name

    @cached_property
    def has_tokenizer(self) -> bool:
        """Asking fetches it."""
        if self.folder / "tokenizer.json" in self.fetch(*TOKENIZER_FILES):
            return True
        return self.folder / "vocab.json" in self.fetch(*VOCABULARY_FILES)

    @cached_property
    def weight_files(self) -> list[Path]:
        try:
            path = self.first(WEIGHT_FILES)
        except LoadError as failure:
            if self.revision is None and any(self.folder.glob("*-of-*")):
                raise LoadError(
                    f"{self.id} has shards, but their index, {WEIGHT_FILES[1]}, is missing."
                ) from None
            raise LoadError(f"{self.id} has no weights that can be read. {failure}") from None
        if path.suffix != ".json":
            if Path(f"{path}.index.json").is_file():
                logger.warning("%s: reading %s, and not the shard index.", self.id, path.name)
            return [path]
        with reading(path):
            shards = sorted({Path(shard).name for shard in read_json(path)["weight_map"].values()})
        self.fetch(*shards)  # in parallel
        try:
            return [self.required(shard) for shard in shards]
        except LoadError as failure:
            raise LoadError(f"{failure} The index {path.name} lists it.") from None


class Checkpoint(Source):
    """Opening one reads its config and any adapter. The weights are fetched when first needed.

    An adapter is merged into the weights of `base`, those beside it, or those that it names.
    """

    def __init__(
        self, source: PathLike, revision: str | None = None, base: PathLike | None = None
    ) -> None:
        super().__init__(source, revision)
        self.fetch(*CONFIG_FILES)
        self.adapter = self._open_adapter()
        if self.adapter is None and base is not None:
            raise InputError(f"base is for adapters, and {self.id} has no {adapter.CONFIG_FILE}.")
        self.base = self if self.adapter is None else self._open_base(self.adapter.config, base)
        self.config = read_json(self.base.folder / "config.json")
        for path in self.fetch("generation_config.json") or self.base.fetch(
            "generation_config.json"
        ):
            self.config["generation_config"] = read_json(path)
        if self.adapter is not None:
            self.config = self.adapter.adapted_config(self.config)

    @property
    def tokenizer_folder(self) -> Path | None:
        return next((each.folder for each in (self, self.base) if each.has_tokenizer), None)

    @property
    def files(self) -> list[Path]:
        return self.base.weight_files

    @cached_property
    def tensors(self) -> TensorFiles:
        return TensorFiles(self.files)

    @property
    def contents(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """Each stored tensor's file and shape."""
        return self.tensors.contents

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that `read` gives."""
        stored = {name: shape for name, (_, shape) in self.contents.items()}
        return stored if self.adapter is None else self.adapter.adapted_shapes(stored)

    def read(self, name: str) -> Tensor:
        if self.adapter is None:
            return self._read_stored(name)
        stored = name if name in self.contents else self.adapter.untied[name]
        return self.adapter.merged(name, self._read_stored(stored))

    def check_ties(self, ties: Mapping[str, str]) -> None:
        """The model uses each value in place of its key, which is right only if they agree."""
        for copy, original in ties.items():
            if self.adapter is not None and self.adapter.unties(copy, original):
                raise LoadError(
                    f"The adapter changes {original} or {copy}, which this model needs tied."
                )
            if copy in self.contents and not torch.equal(*map(self._read_stored, (copy, original))):
                raise LoadError(
                    f"{self.id}: tie_word_embeddings is true, but {copy} differs from {original}."
                )

    def _read_stored(self, name: str) -> Tensor:
        tensor, path = self.tensors.read(name), self.contents[name][0]
        if tensor.dtype not in FLOATS:
            raise LoadError(f"{path}: {name} is quantised to {tensor.dtype}. Only floats load.")
        return tensor

    def _open_adapter(self) -> adapter.Adapter | None:
        if (path := self.folder / adapter.CONFIG_FILE).is_file():
            config = adapter.AdapterConfig.read(path)
            return adapter.Adapter(config, self.first(adapter.WEIGHT_FILES))
        for name in adapter.WEIGHT_FILES:
            if (self.folder / name).is_file():
                raise LoadError(f"{self.folder / name} is an adapter, but {path.name} is missing.")
        return None

    def _open_base(self, config: adapter.AdapterConfig, given: PathLike | None) -> Source:
        has_config = (self.folder / "config.json").is_file()
        if given is None and has_config and any(map(self.fetch, WEIGHT_FILES)):
            return self
        source, cure = given or config.base_model_name_or_path, "Name it with base= or --base."
        if not source:
            raise LoadError(
                f"{self.id} is an adapter, and base_model_name_or_path names no model. {cure}"
            )
        try:
            base = Source(source, None if given else config.revision)
        except LoadError as failure:
            raise LoadError(
                f"{self.id} is an adapter whose base cannot be had. {failure} {cure}"
            ) from None
        if base.fetch(adapter.CONFIG_FILE):
            raise LoadError(f"The base of the adapter {self.id}, {source}, has an adapter too.")
        return base
