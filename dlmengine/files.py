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


def split_hub_path(source: PathLike, kind: str) -> tuple[str, str]:
    """Split "owner/repo/sub/folder", given that nothing on disk has that name."""
    parts = str(source).split("/")
    if not isinstance(source, str) or len(parts) < 2 or parts[0] in ("", ".", "..", "~"):
        raise LoadError(f"There is no {kind} at {source}.")
    return "/".join(parts[:2]), "/".join(parts[2:])


def download(repo: str, name: str, revision: str | None = None, repo_type: str = "model") -> Path:
    from huggingface_hub import hf_hub_download

    with reading(f"{name} from {repo}, which is not on disk and did not download"):
        return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))


def served_commit(repo: str, names: list[str], revision: str | None = None) -> str:
    """The commit from which the first of `names` that the repository has is served. A mirror's
    record of a branch can be ahead of its files, and then names a commit that it cannot list."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with reading(f"{repo}, which is not a folder and did not download"):
        failures = []
        for name in names:
            try:
                return Path(hf_hub_download(repo, name, revision=revision)).parent.name
            except EntryNotFoundError as failure:
                failures.append(failure)
        raise failures[0]


def download_matching(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    """Fetch whichever of `patterns` the repository has, and return its folder in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class BytesOnly(tqdm):
        """Drawn only once bytes arrive, so that a cached model loads in silence."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            return self.unit == "B" and self.n > 0 and super().display(msg, pos)

    with reading(f"{repo}, which is not a folder and did not download"):
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, tqdm_class=BytesOnly
            )
        )
