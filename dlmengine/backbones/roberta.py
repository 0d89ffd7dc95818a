"""RoBERTa, a masked language model, as a denoiser."""

from types import MappingProxyType
from typing import Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.config import ModelConfig
from dlmengine.backbones.weights import Weights
from dlmengine.layers.norms import LayerNorm
from dlmengine.layers.passes import Context, Pass

UNKNOWN_ID = 3


class Config(ModelConfig):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: float = 1e-12
    bos_token_id: int = 0
    pad_token_id: int = 1
    eos_token_id: int = 2
    mask_token_id: int | None = None
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    tie_word_embeddings: Literal[True] = True
    is_decoder: Literal[False] = False

    def build(self, weights: Weights) -> Backbone:
        return Roberta(self, weights)


def norm(config: Config, weights: Weights, name: str) -> LayerNorm:
    weight, bias = (weights.take(f"{name}.{p}", config.hidden_size) for p in ("weight", "bias"))
    return LayerNorm(weight, bias, config.layer_norm_eps)


class Block(nn.Module):
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        super().__init__()
        name, d, wide = (
            f"roberta.encoder.layer.{layer}",
            config.hidden_size,
            config.intermediate_size,
        )
        qkv = {f"{name}.attention.self.{part}": d for part in ("query", "key", "value")}
        self.attention = weights.attention(
            *weights.borrow_all(qkv, d, bias=True),
            heads=config.num_attention_heads,
            layer=layer,
            is_last=layer == config.num_hidden_layers - 1,
        )
        self.mix = weights.linear(f"{name}.attention.output.dense", d, d)
        self.attention_norm = norm(config, weights, f"{name}.attention.output.LayerNorm")
        self.up = weights.linear(f"{name}.intermediate.dense", d, wide, gelu="none")
        self.down = weights.linear(f"{name}.output.dense", wide, d)
        self.mlp_norm = norm(config, weights, f"{name}.output.LayerNorm")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention_norm(self.mix(self.attention(x, context), context.queries.pick(x)))
        return self.mlp_norm(self.down(self.up(x), x))


class Roberta(Backbone):
    ties = MappingProxyType(
        {
            "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
            "lm_head.decoder.bias": "lm_head.bias",
        }
    )
    unused_tensors = (
        "roberta.pooler.dense.weight",
        "roberta.pooler.dense.bias",
        "roberta.embeddings.position_ids",
        *ties,
    )

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        d, vocabulary, name = config.hidden_size, config.vocab_size, "roberta.embeddings"
        mask = vocabulary - 1 if config.mask_token_id is None else config.mask_token_id
        start, pad, end = config.bos_token_id, config.pad_token_id, config.eos_token_id
        self.spec = Spec(
            "roberta",
            d,
            config.num_hidden_layers,
            vocabulary,
            max_length=config.max_position_embeddings - pad - 1,
            mask_id=mask,
            pad_id=pad,
            end_ids=(end,),
            barred_ids=(mask, start, pad, end, UNKNOWN_ID),
            frame=(start, end),
        )
        self.embedding = weights.embedding(f"{name}.word_embeddings.weight", vocabulary, d)
        places, kinds = config.max_position_embeddings, config.type_vocab_size
        self.positions = weights.take(f"{name}.position_embeddings.weight", places, d)
        self.first_type = weights.take(f"{name}.token_type_embeddings.weight", kinds, d)[0]
        self.embedding_norm = norm(config, weights, f"{name}.LayerNorm")
        self.blocks = nn.ModuleList(Block(config, weights, n) for n in range(self.spec.depth))
        self.dense = weights.linear("lm_head.dense", d, d, gelu="none")
        self.head_norm = norm(config, weights, "lm_head.layer_norm")
        bias = weights.take("lm_head.bias", vocabulary)
        self.head = weights.tied_head(self.embedding, bias)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        # RoBERTa numbers positions from just above the pad id.
        positions = run.shown.positions + (self.spec.pad_id + 1)
        x = self.embedding(run.ids) + (F.embedding(positions, self.positions) + self.first_type)
        return self.embedding_norm(x), Context(run, run.shown)

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.head_norm(self.dense(x))
