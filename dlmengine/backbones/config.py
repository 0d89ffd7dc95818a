"""Reading config.json, so that each key is applied, known to be harmless, or reported by name.

A field is applied. A `Literal` field is a switch of which the maths covers only that value.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator
from torch import Tensor

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.weights import Manifest, Weights
from dlmengine.layers.rotation import frequencies


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What transformers and its trainers write into any config.
BOOKKEEPING = names("""
    model_type architectures auto_map transformers_version transformers.js_config _name_or_path
    name_or_path _commit_hash _attn_implementation _attn_implementation_autoset attn_implementation
    dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss use_cache gradient_checkpointing
    return_dict output_attentions output_hidden_states chunk_size_feed_forward initializer_range
    id2label label2id _num_labels problem_type finetuning_task task_specific_params tokenizer_class
    tie_encoder_decoder unsloth_version unsloth_fixed
""")
# Sampling is set by the recipe and the caller, and the tokenizer frames a text.
GENERATION = names("""
    generation_config max_length min_length do_sample early_stopping num_beams num_beam_groups
    diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences output_scores
    return_dict_in_generate remove_invalid_values bos_token_id eos_token_id pad_token_id
    sep_token_id mask_token_id dlmengine_recipe
""")


class Section(BaseModel):
    """A JSON object. `harmless` names the keys that change nothing which dlmengine computes."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=())
    harmless: ClassVar[frozenset[str]] = frozenset()

    def applied(self) -> dict[str, object]:
        """The fields that differ from their defaults, so that a new field changes no digest."""
        found: dict[str, object] = {}
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Section):
                found |= {f"{name}.{key}": inner for key, inner in value.applied().items()}
            elif value != field.default:
                found |= self.model_dump(mode="json", include={name})
        return found

    def unknown_keys(self) -> Iterator[str]:
        """Those that are null are switched off."""
        for key, value in (self.model_extra or {}).items():
            if key not in self.harmless and value is not None:
                yield key
        for name in type(self).model_fields:
            if isinstance(section := getattr(self, name), Section):
                yield from (f"{name}.{key}" for key in section.unknown_keys())


class ModelConfig(Section):
    harmless = BOOKKEEPING | GENERATION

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

    harmless = names("""
        _from_model_config transformers_version bos_token_id pad_token_id max_length max_new_tokens
        use_cache cache_implementation trust_remote_code
    """)

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)

    def unknown_keys(self) -> Iterator[str]:
        is_off = (self.model_extra or {}).get("repetition_penalty") == 1
        return (key for key in super().unknown_keys() if key != "repetition_penalty" or not is_off)


def listed(*tokens: int | list[int] | None) -> tuple[int, ...]:
    """In order, and each once."""
    lists = ([each] if isinstance(each, int) else each or [] for each in tokens)
    return tuple(dict.fromkeys(token for each in lists for token in each))


class Rope(Section):
    """transformers 4 saves this as `rope_scaling`, and 5 as `rope_parameters`."""

    harmless = names("type")  # the old name of rope_type, where both are saved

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
