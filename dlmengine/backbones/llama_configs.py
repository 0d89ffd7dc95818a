"""The families that share the Llama body: their configs, tensor names and special tokens."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dlmengine.backbones.base import Spec
from dlmengine.backbones.config import GenerationConfig, Rope, listed
from dlmengine.backbones.llama import Config, Layout

# Keys of generation_config.json, each with the value at which it does nothing.
UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
}
UNSUPPORTED_FILTERS = {
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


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


class CausalGeneration(GenerationConfig):
    """What changes the tokens of transformers' `generate`. The caller sets the length."""

    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    suppress_tokens: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            neutral = UNSUPPORTED | (UNSUPPORTED_FILTERS if data.get("do_sample") else {})
            if on := [key for key, off in neutral.items() if data.get(key) not in (None, [], off)]:
                raise ValueError(f"dlmengine does not apply {', '.join(on)}")
        return data

    def defaults(self, vocabulary: int) -> dict[str, object]:
        found: dict[str, object] = {"repetition_penalty": self.repetition_penalty}
        if self.do_sample:
            top_k = vocabulary if self.top_k == 0 else self.top_k
            found |= {"temperature": self.temperature, "top_k": top_k, "top_p": self.top_p}
        return found


class Causal(Config):
    """Llama, and SmolLM."""

    rope_theta: PositiveFloat | None = 10_000
    rms_norm_eps: float = 1e-6
    bos_token_id: int | None = None
    eos_token_id: int | Annotated[list[int], Field(min_length=1)]
    generation_config: CausalGeneration
    is_causal: Literal[True] = True
    per_layer_config: dict[str, None] | None = Field(default=None, max_length=0)
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    use_mrope: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _generation_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        """With no generation_config.json, transformers reads its keys from the config."""
        return {"generation_config": data} | data

    def spec(self) -> Spec:
        ends = listed(self.eos_token_id, self.generation_config.eos_token_id)
        start = ends[0] if self.bos_token_id is None else self.bos_token_id
        spec = self.spec_with(
            "causal", self.vocab_size, ends, shift=1, noise="none", block=1, start_id=start
        )
        return replace(spec, barred_ids=listed(self.generation_config.suppress_tokens))

    def defaults(self) -> dict[str, object]:
        return self.generation_config.defaults(self.vocab_size)


class Qwen2(Causal):
    layout = Layout(qkv_bias=True)


class Qwen3(Causal):
    layout = QWEN3

    head_dim: PositiveInt | None = 128
