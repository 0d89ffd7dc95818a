"""Which backbone a config asks for."""

from collections.abc import Callable
from typing import Any

from dlmengine.backbones import dit, llama_configs, roberta
from dlmengine.backbones.base import Backbone
from dlmengine.backbones.config import ModelConfig
from dlmengine.backbones.weights import Weights
from dlmengine.errors import LoadError, validate

Builder = Callable[[dict[str, Any], Weights], Backbone]

# By `model_type`, in lower case.
CONFIGS: dict[str, type[ModelConfig]] = {
    "roberta": roberta.Config,
    "mdlm": dit.Config,
    "sedd": dit.SeddConfig,
    "llada": llama_configs.Llada,
    "dream": llama_configs.Dream,
}
QUANTISED = ("quantization_config", "quantization", "compression_config")


def model_type(config: dict[str, Any]) -> str:
    # SEDD ships its training config, which names no model type.
    is_sedd = "model_type" not in config and "graph" in config
    return "sedd" if is_sedd else str(config.get("model_type")).lower()


def parsed(config: dict[str, Any]) -> ModelConfig:
    kind = model_type(config)
    if kind not in CONFIGS:
        raise LoadError(
            f"config.json: model_type is {config.get('model_type')!r}. "
            f"dlmengine runs these: {', '.join(CONFIGS)}."
        )
    for key in filter(config.get, QUANTISED):
        method = config[key].get("quant_method") if isinstance(config[key], dict) else None
        raise LoadError(
            f"config.json has {key}: this checkpoint is quantised ({method or 'by another tool'}). "
            "Load the original in floats, and round it with weights=int8 or int4."
        )
    return validate(CONFIGS[kind], config, "config.json")


def builder_for(config: dict[str, Any]) -> Builder:
    return lambda config, weights: parsed(config).build(weights)
