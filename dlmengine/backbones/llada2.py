"""LLaDA 2.0 and 2.1: the Llama body with experts, each chosen within the best groups."""

from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from dlmengine.backbones.base import Spec
from dlmengine.backbones.llama import Config, Layout, borrow_mlp, gated_mlp
from dlmengine.backbones.weights import Weights
from dlmengine.layers.experts import Route
from dlmengine.layers.mlp import sigmoid
from dlmengine.steering.op import ordered_linear


class Llada2(Config):
    layout = Layout(
        embedding="model.word_embeddings",
        qkv=("attention.query_key_value",),
        head_norms=("attention.query_layernorm", "attention.key_layernorm"),
        mix="attention.dense",
    )

    dlmengine_recipe: Literal["llada2", "llada2.1"]
    mask_token_id: int
    pad_token_id: int  # which also ends a text
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    first_k_dense_replace: NonNegativeInt
    moe_intermediate_size: PositiveInt
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    num_shared_experts: PositiveInt
    n_group: PositiveInt
    topk_group: PositiveInt
    routed_scaling_factor: float
    use_qk_norm: Literal[True] = True
    norm_topk_prob: Literal[True] = True
    score_function: Literal["sigmoid"] = "sigmoid"
    moe_router_enable_expert_bias: Literal[True] = True
    router_dtype: Literal["fp32"] = "fp32"
    use_rmsnorm: Literal[True] = True
    use_bias: Literal[False] = False
    use_qkv_bias: Literal[False] = False
    using_split_qkv_in_self_attention: Literal[False] = False
    norm_head: Literal[False] = False
    norm_softmax: Literal[False] = False

    @model_validator(mode="after")
    def _can_route(self) -> Self:
        size, rest = divmod(self.num_experts, self.n_group)
        is_enough = self.num_experts_per_tok <= size * self.topk_group <= self.num_experts
        if rest or size < 2 or not is_enough:
            raise ValueError("num_experts does not fit n_group, topk_group and num_experts_per_tok")
        return self

    @property
    def turned(self) -> int:
        if self.partial_rotary_factor is None:
            raise ValueError("partial_rotary_factor is missing")
        return int(self.head_size * self.partial_rotary_factor)

    def spec(self) -> Spec:
        end = self.pad_token_id if self.eos_token_id is None else self.eos_token_id
        name, mask, ends = self.dlmengine_recipe, self.mask_token_id, [end, self.eot_token_id]
        return self.spec_with(name, mask, ends, block=32, has_experts=True)

    def mlp(self, weights: Weights, name: str, layer: int) -> nn.Module:
        if layer < self.first_k_dense_replace:
            return super().mlp(weights, name, layer)
        return Mixture(self, weights, f"{name}.mlp")


class Mixture(nn.Module):
    def __init__(self, config: Llada2, weights: Weights, name: str) -> None:
        super().__init__()
        d, count, wide = config.hidden_size, config.num_experts, config.moe_intermediate_size
        self.config = config
        self.router = weights.exact(f"{name}.gate.weight", count, d)
        self.bias = weights.exact(f"{name}.gate.expert_bias", count)
        self.experts = weights.experts(
            [borrow_mlp(weights, f"{name}.experts.{n}", d, wide) for n in range(count)]
        )
        wide *= config.num_shared_experts
        self.shared = gated_mlp(weights, f"{name}.shared_experts", d, wide)

    def route(self, x: Tensor) -> Route:
        """The bias decides which experts are chosen, but not how much each counts."""
        config = self.config
        scores = sigmoid(ordered_linear(x.flatten(0, -2).float(), self.router))
        biased = (scores + self.bias).unflatten(1, (config.n_group, -1))
        groups = biased.topk(2).values.sum(2)
        worst = groups.topk(config.n_group - config.topk_group, largest=False).indices
        biased = biased + torch.zeros_like(groups).scatter_(1, worst, -torch.inf)[..., None]
        experts = biased.flatten(1).topk(config.num_experts_per_tok).indices
        chosen = scores.gather(1, experts)
        return Route(experts, config.routed_scaling_factor * chosen / (chosen.sum(1, True) + 1e-20))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.shared(x, residual).add_(self.experts(x, self.route(x)))
