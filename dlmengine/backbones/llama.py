"""The bidirectional Llama of LLaDA and Dream."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.weights import Weights
from dlmengine.errors import validate
from dlmengine.layers.mlp import GatedMLP
from dlmengine.layers.norms import RMSNorm
from dlmengine.layers.passes import Context, Pass
from dlmengine.layers.rotation import frequencies, rotation


class Config(BaseModel):
    """Under Dream's names."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rope_theta: float
    rms_norm_eps: float
    mask_token_id: int
    eos_token_id: int
    eot_token_id: int | None = None


# A Literal below is a switch of which the maths covers only that value.
class DreamConfig(Config):
    hidden_act: Literal["silu"] = "silu"
    rope_scaling: None = None
    tie_word_embeddings: Literal[False] = False
    use_sliding_window: Literal[False] = False
    sliding_window: None = None
    use_mrope: Literal[False] = False


class LladaConfig(Config):
    hidden_size: PositiveInt = Field(alias="d_model")
    intermediate_size: PositiveInt = Field(alias="mlp_hidden_size")
    num_hidden_layers: PositiveInt = Field(alias="n_layers")
    num_attention_heads: PositiveInt = Field(alias="n_heads")
    num_key_value_heads: PositiveInt | None = Field(None, alias="n_kv_heads")
    vocab_size: PositiveInt = Field(alias="embedding_size")
    max_position_embeddings: PositiveInt = Field(alias="max_sequence_length")
    block_type: Literal["llama"]
    activation_type: Literal["silu"]
    layer_norm_type: Literal["rms"]
    block_group_size: Literal[1] = 1
    rope: Literal[True]
    rope_full_precision: Literal[True] = True
    layer_norm_with_affine: Literal[True] = True
    alibi: Literal[False] = False
    weight_tying: Literal[False]
    include_bias: Literal[False] = False
    include_qkv_bias: Literal[False] | None = False
    bias_for_layer_norm: Literal[False] | None = False
    attention_layer_norm: Literal[False] = False
    input_emb_norm: Literal[False] = False
    scale_logits: Literal[False] = False
    multi_query_attention: Literal[False] | None = None
    clip_qkv: None = None


class Layout(NamedTuple):
    """All that differs between the two families."""

    family: str
    embedding: str
    blocks: str
    norms: tuple[str, str]
    attention: tuple[str, str, str, str]
    mlp: tuple[str, str, str]  # gate, up, down
    final_norm: str
    head: str
    qkv_bias: bool
    shift: int
    end_of_turn: int  # which the configs leave out


LLADA = Layout(
    "llada",
    "model.transformer.wte",
    "model.transformer.blocks",
    ("attn_norm", "ff_norm"),
    ("q_proj", "k_proj", "v_proj", "attn_out"),
    ("ff_proj", "up_proj", "ff_out"),
    "model.transformer.ln_f",
    "model.transformer.ff_out",
    qkv_bias=False,
    shift=0,
    end_of_turn=126348,
)
DREAM = Layout(
    "dream",
    "model.embed_tokens",
    "model.layers",
    ("input_layernorm", "post_attention_layernorm"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    "model.norm",
    "lm_head",
    qkv_bias=True,
    shift=1,
    end_of_turn=151645,
)


def norm(config: Config, weights: Weights, name: str) -> RMSNorm:
    return RMSNorm(weights.take(f"{name}.weight", config.hidden_size), config.rms_norm_eps)


class Block(nn.Module):
    def __init__(self, layout: Layout, config: Config, weights: Weights, layer: int) -> None:
        super().__init__()
        d, wide, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        keys = d // heads * (config.num_key_value_heads or heads)
        first, second, q, k, v, mix, gate, up, down = (
            f"{layout.blocks}.{layer}.{part}"
            for part in (*layout.norms, *layout.attention, *layout.mlp)
        )
        is_last = layer == config.num_hidden_layers - 1
        self.attention_norm = norm(config, weights, first)
        self.attention = weights.attention(
            *weights.borrow_all({q: d, k: keys, v: keys}, d, layout.qkv_bias), heads, layer, is_last
        )
        self.mix = weights.linear(mix, d, d, bias=False)
        self.mlp_norm = norm(config, weights, second)
        self.mlp = GatedMLP(
            weights.linear(gate, d, wide, bias=False),
            weights.linear(up, d, wide, bias=False),
            weights.linear(down, wide, d, bias=False),
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.mix(self.attention(self.attention_norm(x), context)).add_(context.queries.pick(x))
        return self.mlp(self.mlp_norm(x)).add_(x)


class Llama(Backbone):
    def __init__(self, layout: Layout, config: Config, weights: Weights) -> None:
        super().__init__()
        d, vocabulary = config.hidden_size, config.vocab_size
        turn = layout.end_of_turn if config.eot_token_id is None else config.eot_token_id
        self.spec = Spec(
            layout.family,
            d,
            config.num_hidden_layers,
            vocabulary,
            config.max_position_embeddings,
            mask_id=config.mask_token_id,
            pad_id=config.eos_token_id,
            end_ids=(config.eos_token_id, turn) if turn < vocabulary else (config.eos_token_id,),
            barred_ids=(config.mask_token_id,),
            shift=layout.shift,
            is_rotary=True,
        )
        # The largest tensors come first, while there is room for their passing copies.
        self.head = weights.head(layout.head, d, vocabulary, bias=False)
        self.embedding = weights.embedding(f"{layout.embedding}.weight", vocabulary, d)
        half = d // config.num_attention_heads // 2
        self.frequencies = frequencies(half, config.rope_theta, weights.device)
        self.blocks = nn.ModuleList(
            Block(layout, config, weights, n) for n in range(self.spec.depth)
        )
        self.final_norm = norm(config, weights, layout.final_norm)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        context = Context(run, run.shown, rotation(run.shown.positions, self.frequencies))
        return self.embedding(run.ids), context

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.final_norm(x)


def build_llada(config: dict[str, Any], weights: Weights) -> Backbone:
    return Llama(LLADA, validate(LladaConfig, config, "config.json"), weights)


def build_dream(config: dict[str, Any], weights: Weights) -> Backbone:
    return Llama(DREAM, validate(DreamConfig, config, "config.json"), weights)
