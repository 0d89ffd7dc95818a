"""Downloads from the Hugging Face hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlmengine.errors import LoadError
from dlmengine.io.files import PathLike, reading

LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def split_hub_path(source: PathLike, kind: str) -> tuple[str, str]:
    """Split "owner/repo/sub/folder", given that nothing on disk has that name."""
    parts = str(source).split("/")
    if not isinstance(source, str) or len(parts) < 2 or parts[0] in ("", ".", "..", "~"):
        raise LoadError(f"There is no {kind} at {source}.")
    return "/".join(parts[:2]), "/".join(parts[2:])


def download(repo: str, name: str, revision: str | None = None, repo_type: str = "model") -> Path:
    return download_first(repo, [name], revision, repo_type)


def download_first(
    repo: str, names: list[str], revision: str | None = None, repo_type: str = "model"
) -> Path:
    """The first of `names` that the repository has or, offline, that the cache has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with _explained(repo, revision, names[0]):
        failures = []
        for name in names:
            try:
                return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))
            except EntryNotFoundError as failure:
                failures.append(failure)
        raise failures[0]


def download_existing(repo: str, names: Iterable[str], revision: str | None = None) -> Path:
    """Fetch those of `names` that the repository has, and return its folder in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class BytesOnly(tqdm):
        """Drawn only once bytes arrive, so that a cached model loads in silence."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            return self.unit == "B" and self.n > 0 and super().display(msg, pos)

    patterns = [glob.escape(name) for name in names]
    with _explained(repo, revision, "a file"):
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, tqdm_class=BytesOnly
            )
        )


@contextmanager
def _explained(repo: str, revision: str | None, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    with reading(f"{name} from {repo}, which did not download"):
        try:
            yield
        except errors.GatedRepoError as failure:
            raise LoadError(
                f"{repo} is gated. Ask for access on its page on the hub, then {LOG_IN}."
            ) from failure
        except errors.RepositoryNotFoundError as failure:
            raise LoadError(
                f"{repo} is neither on disk nor on the hub. Check the spelling or, if the "
                f"repository is private, {LOG_IN}."
            ) from failure
        except errors.RevisionNotFoundError as failure:
            raise LoadError(f"{repo} has no branch, tag or commit {revision!r}.") from failure
        except errors.LocalEntryNotFoundError:
            raise  # a subclass of the next, and its own message says why the hub was not reached
        except errors.EntryNotFoundError as failure:
            raise LoadError(f"{repo} has no {name}.") from failure
