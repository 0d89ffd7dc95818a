"""ModernBERT, as a masked language model and as the body of dllm's chat models."""

from types import MappingProxyType
from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.config import ModelConfig, Rope, Section
from dlmengine.backbones.weights import Weights
from dlmengine.layers.norms import LayerNorm
from dlmengine.layers.passes import Context, Pass, Tokens
from dlmengine.layers.rotation import rotation

EMBEDDING = "model.embeddings.tok_embeddings.weight"


class Ropes(Section):
    full_attention: Rope = Rope()
    sliding_attention: Rope = Rope()


class Config(ModelConfig):
    """transformers 5 saves `layer_types` and `rope_parameters`, which win over the older keys."""

    dlmengine_recipe: Literal["modernbert", "modernbert-chat"] = "modernbert"
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 8192
    norm_eps: float = 1e-5
    local_attention: PositiveInt = 128  # the window's two sides together
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    global_rope_theta: PositiveFloat = 160_000
    local_rope_theta: PositiveFloat = 10_000
    rope_parameters: Ropes | None = None
    cls_token_id: int = 50281
    sep_token_id: int = 50282
    pad_token_id: int = 50283
    mask_token_id: int = 50284
    decoder_bias: bool = True
    rope_scaling: None = None
    sliding_window: None = None
    hidden_activation: Literal["gelu"] = "gelu"
    classifier_activation: Literal["gelu"] = "gelu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    norm_bias: Literal[False] = False
    classifier_bias: Literal[False] = False
    is_causal: Literal[False] = False
    tie_word_embeddings: Literal[True] = True

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError(f"{self.num_attention_heads} heads cannot each have an even size")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        return self

    def is_local(self, layer: int) -> bool:
        if self.layer_types is None:
            return layer % self.global_attn_every_n_layers > 0
        return self.layer_types[layer] == "sliding_attention"

    def rates(self, is_local: bool, device: torch.device) -> Tensor:
        ropes = self.rope_parameters or Ropes()
        rope = ropes.sliding_attention if is_local else ropes.full_attention
        theta = rope.rope_theta or (self.local_rope_theta if is_local else self.global_rope_theta)
        return rope.rates(self.hidden_size // self.num_attention_heads // 2, theta, device)

    def spec(self) -> Spec:
        """dllm trains with no [CLS] or [SEP], and fills the canvas after a reply with padding."""
        mask, pad = self.mask_token_id, self.pad_token_id
        frame, is_framed = (
            (self.cls_token_id, self.sep_token_id),
            self.dlmengine_recipe == "modernbert",
        )
        return Spec(
            self.dlmengine_recipe,
            self.hidden_size,
            self.num_hidden_layers,
            self.vocab_size,
            self.max_position_embeddings,
            mask_id=mask,
            pad_id=pad,
            end_ids=frame[1:] if is_framed else (pad,),
            barred_ids=(mask, pad, *frame) if is_framed else (mask,),
            frame=frame if is_framed else None,
            is_rotary=True,
        )

    def build(self, weights: Weights) -> Backbone:
        return ModernBert(self, weights)


def norm(config: Config, weights: Weights, name: str) -> LayerNorm:
    return LayerNorm(weights.take(f"{name}.weight", config.hidden_size), None, config.norm_eps)


def within(radius: int, queries: Tokens) -> Tokens:
    """Anchor each query at its own key, and let it reach `radius` keys further."""
    own = queries.spread(queries.positions).clamp(min=0)
    if queries.sees is not None:  # padding has keys, but no positions
        own = torch.searchsorted(queries.sees.flatten(1).cumsum(1), own, right=True)
    reach = own + (radius + 1)
    reach = reach if queries.reach is None else reach.minimum(queries.reach)
    return queries._replace(anchor=own, reach=reach)


class Block(nn.Module):
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        super().__init__()
        name, d, wide = f"model.layers.{layer}", config.hidden_size, config.intermediate_size
        # The first block reads the embedding, which has just been normalised.
        self.attention_norm = norm(config, weights, f"{name}.attn_norm") if layer else nn.Identity()
        self.attention = weights.attention(
            weights.borrow(f"{name}.attn.Wqkv.weight", 3 * d, d).split(d),
            None,
            heads=config.num_attention_heads,
            layer=layer,
            is_last=layer == config.num_hidden_layers - 1,
        )
        if config.is_local(layer):
            self.attention.window = config.local_attention // 2 + 1
        self.mix = weights.linear(f"{name}.attn.Wo", d, d, bias=False)
        self.mlp_norm = norm(config, weights, f"{name}.mlp_norm")
        gate, up = weights.borrow(f"{name}.mlp.Wi.weight", 2 * wide, d).split(wide)
        down = weights.borrow(f"{name}.mlp.Wo.weight", d, wide)
        self.mlp = weights.gated_mlp(gate, up, down, gelu="none")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if (window := self.attention.window) is not None:
            queries = within(window - 1, context.queries)
            context = context._replace(queries=queries, rotation=context.local_rotation)
        x = self.mix(self.attention(self.attention_norm(x), context), context.queries.pick(x))
        return self.mlp(self.mlp_norm(x), x)


class ModernBert(Backbone):
    unused_tensors = ties = MappingProxyType({"decoder.weight": EMBEDDING})

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        d, vocabulary, self.spec = config.hidden_size, config.vocab_size, config.spec()
        self.embedding = weights.embedding(EMBEDDING, vocabulary, d)
        self.embedding_norm = norm(config, weights, "model.embeddings.norm")
        self.rates = [config.rates(is_local, weights.device) for is_local in (False, True)]
        self.blocks = nn.ModuleList(Block(config, weights, n) for n in range(self.spec.depth))
        self.final_norm = norm(config, weights, "model.final_norm")
        self.dense = weights.linear("head.dense", d, d, bias=False, gelu="none")
        self.head_norm = norm(config, weights, "head.norm")
        bias = weights.take("decoder.bias", vocabulary) if config.decoder_bias else None
        self.head = weights.tied_head(self.embedding, bias)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        full, local = (rotation(run.shown.positions, rates) for rates in self.rates)
        context = Context(run, run.shown, full, local_rotation=local)
        return self.embedding_norm(self.embedding(run.ids)), context

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.head_norm(self.dense(self.final_norm(x)))
