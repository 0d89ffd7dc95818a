"""DiffusionGemma, for text. One set of weights reads the past causally and denoises a canvas."""

from collections.abc import Container
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.config import (
    GenerationConfig,
    ModelConfig,
    Section,
    listed,
)
from dlmengine.backbones.llama import gated_mlp
from dlmengine.backbones.weights import Weights
from dlmengine.layers.experts import Route
from dlmengine.layers.norms import RMSNorm
from dlmengine.layers.passes import Context, Pass
from dlmengine.layers.rotation import frequencies, rotation
from dlmengine.steering.op import ordered_linear

Kind = Literal["sliding_attention", "full_attention"]
EXPANDED_AT_ONCE = 2**24  # weights of a packed embedding table


class Rope(Section):
    rope_type: Literal["default", "proportional"]
    rope_theta: PositiveFloat
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)

    @model_validator(mode="after")
    def _is_covered(self) -> Self:
        if self.rope_type == "default" and self.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor needs the rope_type proportional")
        return self

    def rates(self, size: int, device: torch.device) -> Tensor:
        rates = frequencies(size // 2, self.rope_theta, device)
        rates[int(self.partial_rotary_factor * size) // 2 :] = 0
        return rates


class Ropes(Section):
    sliding_attention: Rope = Rope(rope_type="default", rope_theta=1e4)
    full_attention: Rope = Rope(
        rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25
    )


class Heads(Section, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Text(Section):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, Heads] | None = None  # transformers saves the last two as this
    num_experts: PositiveInt
    top_k_experts: PositiveInt
    moe_intermediate_size: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float = 1e-6
    final_logit_softcapping: PositiveFloat = 30
    sliding_window: PositiveInt
    layer_types: list[Kind] | None = None
    rope_parameters: Ropes = Ropes()
    pad_token_id: int = 0
    bos_token_id: int = 2
    eos_token_id: int | list[int] = 1
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    tie_word_embeddings: Literal[True] = True
    use_bidirectional_attention: Literal["vision"] | None = None
    is_encoder_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer entries than there are layers")
        if self.top_k_experts > self.num_experts:
            raise ValueError("top_k_experts is above num_experts")
        return self

    def is_full(self, layer: int) -> bool:
        if layer == self.num_hidden_layers - 1:
            return True  # whatever the list says, as in transformers
        return self.layer_types[layer] == "full_attention" if self.layer_types else layer % 6 == 5

    def keys(self, layer: int) -> tuple[int, int]:
        """The layer's key heads, and their size."""
        count, size = None, None
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, Heads())
            count, size = own.num_key_value_heads, own.head_dim
        elif self.is_full(layer):
            count, size = self.num_global_key_value_heads, self.global_head_dim
        return count or self.num_key_value_heads, size or self.head_dim


class Acceptance(Section):
    kind: Literal["EntropyBoundSamplerConfig"] | None = Field(default=None, alias="_cls_name")
    entropy_bound: float | None = Field(default=None, ge=0)


class CanvasGeneration(GenerationConfig):
    """What it leaves out, the recipe gives."""

    max_denoising_steps: PositiveInt | None = None
    t_max: PositiveFloat | None = None
    t_min: PositiveFloat | None = None
    stability_threshold: NonNegativeInt | None = None
    confidence_threshold: float | None = None
    sampler_config: Acceptance = Acceptance()


class Config(ModelConfig):
    text_config: Text
    generation_config: CanvasGeneration = CanvasGeneration()
    canvas_length: PositiveInt = 256
    eos_token_id: int | list[int] | None = None
    image_token_id: int | None = None
    tie_word_embeddings: Literal[True] = True

    def spec(self) -> Spec:
        text = self.text_config
        ends = listed(text.eos_token_id, self.eos_token_id, self.generation_config.eos_token_id)
        return Spec(
            "diffusiongemma",
            text.hidden_size,
            text.num_hidden_layers,
            text.vocab_size,
            text.max_position_embeddings,
            mask_id=text.vocab_size,
            pad_id=text.pad_token_id,
            end_ids=ends,
            barred_ids=(),
            is_rotary=True,
            noise="random",
            block=self.canvas_length,
            start_id=text.bos_token_id,
            image_id=self.image_token_id,
            has_experts=True,
        )

    def defaults(self) -> dict[str, object]:
        own = self.generation_config
        return {
            "steps": own.max_denoising_steps,
            "hottest": own.t_max,
            "coldest": own.t_min,
            "entropy_bound": own.sampler_config.entropy_bound,
            "stable_steps": own.stability_threshold,
            "settled_entropy": own.confidence_threshold,
        }

    def build(self, weights: Weights) -> Backbone:
        return Gemma(self, weights)


class Mixture(nn.Module):
    def __init__(self, config: Text, weights: Weights, name: str) -> None:
        super().__init__()
        d, count, wide = config.hidden_size, config.num_experts, config.moe_intermediate_size
        self.count, self.plain_norm = config.top_k_experts, RMSNorm(None, config.rms_norm_eps)
        scale = weights.exact(f"{name}.router.scale", d) / d**0.5
        self.router = weights.exact(f"{name}.router.proj.weight", count, d) * scale
        self.gains = weights.exact(f"{name}.router.per_expert_scale", count)
        ups = weights.borrow(f"{name}.experts.gate_up_proj", count, 2 * wide, d)
        downs = weights.borrow(f"{name}.experts.down_proj", count, d, wide)
        self.experts = weights.experts(
            [(*up.chunk(2), down) for up, down in zip(ups, downs, strict=True)], gelu="tanh"
        )

    def route(self, x: Tensor) -> Route:
        scores = ordered_linear(self.plain_norm(x).flatten(0, -2).float(), self.router)
        best = scores.topk(self.count)
        return Route(best.indices, best.values.softmax(1) * self.gains[best.indices])


class Block(nn.Module):
    def __init__(self, config: Text, weights: Weights, layer: int) -> None:
        super().__init__()
        name, d = f"model.decoder.layers.{layer}", config.hidden_size
        heads, (key_heads, size) = config.num_attention_heads, config.keys(layer)
        is_full, epsilon = config.is_full(layer), config.rms_norm_eps

        def norm(part: str, width: int = d) -> RMSNorm:
            return RMSNorm(weights.take(f"{name}.{part}.weight", width), epsilon)

        def rows(part: str, count: int) -> Tensor:
            return weights.borrow(f"{name}.self_attn.{part}_proj.weight", count * size, d)

        self.attention_norm, self.mixed_norm = (
            norm("input_layernorm"),
            norm("post_attention_layernorm"),
        )
        q, k = rows("q", heads), rows("k", key_heads)
        qkv = q, k, k if is_full else rows("v", key_heads)
        is_last = layer == config.num_hidden_layers - 1
        self.attention = weights.attention(qkv, None, heads, layer, is_last)
        self.attention.norms += [norm(f"self_attn.{part}_norm", size) for part in "qk"]
        self.attention.norms.append(RMSNorm(None, epsilon))
        self.attention.scale = 1
        self.attention.window = None if is_full else config.sliding_window
        ropes = config.rope_parameters
        self.rates = (ropes.full_attention if is_full else ropes.sliding_attention).rates(
            size, weights.device
        )
        self.mix = weights.linear(f"{name}.self_attn.o_proj", heads * size, d, bias=False)

        self.mlp = nn.Sequential(
            norm("pre_feedforward_layernorm"),
            gated_mlp(weights, f"{name}.mlp", d, config.intermediate_size, gelu="tanh"),
            norm("post_feedforward_layernorm_1"),
        )
        self.mixture = Mixture(config, weights, name)
        self.expert_norm = norm("pre_feedforward_layernorm_2")
        self.routed_norm = norm("post_feedforward_layernorm_2")
        self.sum_norm = norm("post_feedforward_layernorm")
        self.canvas_gain = weights.take(f"{name}.layer_scalar", 1)
        self.past_gain = weights.take(
            f"model.encoder.language_model.layers.{layer}.layer_scalar", 1
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries, turn = context.queries, rotation(context.run.shown.positions, self.rates)
        attended = self.attention(self.attention_norm(x), context._replace(rotation=turn))
        x = self.mixed_norm(self.mix(attended)) + queries.pick(x)
        routed = self.mixture.experts(self.expert_norm(x), self.mixture.route(x))
        x = self.sum_norm(self.mlp(x) + self.routed_norm(routed)) + x
        assert queries.is_canvas is not None
        return x * torch.where(queries.is_canvas[..., None], self.canvas_gain, self.past_gain)


class CappedHead(nn.Module):
    """Unlike the other models' heads, it is not affine."""

    def __init__(self, linear: nn.Module, cap: float) -> None:
        super().__init__()
        self.linear, self.cap = linear, cap

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x).float().div(self.cap).tanh_() * self.cap


class Vision(Container[str]):
    def __contains__(self, name: object) -> bool:
        return str(name).startswith(("model.encoder.vision_tower.", "model.encoder.embed_vision."))


class Gemma(Backbone):
    unused_tensors = Vision()

    def __init__(self, whole: Config, weights: Weights) -> None:
        super().__init__()
        config, name, self.spec = whole.text_config, "model.decoder", whole.spec()
        d, epsilon = config.hidden_size, config.rms_norm_eps
        self.embedding = weights.embedding(f"{name}.embed_tokens.weight", config.vocab_size, d)
        self.head = CappedHead(
            weights.tied_head(self.embedding, None), config.final_logit_softcapping
        )
        self.gain = float(torch.tensor(d**0.5, dtype=weights.dtype, device="cpu"))
        self.conditioning = nn.Sequential(
            RMSNorm(weights.take(f"{name}.self_conditioning.pre_norm.weight", d), epsilon),
            gated_mlp(
                weights, f"{name}.self_conditioning", d, config.intermediate_size, gelu="tanh"
            ),
        )
        self.canvas_norm = RMSNorm(None, epsilon)
        self.blocks = nn.ModuleList(Block(config, weights, n) for n in range(self.spec.depth))
        self.final_norm = RMSNorm(weights.take(f"{name}.norm.weight", d), epsilon)

    def whole(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        sigma: Tensor | None = None,
        block: int | None = None,
    ) -> Pass:
        """Each row's last `block` tokens are the canvas. By default the first token never is."""
        run = super().whole(ids, real, sigma, 1)
        shown, columns = run.shown, torch.arange(ids.shape[1], device=ids.device)
        assert shown.reach is not None and self.spec.block is not None
        counts = shown.positions.amax(1, keepdim=True) + 1
        past = counts - block if block else (counts - self.spec.block).clamp(min=1)
        is_canvas = shown.positions >= past.clamp(min=0)
        first = torch.where(is_canvas, columns, len(columns)).amin(1, keepdim=True)
        reach = shown.reach.masked_fill(is_canvas, len(columns))
        shown = shown._replace(reach=reach, anchor=columns.minimum(first), is_canvas=is_canvas)
        return run._replace(shown=shown)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        assert run.shown.is_canvas is not None
        x = self.embedding(run.ids) * self.gain
        canvas = x if run.feedback is None else x + self.conditioning(run.feedback.to(x.dtype))
        x = torch.where(run.shown.is_canvas[..., None], self.canvas_norm(canvas), x)
        return x, Context(run, run.shown)

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.final_norm(x)

    def feedback(self, logits: Tensor) -> Tensor:
        chances, table = logits.softmax(-1).to(self.dtype), self.embedding.table
        if isinstance(table, Tensor):
            return ordered_linear(chances, table.T).float() * self.gain
        parts = list(table.split(EXPANDED_AT_ONCE))
        pairs = zip(chances.split([part.rows for part in parts], -1), parts, strict=True)
        first, *others = (
            ordered_linear(some, part.expand(self.dtype).contiguous().T).float()
            for some, part in pairs
        )
        return sum(others, first) * self.gain
