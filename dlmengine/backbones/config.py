"""Reading config.json. Each key that changes what the publisher's code computes is a field here.

A field is applied, or it is a `Literal` that refuses every other value. Other keys are ignored.
"""

import math
from typing import Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator
from torch import Tensor

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.weights import Manifest, Weights
from dlmengine.layers.rotation import frequencies


class Section(BaseModel):
    """A JSON object."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    def applied(self) -> dict[str, object]:
        """The fields that differ from their defaults, so that a new field changes no digest."""
        found: dict[str, object] = {}
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Section):
                found |= {f"{name}.{key}": inner for key, inner in value.applied().items()}
            elif value != field.default:
                found |= self.model_dump(mode="json", include={name})
        return found


class ModelConfig(Section):
    is_encoder_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False
    pruned_heads: dict[str, None] | None = Field(default=None, max_length=0)

    def build(self, weights: Weights) -> Backbone:
        raise NotImplementedError

    def spec(self) -> Spec:
        return self.build(Manifest()).spec

    def defaults(self) -> dict[str, object]:
        """The checkpoint's own sampling keywords and rules. None leaves the recipe's."""
        return {}


class GenerationConfig(Section):
    """generation_config.json, which `Checkpoint` puts in the config."""

    eos_token_id: int | list[int] | None = None


def listed(*tokens: int | list[int] | None) -> tuple[int, ...]:
    """In order, and each once."""
    lists = ([each] if isinstance(each, int) else each or [] for each in tokens)
    return tuple(dict.fromkeys(token for each in lists for token in each))


class Rope(Section):
    """transformers 4 saves this as `rope_scaling`, and 5 as `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveFloat = 8192

    @model_validator(mode="after")
    def _factor_has_a_rule(self) -> Self:
        if self.rope_type == "default" and self.factor != 1:
            raise ValueError("a factor needs a rope_type")
        return self

    def rates(self, count: int, theta: float, device: torch.device) -> Tensor:
        plain = frequencies(count, theta, device)
        if self.rope_type != "llama3":
            return plain / self.factor
        # Fast channels stay, slow ones are stretched, and those between are blended.
        turns = plain * self.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))
