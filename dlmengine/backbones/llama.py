"""The one body of the Llama-like families. `llama_configs` has what sets each apart."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.config import ModelConfig, Rope, listed
from dlmengine.backbones.weights import Weights
from dlmengine.layers.norms import RMSNorm
from dlmengine.layers.passes import Context, Pass
from dlmengine.layers.product import Gelu
from dlmengine.layers.rotation import rotation

MLP = "gate_proj", "up_proj", "down_proj"


class Layout(NamedTuple):
    """The tensors' names. The defaults are transformers'."""

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    norms: tuple[str, str] = "input_layernorm", "post_attention_layernorm"
    qkv: tuple[str, ...] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"  # or one
    head_norms: tuple[str, ...] = ()  # for queries and keys
    mix: str = "self_attn.o_proj"
    mlp: tuple[str, ...] = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    qkv_bias: bool = False


class Config(ModelConfig):
    """Under transformers' names."""

    layout: ClassVar[Layout] = Layout()

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: float | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """Also gathers what rotation reads, in transformers' order of preference."""
        for name in ("rope_theta", "partial_rotary_factor"):
            given = (getattr(at, name, None) for at in (self.rope_scaling, self.rope_parameters))
            setattr(self, name, next(filter(None, given), getattr(self, name)))
        if self.rope_theta is None:
            raise ValueError("rope_theta is missing")
        if self.head_dim is None and self.hidden_size % self.num_attention_heads:
            raise ValueError(f"{self.num_attention_heads} heads do not divide {self.hidden_size}")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("the key heads do not divide the heads")
        if self.partial_rotary_factor not in (None, 1) and self.turned == self.head_size:
            raise ValueError("partial_rotary_factor must be 1 in this family")
        if self.turned % 2 or self.head_size % 2 or not 0 < self.turned <= self.head_size:
            raise ValueError(f"{self.turned} of {self.head_size} channels cannot rotate in pairs")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def turned(self) -> int:
        """How many of a head's channels rotate."""
        return self.head_size

    def spec(self) -> Spec:
        raise NotImplementedError

    def spec_with(self, family: str, mask: int, ends: Sequence[Any], **rest: Any) -> Spec:
        end_ids = listed(*ends)
        return Spec(
            family,
            self.hidden_size,
            self.num_hidden_layers,
            self.vocab_size,
            self.max_position_embeddings,
            mask_id=mask,
            pad_id=end_ids[0],
            end_ids=end_ids,
            barred_ids=(mask,) if rest.get("noise", "mask") == "mask" else (),
            is_rotary=True,
            **rest,
        )

    def mlp(self, weights: Weights, name: str, layer: int) -> nn.Module:
        return gated_mlp(weights, name, self.hidden_size, self.intermediate_size, self.layout.mlp)

    def build(self, weights: Weights) -> Backbone:
        return Llama(self, weights)


def gated_mlp(
    weights: Weights, name: str, d: int, wide: int, parts: Sequence[str] = MLP, gelu: Gelu = None
) -> nn.Module:
    gate, up, down = borrow_mlp(weights, name, d, wide, parts)
    return weights.gated_mlp(gate, up, down, gelu)


def borrow_mlp(
    weights: Weights, name: str, d: int, wide: int, parts: Sequence[str] = MLP
) -> list[Tensor]:
    shapes = zip(parts, [(wide, d), (wide, d), (d, wide)], strict=True)
    return [weights.borrow(f"{name}.{part}.weight", *shape) for part, shape in shapes]


def norm(config: Config, weights: Weights, name: str) -> RMSNorm:
    return RMSNorm(weights.take(f"{name}.weight", config.hidden_size), config.rms_norm_eps)


def in_pairs(config: Config, rows: Tensor) -> Tensor:
    """Reorder each head's rows, so that the channels which turn together lie half a head apart.

    Scores do not change if queries and keys move alike, and the other channels then turn at the
    rate 0. So partial rotation needs no code of its own in a pass.
    """
    if config.turned == config.head_size:
        return rows
    turned, still = config.turned // 2, (config.head_size - config.turned) // 2
    a, b, c, d = rows.unflatten(0, (-1, config.head_size)).split([turned, turned, still, still], 1)
    return torch.cat([a, c, b, d], 1).flatten(0, 1)


class Block(nn.Module):
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        super().__init__()
        layout, name = config.layout, f"{config.layout.blocks}.{layer}"
        d, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
        widths = [heads * size, *[(config.num_key_value_heads or heads) * size] * 2]
        parts = [f"{name}.{part}" for part in layout.qkv]
        self.attention_norm = norm(config, weights, f"{name}.{layout.norms[0]}")
        if len(parts) == 1:
            q, k, v = weights.borrow(f"{parts[0]}.weight", sum(widths), d).split(widths)
            biases = None
        else:
            named = dict(zip(parts, widths, strict=True))
            (q, k, v), biases = weights.borrow_all(named, d, layout.qkv_bias)
        qkv = in_pairs(config, q), in_pairs(config, k), v
        is_last = layer == config.num_hidden_layers - 1
        self.attention = weights.attention(qkv, biases, heads, layer, is_last)
        gains = [weights.take(f"{name}.{part}.weight", size) for part in layout.head_norms]
        self.attention.norms.extend(
            RMSNorm(in_pairs(config, g), config.rms_norm_eps) for g in gains
        )
        self.mix = weights.linear(f"{name}.{layout.mix}", heads * size, d, bias=False)
        self.mlp_norm = norm(config, weights, f"{name}.{layout.norms[1]}")
        self.mlp = config.mlp(weights, name, layer)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.mix(self.attention(self.attention_norm(x), context), context.queries.pick(x))
        return self.mlp(self.mlp_norm(x), x)


class Llama(Backbone):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        d, vocabulary, layout = config.hidden_size, config.vocab_size, config.layout
        self.spec, table = config.spec(), f"{layout.embedding}.weight"
        # The largest tensors come first, while there is room for their passing copies.
        if config.tie_word_embeddings:
            self.embedding = weights.embedding(table, vocabulary, d)
            self.head = weights.tied_head(self.embedding, None)
            self.unused_tensors = self.ties = {f"{layout.head}.weight": table}
        else:
            self.head = weights.head(layout.head, d, vocabulary, bias=False)
            self.embedding = weights.embedding(table, vocabulary, d)
        assert config.rope_theta is not None
        rope = config.rope_scaling or config.rope_parameters or Rope()
        rates = rope.rates(config.turned // 2, config.rope_theta, weights.device)
        self.frequencies = F.pad(rates, (0, config.head_size // 2 - len(rates)))
        self.blocks = nn.ModuleList(Block(config, weights, n) for n in range(self.spec.depth))
        self.final_norm = norm(config, weights, layout.final_norm)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        context = Context(run, run.shown, rotation(run.shown.positions, self.frequencies))
        return self.embedding(run.ids), context

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.final_norm(x)
