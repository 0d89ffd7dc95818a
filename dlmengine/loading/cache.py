"""Packed weights on disk, so that a model is packed once and mapped at every later load.

A file is one line of JSON, and then each matrix's tensors in the order that the model
asks for them. It is only ever replaced whole, so a process that has it mapped is never disturbed.
"""

import json
import logging
import mmap
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from dlmengine import __version__
from dlmengine.errors import Error
from dlmengine.io.files import replacing
from dlmengine.io.hashing import digest
from dlmengine.layers.packed import Arena, Packed
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.steering.records import ModelIdentity

logger = logging.getLogger(__name__)

VERSION = 1
SUFFIX = ".packed"
VARIABLE = "DLMENGINE_CACHE"
LEAST_BYTES = 2**26  # a smaller model is packed in no time
MOST_FLOAT_BYTES = 2**30  # floats are only laid out anew, which is not worth more disk than this
SPARE_BYTES = 2**31  # of the disk, which the cache leaves free
HEADER_BYTES = 2**15  # room for any path
UNREADABLE = OSError, ValueError, KeyError, TypeError


def cache_folder() -> Path | None:
    """None if the cache is off."""
    if (given := os.environ.get(VARIABLE, "")).lower() in ("off", "0"):
        return None
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(given or home / "dlmengine").expanduser()


def file_for(checkpoint: Checkpoint, format: str | None, size: int) -> "CachedWeights | None":
    """None if weights of so many bytes are not to be kept."""
    folder = cache_folder()
    if folder is None or size < LEAST_BYTES or (format is None and size > MOST_FLOAT_BYTES):
        return None
    return CachedWeights(folder, checkpoint, format or "float32")


class CachedWeights:
    """One checkpoint's file for one format. A changed checkpoint takes the place of its old one."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, format: str) -> None:
        adapter = checkpoint.adapter
        paths = map(Path.resolve, [*checkpoint.files, *([adapter.path] if adapter else [])])
        place = str(checkpoint.folder.resolve())
        self.path = folder / f"{checkpoint.name[:100]}-{format}-{digest(place)}{SUFFIX}"
        # Unlike the time of modification, that of the last change cannot be set back.
        stamps = [(str(p), p.stat().st_size, p.stat().st_ctime_ns) for p in paths]
        settings = [__version__, checkpoint.config, adapter and adapter.config.applied()]
        self._header = {"format": VERSION, "folder": place, "source": digest([stamps, settings])}

    def open(self) -> tuple[Arena, ModelIdentity] | None:
        """The matrices' memory, unless the file is missing, cut short or of another source."""
        with suppress(*UNREADABLE), self.path.open("rb") as file:
            header = json.loads(file.read(HEADER_BYTES))
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            if header == header | self._header | {"bytes": len(mapped)}:
                with suppress(AttributeError, OSError):  # only some systems have huge pages
                    mapped.madvise(mmap.MADV_HUGEPAGE)
                memory = np.frombuffer(mapped, np.uint8, offset=HEADER_BYTES)
                return Arena(memory), ModelIdentity.model_validate(header["identity"])
        return None

    def write(self, matrices: Sequence[Packed], identity: ModelIdentity) -> None:
        """A failure costs only the next load's time, so it is a warning."""
        tensors = [tensor for matrix in matrices for tensor in matrix.tensors]
        size = HEADER_BYTES + sum(t.nbytes + -t.nbytes % Arena.LINE for t in tensors)
        header = self._header | {"bytes": size, "identity": identity.model_dump(mode="json")}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.parent / ".lock", timeout=0):
                for stale in [self.path, *_abandoned(self.path.parent)]:
                    stale.unlink(missing_ok=True)
                if shutil.disk_usage(self.path.parent).free < size + SPARE_BYTES:
                    raise Error(f"The disk has too little room for {size / 1e9:.1f} GB.")
                logger.info("Keeping the packed weights in %s", self.path)
                with replacing(self.path) as draft, draft.open("wb") as file:
                    file.write(json.dumps(header).encode().ljust(HEADER_BYTES - 1) + b"\n")
                    for tensor in tensors:
                        file.write(tensor.numpy().data)
                        file.write(bytes(-tensor.nbytes % Arena.LINE))
        except Timeout:
            logger.info("Another process is writing to %s.", self.path.parent)
        except (OSError, Error) as failure:
            logger.warning(
                "The packed weights were not cached. %s Set %s to another folder, or to off.",
                failure,
                VARIABLE,
            )


def _abandoned(folder: Path) -> Iterator[Path]:
    """What crashes left, and the files of checkpoints that are gone."""
    yield from folder.glob(f".*{SUFFIX}.*.partial")
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(*UNREADABLE), path.open("rb") as file:
            if not Path(json.loads(file.read(HEADER_BYTES))["folder"]).exists():
                yield path
