"""A LoRA adapter in PEFT's format, merged into each tensor as that is read."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from torch import Tensor

from dlmengine.errors import LoadError, validate
from dlmengine.io.files import read_json, reading

Shape = tuple[int, ...]

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# They steer training, or say which tensors were saved, which the tensors show.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "r", "rank_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "lora_ga_config", "loftq_config"),
}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"  # of the models that can untie
ROW_PER_TOKEN = re.compile(
    r"(embed_tokens|word_embeddings|wte|lm_head|transformer\.ff_out)\.weight"
)
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
MERGE = "Merge it with PEFT's merge_and_unload(), and load the result."


class AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    # The other ways to start, such as PiSSA, also change the base's weights.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    fan_in_fan_out: Literal[False] = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    lora_bias: Literal[False] = False
    alora_invocation_tokens: None = None
    layer_replication: None = None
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
        return [self.lora_alpha, patterns, self.use_rslora, self.trainable_token_indices]

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class Adapter:
    """Each dict is keyed by the name of the base's tensor."""

    def __init__(self, config: AdapterConfig, path: Path) -> None:
        self.config, self.path = config, path
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        self.rows: dict[str, tuple[list[int], Tensor]] = {}  # trained tokens, and their new rows
        self.untied: dict[str, str] = {}  # a head that was tied, and the embedding it starts as
        stored = {name.removeprefix("base_model.model."): t for name, t in _tensors(path).items()}
        if not stored:
            raise LoadError(f"{path} holds no tensor.")
        for name in list(stored):
            if name.endswith((".lora_A.weight", ".lora_embedding_A")):
                self._add_factors(name, stored.pop(name), stored.pop(_partner(name), None))
            elif name.endswith(TOKEN_ROWS):
                self._add_rows(name.removesuffix(TOKEN_ROWS), stored.pop(name))
        # Those saved in full. Beside a trained copy, PEFT may also save the original.
        self.whole = {
            re.sub(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)", "", name): tensor
            for name, tensor in stored.items()
            if ".original_module." not in name
        }

    def unties(self, head: str, embedding: str) -> bool:
        """Whether the two differ afterwards. In PEFT, LoRA and a trained copy change only one."""
        module = embedding.removesuffix(".weight")
        if head in self.whole or head in self.factors:
            is_copy = embedding in self.whole and not {head, embedding} & self.factors.keys()
            return not (is_copy and torch.equal(self.whole[head], self.whole[embedding]))
        is_trained_copy = module.endswith(tuple(self.config.modules_to_save or ()))
        is_apart = is_trained_copy or embedding in self.factors
        return is_apart and not self.config.ensure_weight_tying

    def adapted_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The base's config, with any tokens that were added and a head that is no longer tied."""
        changes: dict[str, Any] = {}
        for name, tensor in self.whole.items():
            if ROW_PER_TOKEN.search(name) and tensor.dim() == 2:
                changes |= dict.fromkeys(
                    config.keys() & {"vocab_size", "embedding_size"}, len(tensor)
                )
        if config.get("tie_word_embeddings") and self.unties(HEAD, EMBEDDING):
            changes["tie_word_embeddings"], self.untied = False, {HEAD: EMBEDDING}
            for name in {HEAD, EMBEDDING} & self.whole.keys() & self.factors.keys():
                # What lies under a LoRA was still the one shared table.
                self.whole = dict.fromkeys((HEAD, EMBEDDING), self.whole[name]) | self.whole
        return config | changes

    def adapted_shapes(self, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The base's shapes after merging. An adapter that does not fit them is refused."""
        shapes = dict(stored)
        if EMBEDDING in shapes and HEAD in {*self.untied, *self.whole, *self.rows}:
            shapes.setdefault(HEAD, shapes[EMBEDDING])
        for name, tensor in self.whole.items():
            if name in shapes and ROW_PER_TOKEN.search(name):
                shapes[name] = (*tensor.shape[:1], *shapes[name][1:])
            self._check_fit(name, tuple(tensor.shape), shapes)
        for name, (up, down) in self.factors.items():
            self._check_fit(name, (len(up), down.shape[1]), shapes)
        for name, (tokens, rows) in self.rows.items():
            count = max(shapes.get(name, (0,))[0], max(tokens) + 1)
            self._check_fit(name, (count, rows.shape[1]), shapes)
        return shapes

    def merged(self, name: str, base: Tensor) -> Tensor:
        """In float32, so that the sum is rounded only once."""
        tensor = self.whole.get(name, base)
        if name in self.rows:
            tokens, rows = self.rows[name]
            tensor = tensor.float().index_copy(0, torch.tensor(tokens), rows.float())
        if name in self.factors:
            up, down = self.factors[name]
            scale = self.config.scale(name.removesuffix(".weight"), len(down))
            tensor = torch.addmm(tensor.float(), up.float(), down.float(), alpha=scale)
        return tensor

    def _add_factors(self, name: str, down: Tensor, up: Tensor | None) -> None:
        if up is None or not down.dim() == up.dim() == 2 or not 0 < len(down) == up.shape[1]:
            raise LoadError(f"{self.path}: {name} has no lora_B of its rank.")
        # An embedding is stored as the transpose of a linear map.
        pair = (down.T, up.T) if name.endswith("embedding_A") else (up, down)
        self.factors[f"{name.rpartition('.lora_')[0]}.weight"] = pair

    def _add_rows(self, module: str, rows: Tensor) -> None:
        tokens = self.config.trainable_token_indices
        if isinstance(tokens, dict):  # a tied head has no entry, and follows the embedding
            own = [each for key, each in tokens.items() if module.endswith(key)]
            tokens = next(iter(own or tokens.values()), None)
        if not tokens or rows.dim() != 2 or len(rows) != len(tokens):
            raise LoadError(
                f"{self.path}: the rows of {module} do not fit trainable_token_indices."
            )
        self.rows[f"{module}.weight"] = tokens, rows

    def _check_fit(self, name: str, shape: Shape, shapes: Mapping[str, Shape]) -> None:
        if name not in shapes:
            raise LoadError(
                f"The adapter {self.path} changes {name}, which the model's weights lack. {MERGE}"
            )
        if shapes[name] != shape:
            raise LoadError(
                f"The adapter {self.path} was made for another model: its {name} is "
                f"{list(shape)}, not {list(shapes[name])}."
            )


def _partner(name: str) -> str:
    return name.replace(".lora_A.", ".lora_B.").replace(".lora_embedding_A", ".lora_embedding_B")


def _tensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load

    with reading(path):
        if path.suffix == ".safetensors":
            return load(path.read_bytes())
        return dict(torch.load(path, map_location="cpu", weights_only=True))
