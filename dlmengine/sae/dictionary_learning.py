"""dictionary_learning's files, which DLM-Scope's also are."""

import re
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt

from dlmengine.errors import LoadError, validate
from dlmengine.io.files import read_json
from dlmengine.sae.model import SAE
from dlmengine.sae.reading import batch_threshold, check_agree, exactly, layer_of


class _Trainer(BaseModel):
    dict_class: Literal["AutoEncoderTopK", "BatchTopKSAE", "MatryoshkaBatchTopKSAE"]
    k: PositiveInt
    activation_dim: int | None = None
    dict_size: int | None = None
    layer: int | None = None
    submodule_name: str | None = None


class _Buffer(BaseModel):
    io: Literal["in", "out"] = "out"


class _Config(BaseModel):
    trainer: _Trainer
    buffer: _Buffer = _Buffer()


def read(path: Path) -> SAE:
    where = path.with_name("config.json")
    if path.parent.name == "checkpoints" and not where.exists():
        where = path.parent.with_name("config.json")
    config = validate(_Config, read_json(where), where)
    trainer, buffer = config.trainer, config.buffer
    label = (trainer.submodule_name or "").lower()
    if re.search("mlp|attn|attention|embed|resid_mid", label):
        raise LoadError(f"{path} reads {trainer.submodule_name}, not the residual stream.")
    layer = trainer.layer
    if layer is not None:
        layer = layer_of(f"blocks.{layer}", path, buffer.io == "in" or "resid_pre" in label)

    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    k = int(state.pop("k", trainer.k))
    is_topk = trainer.dict_class == "AutoEncoderTopK"
    if is_topk:
        state.pop("threshold", None)  # which that class does not use unless it is asked to
    gate = [] if is_topk else ["threshold"]
    if trainer.dict_class == "MatryoshkaBatchTopKSAE":
        state.pop("group_sizes", None)  # in use, all groups are on
        names = ["W_enc", "b_enc", "W_dec", "b_dec"]
        columns, b_enc, w_dec, b_dec, *saved = exactly(state, names + gate, path)
        w_enc = columns.T.contiguous()
    else:
        names = ["encoder.weight", "encoder.bias", "decoder.weight", "b_dec"]
        w_enc, b_enc, columns, b_dec, *saved = exactly(state, names + gate, path)
        w_dec = columns.T.contiguous()
    check_agree(
        path,
        k=(trainer.k, k),
        activation_dim=(trainer.activation_dim, len(b_dec)),
        dict_size=(trainer.dict_size, len(b_enc)),
    )
    threshold = None if is_topk else batch_threshold(saved[0], b_enc, path)
    return SAE(w_enc, b_enc - w_enc @ b_dec, w_dec, b_dec, layer, k if is_topk else None, threshold)
