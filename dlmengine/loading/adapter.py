"""A LoRA adapter in PEFT's format, merged into each tensor as that is read."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dlmengine.errors import LoadError, validate
from dlmengine.io.files import read_json, reading

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# They steer training, or say which tensors were saved, which the tensors show.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "r", "rank_pattern", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform"),
    *("layers_pattern", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "lora_ga_config", "loftq_config", "ensure_weight_tying"),
}
MERGE = "Merge it with PEFT's merge_and_unload(), and load the result."


class AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    # The other ways to start, such as PiSSA, also change the base's weights.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    fan_in_fan_out: Literal[False] = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    lora_bias: Literal[False] = False
    alora_invocation_tokens: None = None
    layer_replication: None = None
    trainable_token_indices: None = None
    arrow_config: None = None
    use_bdlora: None = None
    kasa_config: None = None

    @classmethod
    def read(cls, path: Path) -> "AdapterConfig":
        config = validate(cls, read_json(path), path)
        extra: dict[str, Any] = config.model_extra or {}
        # PEFT saves only options that it reads, with null or false for those that are off.
        if on := sorted(key for key in extra.keys() - HARMLESS if extra[key]):
            raise LoadError(f"{path} turns on {', '.join(on)}, which dlmengine lacks. {MERGE}")
        return config

    def applied(self) -> list[object]:
        patterns = [[key.pattern, alpha] for key, alpha in (self.alpha_pattern or {}).items()]
        return [self.lora_alpha, patterns, self.use_rslora]

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class Adapter:
    """`shapes` are those of the base's tensors."""

    def __init__(
        self, config: AdapterConfig, path: Path, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.config = config
        self.whole: dict[str, Tensor] = {}  # those that were trained in full
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        stored = {name.removeprefix("base_model.model."): t for name, t in _tensors(path).items()}
        if not stored:
            raise LoadError(f"{path} holds no tensor.")
        for name in [name for name in stored if name.endswith(".lora_A.weight")]:
            module = name.removesuffix(".lora_A.weight")
            down, up = stored.pop(name), stored.pop(f"{module}.lora_B.weight", None)
            is_pair = up is not None and down.dim() == up.dim() == 2 and up.shape[1] == len(down)
            if not is_pair or up is None or not len(down):
                raise LoadError(f"{path}: {name} has no lora_B of its rank.")
            _check_fit(path, f"{module}.weight", (len(up), down.shape[1]), shapes)
            self.factors[f"{module}.weight"] = up, down
        for name, tensor in stored.items():
            name = name.replace(".base_layer.", ".")
            _check_fit(path, name, tuple(tensor.shape), shapes)
            self.whole[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self.whole or name in self.factors

    def merged(self, name: str, base: Tensor) -> Tensor:
        """In float32, so that the sum is rounded only once."""
        tensor = self.whole.get(name, base)
        if name not in self.factors:
            return tensor
        up, down = self.factors[name]
        scale = self.config.scale(name.removesuffix(".weight"), len(down))
        return torch.addmm(tensor.float(), up.float(), down.float(), alpha=scale)


def _check_fit(
    path: Path, name: str, shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    if name not in shapes:
        raise LoadError(
            f"The adapter {path} changes {name}, which the model's weights lack. If it was made "
            "for this model, merge it with PEFT's merge_and_unload(), and load the result."
        )
    if shapes[name] != shape:
        raise LoadError(
            f"The adapter {path} was made for another model: its {name} is {list(shape)}, "
            f"not {list(shapes[name])}."
        )


def _tensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load

    with reading(path):
        if path.suffix == ".safetensors":
            return load(path.read_bytes())
        return dict(torch.load(path, map_location="cpu", weights_only=True))
