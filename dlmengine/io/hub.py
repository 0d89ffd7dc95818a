"""Downloads from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from dlmengine.errors import LoadError
from dlmengine.io.files import PathLike, reading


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
