"""Reads our own SAE files and those of SAELens, sparsify and dictionary_learning."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from dlmengine.errors import LoadError, check_format, validate
from dlmengine.files import (
    PathLike,
    download_matching,
    read_json,
    read_tensors,
    reading,
    split_hub_path,
)
from dlmengine.sae.model import FILE_NAME, FORMAT, SAE, Normalization


def load_sae(source: PathLike) -> SAE:
    """Open the SAE in a folder, or at "owner/repo/sub/folder" on the hub."""
    folder = Path(source).expanduser()
    if folder.exists():
        folder = (folder.parent if folder.is_file() else folder).resolve()
        location = str(folder)
    else:
        repo, inside = split_hub_path(source, "SAE")
        names = [*_READERS, "cfg.json", "config.json"]
        folder = download_matching(repo, [Path(inside, name).as_posix() for name in names]) / inside
        location = str(source)

    for name, read in _READERS.items():
        if (folder / name).is_file():
            with reading(folder / name):
                sae = read(folder / name)
            _check_shapes(sae, folder / name)
            return replace(sae, location=location)
    nested = sorted(str(path.parent) for name in _READERS for path in folder.rglob(name))
    hint = f" Did you mean {nested[0]}?" if nested else ""
    raise LoadError(f"{source} holds none of {', '.join(_READERS)}.{hint}")


def _check_shapes(sae: SAE, path: Path) -> None:
    features, width = sae.w_dec.shape[0], sae.w_dec.shape[-1]
    shapes = {"w_enc": (features, width), "w_dec": (features, width), "b_dec": (width,)}
    for name, tensor in sae.tensors().items():
        if tensor.shape != shapes.get(name, (features,)) or not tensor.isfinite().all():
            raise LoadError(f"{path}: {name} {list(tensor.shape)} is misshapen or not finite.")
    if sae.k is not None and sae.k > features:
        raise LoadError(f"{path}: k is {sae.k}, but there are only {features} features.")


def _exactly(tensors: dict[str, Tensor], names: list[str], path: Path) -> list[Tensor]:
    """An extra tensor means extra maths, so it is refused like a missing one."""
    for name in sorted(set(tensors) ^ set(names)):
        fault = "is missing" if name in names else "belongs to maths that dlmengine lacks"
        raise LoadError(f"{path}: the tensor {name} {fault}.")
    return [tensors[name].float().contiguous() for name in names]


def _layer_of(hook: str, path: Path, is_input: bool = False) -> int:
    """The block whose output a hook name or module path means."""
    found = re.fullmatch(r"(?:\w+\.)*(?:blocks|layers?|h)\.(\d+)(?:\.hook_resid_(pre|post))?", hook)
    if not found:
        raise LoadError(f"{path} reads {hook}, which is not the residual stream between blocks.")
    layer = int(found[1]) - (is_input or found[2] == "pre")
    if layer < 0:
        raise LoadError(f"{path} reads the input of {hook}; only a block's output can be steered.")
    return layer


class _Own(BaseModel):
    layer: int | None
    k: PositiveInt | None
    normalization: Normalization


def _read_own(path: Path) -> SAE:
    tensors, metadata = read_tensors(path)
    check_format(metadata.get("format"), FORMAT, path)
    return SAE(**tensors, **validate(_Own, metadata, path).model_dump())  # type: ignore[arg-type]


class _SAELens(BaseModel):
    architecture: Literal["standard", "jumprelu", "topk"] = "standard"
    activation_fn_str: Literal["relu", "topk"] = "relu"
    k: PositiveInt | None = None
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: Normalization = "none"
    reshape_activations: Literal["none"] = "none"
    hook_name: str | None = None


def _read_saelens(path: Path) -> SAE:
    raw = read_json(path.with_name("cfg.json"))
    # Version 6 moved or renamed these.
    moved = {
        "hook_name": raw.get("metadata", {}).get("hook_name") or raw.get("hook_point"),
        "activation_fn_str": raw.get("activation_fn", "relu"),
        "k": (raw.get("activation_fn_kwargs") or {}).get("k"),
    }
    raw["normalize_activations"] = raw.get("normalize_activations") or "none"
    config = validate(_SAELens, moved | raw, path.with_name("cfg.json"))
    is_topk = "topk" in (config.architecture, config.activation_fn_str)
    if is_topk and config.k is None:
        raise LoadError(f"{path.with_name('cfg.json')}: k is missing.")

    tensors = read_tensors(path)[0]
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors and (tensors[name] == 1).all():
            del tensors[name]
    names = ["W_enc", "b_enc", "W_dec", "b_dec"]
    names += ["threshold"] * (config.architecture == "jumprelu")
    columns, b_enc, w_dec, b_dec, *threshold = _exactly(tensors, names, path)
    w_enc = columns.T.contiguous()
    if config.apply_b_dec_to_input:
        b_enc = b_enc - w_enc @ b_dec
    if is_topk and config.rescale_acts_by_decoder_norm:
        lengths = w_dec.norm(dim=1, keepdim=True)
        w_enc, b_enc, w_dec = w_enc * lengths, b_enc * lengths[:, 0], w_dec / lengths
    return SAE(
        w_enc,
        b_enc,
        w_dec,
        b_dec,
        layer=_layer_of(config.hook_name, path) if config.hook_name else None,
        k=config.k if is_topk else None,
        threshold=threshold[0] if threshold else None,
        normalization=config.normalize_activations,
    )


class _Sparsify(BaseModel):
    k: PositiveInt
    activation: Literal["topk"] = "topk"
    transcode: Literal[False] = False
    skip_connection: Literal[False] = False


def _read_sparsify(path: Path) -> SAE:
    config = validate(_Sparsify, read_json(path.with_name("cfg.json")), path.with_name("cfg.json"))
    names = ["encoder.weight", "encoder.bias", "W_dec", "b_dec"]
    w_enc, b_enc, w_dec, b_dec = _exactly(read_tensors(path)[0], names, path)
    # Only the folder's name records the hook point, and users rename folders.
    hook = path.parent.name
    names_a_module = re.search(r"(^|\.)(blocks|layers?|h)\.\d+|^embed_", hook)
    layer = _layer_of(hook, path) if names_a_module else None
    return SAE(w_enc, b_enc - w_enc @ b_dec, w_dec, b_dec, layer, config.k)


class _Trainer(BaseModel):
    dict_class: Literal["AutoEncoderTopK"]
    k: PositiveInt
    layer: int | None = None
    submodule_name: str | None = None


class _Buffer(BaseModel):
    io: Literal["in", "out"] = "out"


class _DictionaryLearning(BaseModel):
    trainer: _Trainer
    buffer: _Buffer = _Buffer()


def _read_dictionary_learning(path: Path) -> SAE:
    config_path = path.with_name("config.json")
    config = validate(_DictionaryLearning, read_json(config_path), config_path)
    trainer = config.trainer
    if re.search("mlp|attn|attention|embed|resid_mid", trainer.submodule_name or "", re.IGNORECASE):
        raise LoadError(f"{path} reads {trainer.submodule_name}, not the residual stream.")
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    state = {name: value for name, value in state.items() if name not in ("k", "threshold")}
    names = ["encoder.weight", "encoder.bias", "decoder.weight", "b_dec"]
    w_enc, b_enc, columns, b_dec = _exactly(state, names, path)
    layer = trainer.layer
    if layer is not None:
        layer = _layer_of(f"blocks.{layer}", path, is_input=config.buffer.io == "in")
    return SAE(w_enc, b_enc - w_enc @ b_dec, columns.T.contiguous(), b_dec, layer, trainer.k)


# The libraries share config names, so the weights file tells them apart.
_READERS: dict[str, Callable[[Path], SAE]] = {
    FILE_NAME: _read_own,
    "sae_weights.safetensors": _read_saelens,
    "sae.safetensors": _read_sparsify,
    "ae.pt": _read_dictionary_learning,
}
