"""Finds an SAE's files, and the reader for them: ours, or another library's."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, PositiveInt
from safetensors import safe_open

from dlmengine.errors import LoadError, check_format, validate
from dlmengine.io.files import PathLike, read_tensors, reading
from dlmengine.io.hub import download_existing, split_hub_path
from dlmengine.sae import dictionary_learning, saelens, sparsify
from dlmengine.sae.model import FILE_NAME, FORMAT, SAE, Normalization

logger = logging.getLogger(__name__)

_CONFIGS = ("cfg.json", "config.json")


def load_sae(source: PathLike) -> SAE:
    """Open the SAE in a folder or a weights file, on disk or at "owner/repo/path" on the hub."""
    path = Path(source).expanduser()
    is_local = path.exists()
    if not is_local:
        path = _download(source)
    elif path.is_file():
        path = path.parent.resolve() / path.name  # in the hub's cache, a file links to a bare blob
    else:
        path = path.resolve()
    if path.name in _CONFIGS:
        path = path.parent
    weights = path if path.is_file() else _weights_in(path, source)
    with reading(weights):
        sae = _reader_of(weights)(weights)
    _check_shapes(sae, weights)
    return replace(sae, location=str(path if is_local else source))


def _download(source: PathLike) -> Path:
    repo, inside = split_hub_path(source, "SAE")
    path = Path(inside)
    if path.suffix in (".safetensors", ".pt"):
        # dictionary_learning keeps a checkpoint's config one folder up.
        wanted = [path, *(folder / name for folder in path.parents[:2] for name in _CONFIGS)]
    else:
        wanted = [path / name for name in (*_READERS, *_CONFIGS)]
    found = download_existing(repo, [file.as_posix() for file in wanted]) / inside
    if not found.exists():
        raise LoadError(f"There is no SAE at {source}.")
    return found


def _weights_in(folder: Path, source: PathLike) -> Path:
    present = [name for name in _READERS if (folder / name).is_file()]
    if not present:
        nested = sorted(str(path.parent) for name in _READERS for path in folder.rglob(name))
        hint = f" Did you mean {nested[0]}?" if nested else ""
        raise LoadError(f"{source} holds none of {', '.join(_READERS)}.{hint}")
    if len(present) > 1:
        logger.warning(
            "%s holds %s. Opening the first: name a file to choose.", source, ", ".join(present)
        )
    return folder / present[0]


def _reader_of(path: Path) -> Callable[[Path], SAE]:
    if path.name in _READERS:
        return _READERS[path.name]
    if path.suffix == ".pt":
        return dictionary_learning.read
    if path.suffix == ".safetensors":
        by_encoder = {"w_enc": _read_own, "W_enc": saelens.read, "encoder.weight": sparsify.read}
        with safe_open(path, "pt") as file:
            for name in by_encoder.keys() & file.keys():
                return by_encoder[name]
    raise LoadError(f"{path} is not an SAE's weights. Name those, or their folder.")


def _check_shapes(sae: SAE, path: Path) -> None:
    features, width = sae.w_dec.shape[0], sae.w_dec.shape[-1]
    shapes = {"w_enc": (features, width), "w_dec": (features, width), "b_dec": (width,)}
    for name, tensor in sae.tensors().items():
        if tensor.shape != shapes.get(name, (features,)) or not tensor.isfinite().all():
            raise LoadError(f"{path}: {name} {list(tensor.shape)} is misshapen or not finite.")
    if sae.k is not None and sae.k > features:
        raise LoadError(f"{path}: k is {sae.k}, but there are only {features} features.")


class _Own(BaseModel):
    layer: int | None
    k: PositiveInt | None
    normalization: Normalization


def _read_own(path: Path) -> SAE:
    tensors, metadata = read_tensors(path)
    check_format(metadata.get("format"), FORMAT, path)
    config = validate(_Own, metadata, path)
    return SAE(**tensors, **config.model_dump())  # type: ignore[arg-type]


# The libraries share config names, so the weights file tells them apart.
_READERS: dict[str, Callable[[Path], SAE]] = {
    FILE_NAME: _read_own,
    "sae_weights.safetensors": saelens.read,
    "sae.safetensors": sparsify.read,
    "ae.pt": dictionary_learning.read,
}
