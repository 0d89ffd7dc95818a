"""SAELens's files, from before and after its version 6."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat

from dlmengine.errors import LoadError, validate
from dlmengine.io.files import read_json, read_tensors
from dlmengine.sae.model import SAE, Normalization
from dlmengine.sae.reading import batch_threshold, check_agree, exactly, layer_of

_RENAMED = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn": "activation_fn_str",
}


class _Config(BaseModel):
    architecture: Literal["standard", "jumprelu", "topk", "batchtopk", "matryoshka_batchtopk"] = (
        "standard"
    )
    activation_fn_str: Literal["relu", "topk"] = "relu"
    d_in: int | None = None
    d_sae: int | None = None
    k: PositiveFloat | None = None  # for BatchTopK, a mean
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: Normalization = "none"
    reshape_activations: Literal["none"] = "none"
    hook_name: str | None = None
    hf_hook_name: str | None = None
    hook_head_index: None = None
    center_writing_weights: Literal[False] = False


def _flattened(raw: dict[str, Any]) -> dict[str, Any]:
    """One level and one spelling, without the keys that are switched off."""
    top = dict(raw)
    flat = (top.pop("metadata", None) or {}) | (top.pop("activation_fn_kwargs", None) or {}) | top
    # Of TransformerLens's ways to load a model, this one alone changes the residual stream.
    loading = flat.get("model_from_pretrained_kwargs") or {}
    flat["center_writing_weights"] = loading.get("center_writing_weights")
    flat["normalize_activations"] = flat.get("normalize_activations") or "none"
    flat = {key: value for key, value in flat.items() if value is not None}
    return {new: flat.pop(old) for old, new in _RENAMED.items() if old in flat} | flat


def read(path: Path) -> SAE:
    config_path = path.with_name("cfg.json")
    config = validate(_Config, _flattened(read_json(config_path)), config_path)
    is_topk = "topk" in (config.architecture, config.activation_fn_str)
    is_batch = config.architecture.endswith("batchtopk")
    if is_topk and (config.k is None or config.k % 1):
        raise LoadError(f"{config_path}: k is missing, or is not a whole number.")

    tensors = read_tensors(path)[0]
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors and (tensors[name] == 1).all():
            del tensors[name]
    if "log_threshold" in tensors:
        tensors["threshold"] = tensors.pop("log_threshold").float().exp()
    names = ["W_enc", "b_enc", "W_dec", "b_dec"]
    names += ["threshold"] * (config.architecture == "jumprelu") + ["topk_threshold"] * is_batch
    columns, b_enc, w_dec, b_dec, *threshold = exactly(tensors, names, path)
    check_agree(path, d_in=(config.d_in, len(b_dec)), d_sae=(config.d_sae, len(b_enc)))
    if is_batch:
        threshold = [batch_threshold(threshold[0], b_enc, path)]
    w_enc = columns.T.contiguous()
    if config.apply_b_dec_to_input:
        b_enc = b_enc - w_enc @ b_dec
    if (is_topk or is_batch) and config.rescale_acts_by_decoder_norm:
        lengths = w_dec.norm(dim=1, keepdim=True)
        w_enc, b_enc, w_dec = w_enc * lengths, b_enc * lengths[:, 0], w_dec / lengths
    hook = config.hook_name or config.hf_hook_name
    return SAE(
        w_enc,
        b_enc,
        w_dec,
        b_dec,
        layer=layer_of(hook, path) if hook else None,
        k=int(config.k) if is_topk and config.k else None,
        threshold=threshold[0] if threshold else None,
        normalization=config.normalize_activations,
    )
