"""A hash of all that a checkpoint's output depends on. Stored jobs hold it: it must not change."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dlmengine.backbones.families import parsed
from dlmengine.errors import LoadError
from dlmengine.io.hashing import digest, raw_bytes
from dlmengine.loading.checkpoint import TOKENIZER_FILES, VOCABULARY_FILES, Checkpoint
from dlmengine.loading.tensors import TensorFiles, file_version

logger = logging.getLogger(__name__)


class CheckpointDigest:
    """Of a checkpoint that was just loaded. Its files are read again only for `value`."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        self.id, adapter = checkpoint.id, checkpoint.adapter
        self.settings = [parsed(checkpoint.config).applied(), adapter and adapter.config.applied()]
        self.weights = [checkpoint.files, [adapter.path] if adapter else []]
        self.texts = [] if tokenizer is None else _tokenizer_files(Path(tokenizer.name_or_path))
        self.versions = {path: file_version(path) for path in [*self.weights[1], *self.texts]}
        self.versions |= checkpoint.tensors.versions

    @cached_property
    def value(self) -> str:
        logger.info("Hashing the weights of %s", self.id)
        self._check_unchanged()
        tensors = [_hash_tensors(paths) for paths in self.weights]
        texts = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in self.texts}
        self._check_unchanged()
        return digest([self.settings, tensors, texts])

    def _check_unchanged(self) -> None:
        if any(file_version(path) != version for path, version in self.versions.items()):
            raise LoadError(f"The files of {self.id} changed after it was loaded: load it again.")


def _tokenizer_files(folder: Path) -> list[Path]:
    """Only those that are read, since a cache may or may not hold the others."""
    names = TOKENIZER_FILES + ([] if (folder / "tokenizer.json").is_file() else VOCABULARY_FILES)
    return [folder / name for name in names if (folder / name).is_file()]


def _hash_tensors(paths: list[Path]) -> dict[str, str]:
    files = TensorFiles(paths)

    def hashed(name: str) -> str:
        tensor = files.read(name)
        content = hashlib.sha256(raw_bytes(tensor.detach().flatten().view(torch.uint8)))
        return f"{tensor.dtype} {list(tensor.shape)} {content.hexdigest()}"

    # hashlib releases the GIL. Each thread keeps one tensor's pages resident.
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        return dict(zip(files.contents, pool.map(hashed, files.contents), strict=True))
