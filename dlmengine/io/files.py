"""Reading files from disk and the hub, and writing them so that a crash leaves the old ones."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlmengine.errors import Error, LoadError

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name `what` in any failure: parsers and the hub client raise many unrelated types."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as failure:
        # transformers 4 imports protobuf while it handles any failure of a tokenizer.
        is_masked = isinstance(failure, ImportError) and "protobuf" in str(failure)
        cause = (failure.__context__ if is_masked else None) or failure
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0]
        raise LoadError(f"Cannot read {what}: {reason}") from failure


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    target = Path(path).expanduser()
    draft = target.parent / f".{target.name}.{os.getpid()}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as failure:
        raise Error(f"Cannot write {target}: {failure.strerror}.") from failure
    finally:
        if draft.exists():
            draft.unlink()


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        data = json.loads(path.read_bytes())
    if not isinstance(data, dict):
        raise LoadError(f"{path} does not hold a JSON object.")
    return data


def write_json(path: Path, data: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(data, indent=1) + "\n")


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """Return a safetensors file's tensors, and the metadata that `write_tensors` gave it."""
    from safetensors import safe_open

    with reading(path), safe_open(path, "pt") as file:
        # Cloned, so that nothing depends on the file staying as it is.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, dict(json.loads((file.metadata() or {}).get("dlmengine", "{}")))


def write_tensors(path: PathLike, tensors: Mapping[str, "Tensor"], metadata: object) -> None:
    from safetensors.torch import save

    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.write_bytes(save(own, {"dlmengine": json.dumps(metadata)}))
