"""The families that share the Llama body: their configs, tensor names and special tokens."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dlmengine.backbones.base import Spec
from dlmengine.backbones.config import GenerationConfig, Rope, listed, names
from dlmengine.backbones.llama import Config, Layout


class Masked(Config):
    mask_token_id: int
    eos_token_id: int
    eot_token_id: int | None = None

    def ends(self, usual: int) -> list[int | None]:
        """The configs leave out the end of a chat turn, which is `usual` in the real vocabulary."""
        turn = usual if self.eot_token_id is None else self.eot_token_id
        return [self.eos_token_id, turn if turn < self.vocab_size else None]


class Dream(Masked):
    layout = Layout(qkv_bias=True)

    use_mrope: Literal[False] = False

    def spec(self) -> Spec:
        return self.spec_with("dream", self.mask_token_id, self.ends(151645), shift=1)


class PlainRope(Rope):
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"


class Llada(Masked):
    # Each is for training, or is read only where a switch below is otherwise.
    harmless = Masked.harmless | names("""
        alibi_bias_max attention_layer_norm_with_affine embedding_dropout residual_dropout
        flash_attention init_cutoff_factor init_device init_fn init_std mlp_ratio precision
        vocab_size hidden_size num_attention_heads num_hidden_layers tie_word_embeddings
    """)
    layout = Layout(
        embedding="model.transformer.wte",
        blocks="model.transformer.blocks",
        norms=("attn_norm", "ff_norm"),
        qkv=("q_proj", "k_proj", "v_proj"),
        mix="attn_out",
        mlp=("ff_proj", "up_proj", "ff_out"),
        final_norm="model.transformer.ln_f",
        head="model.transformer.ff_out",
    )

    hidden_size: PositiveInt = Field(alias="d_model")
    intermediate_size: PositiveInt = Field(alias="mlp_hidden_size")
    num_hidden_layers: PositiveInt = Field(alias="n_layers")
    num_attention_heads: PositiveInt = Field(alias="n_heads")
    num_key_value_heads: PositiveInt | None = Field(None, alias="n_kv_heads")
    vocab_size: PositiveInt = Field(alias="embedding_size")
    max_position_embeddings: PositiveInt = Field(alias="max_sequence_length")
    tie_word_embeddings: Literal[False] = Field(alias="weight_tying")
    rope_scaling: None = None
    rope_parameters: PlainRope | None = None
    block_type: Literal["llama"]
    activation_type: Literal["silu"]
    layer_norm_type: Literal["rms"]
    block_group_size: Literal[1] = 1
    rope: Literal[True]
    rope_full_precision: Literal[True] = True
    layer_norm_with_affine: Literal[True] = True
    alibi: Literal[False] = False
    include_bias: Literal[False] = False
    include_qkv_bias: Literal[False] | None = False
    bias_for_layer_norm: Literal[False] | None = False
    attention_layer_norm: Literal[False] = False
    input_emb_norm: Literal[False] = False
    scale_logits: Literal[False] = False
    multi_query_attention: Literal[False] | None = None
    clip_qkv: None = None

    def spec(self) -> Spec:
        return self.spec_with("llada", self.mask_token_id, self.ends(126348))


QWEN3 = Layout(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


class Sdar(Masked):
    harmless = Masked.harmless | names("fuse_cross_entropy")
    layout = QWEN3

    block_size: PositiveInt = 4
    generation_config: GenerationConfig = GenerationConfig()

    def spec(self) -> Spec:
        ends = [self.eos_token_id, self.eot_token_id, self.generation_config.eos_token_id]
        return self.spec_with("sdar", self.mask_token_id, ends, block=self.block_size)


class Dllm(Masked):
    """The same config serves for two ways of attending, so the recipe must say which."""

    layout = QWEN3

    dlmengine_recipe: Literal["qwen3-mdlm", "qwen3-bd3lm"]

    def spec(self) -> Spec:
        name, ends = self.dlmengine_recipe, [self.eos_token_id, self.eot_token_id]
        block = 32 if name == "qwen3-bd3lm" else None
        return self.spec_with(name, self.mask_token_id, ends, block=block)


class Causal(Config):
    """Llama, and SmolLM."""

    harmless = Config.harmless | names("is_llama_config pretraining_tp")

    rope_theta: PositiveFloat | None = 10_000
    rms_norm_eps: float = 1e-6
    bos_token_id: int | None = None
    eos_token_id: int | Annotated[list[int], Field(min_length=1)]
    generation_config: GenerationConfig = GenerationConfig()
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    use_mrope: Literal[False] = False

    def spec(self) -> Spec:
        ends = listed(self.eos_token_id, self.generation_config.eos_token_id)
        start = ends[0] if self.bos_token_id is None else self.bos_token_id
        return self.spec_with(
            "causal", self.vocab_size, ends, shift=1, noise="none", block=1, start_id=start
        )

    def defaults(self) -> dict[str, object]:
        own = self.generation_config
        if not own.do_sample:
            return {}
        top_k = self.vocab_size if own.top_k == 0 else own.top_k
        return {"temperature": own.temperature, "top_k": top_k, "top_p": own.top_p}


class Qwen2(Causal):
    layout = Layout(qkv_bias=True)


class Qwen3(Causal):
    layout = QWEN3

    head_dim: PositiveInt | None = 128
