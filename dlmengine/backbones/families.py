"""Which backbone a config asks for."""

from collections.abc import Sequence
from typing import Any

from dlmengine.backbones import dit, gemma, llada2, llama_configs, modernbert, roberta
from dlmengine.backbones.base import Backbone
from dlmengine.backbones.config import ModelConfig
from dlmengine.backbones.weights import Weights
from dlmengine.errors import LoadError, validate

# By `model_type`, in lower case.
CONFIGS: dict[str, type[ModelConfig]] = {
    "roberta": roberta.Config,
    "modernbert": modernbert.Config,
    "mdlm": dit.Config,
    "sedd": dit.SeddConfig,
    "llada": llama_configs.Llada,
    "dream": llama_configs.Dream,
    "llada2_moe": llada2.Llada2,
    "sdar": llama_configs.Sdar,
    "a2d-qwen3": llama_configs.Dllm,
    "diffusion_gemma": gemma.Config,
    "llama": llama_configs.Causal,
    "qwen2": llama_configs.Qwen2,
    "qwen3": llama_configs.Qwen3,
}
RECIPE_KEY = "dlmengine_recipe"  # in a config, where its model type has several
QUANTISED = ("quantization_config", "quantization", "compression_config")


def model_type(config: dict[str, Any]) -> str:
    # SEDD ships its training config, which names no model type.
    is_sedd = "model_type" not in config and "graph" in config
    return "sedd" if is_sedd else str(config.get("model_type")).lower()


def config_class(config: dict[str, Any], names: Sequence[str] = ()) -> type[ModelConfig]:
    """`names` are the checkpoint's, in lower case."""
    kind = model_type(config)
    is_llada22 = config.get("expert_capacity") is not None or "llada2.2" in " ".join(names)
    relatives = {
        "LLaDA 2.2, which inserts and deletes tokens": kind == "llada2_moe" and is_llada22,
        "LLaDA-MoE": kind in ("llada_moe", "lladamoe")
        or (kind == "llada" and "num_experts" in config),
        "SDAR's MoE (sdar_moe)": kind == "sdar_moe",
    }
    if name := next(filter(relatives.get, relatives), None):
        raise LoadError(f"This checkpoint is {name}. dlmengine does not run that model.")
    if kind not in CONFIGS:
        raise LoadError(
            f"config.json: model_type is {config.get('model_type')!r}. "
            f"dlmengine runs these: {', '.join(CONFIGS)}."
        )
    if key := next(filter(config.get, QUANTISED), None):
        method = config[key].get("quant_method") if isinstance(config[key], dict) else None
        raise LoadError(
            f"config.json has {key}: this checkpoint is quantised ({method or 'by another tool'}). "
            "Load the original in floats, and round it with weights=int8 or int4."
        )
    return CONFIGS[kind]


def parsed(config: dict[str, Any]) -> ModelConfig:
    return validate(config_class(config), config, "config.json")


def build(config: dict[str, Any], weights: Weights) -> Backbone:
    checked = parsed(config)
    model = checked.build(weights)
    model.defaults = {name: v for name, v in checked.defaults().items() if v is not None}
    return model
