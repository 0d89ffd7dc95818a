"""The diffusion transformer of MDLM and SEDD."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.config import ModelConfig, Section
from dlmengine.backbones.weights import Weights
from dlmengine.layers.mlp import silu
from dlmengine.layers.passes import Context, Pass
from dlmengine.layers.rotation import frequencies, rotation

TIME_FEATURES = 256
MODULATIONS = 6  # a block's: shift, scale and gate, for attention and then for the MLP


class Config(ModelConfig):
    """Under MDLM's names."""

    hidden_dim: PositiveInt
    n_blocks: PositiveInt
    n_heads: PositiveInt
    cond_dim: PositiveInt
    model_length: PositiveInt
    vocab_size: PositiveInt  # the mask is the last id, and the end token the one before
    time_conditioning: bool = False

    def build(self, weights: Weights) -> Backbone:
        return DiT("mdlm", "backbone.", self, weights)


class SeddModel(Section):
    type: Literal["ddit"] = "ddit"
    hidden_size: PositiveInt
    n_blocks: PositiveInt
    n_heads: PositiveInt
    cond_dim: PositiveInt
    length: PositiveInt = 1024
    scale_by_sigma: Literal[True]


class SeddGraph(Section):
    type: Literal["absorb"]


class SeddNoise(Section):
    type: Literal["loglinear"]


class SeddConfig(ModelConfig):
    tokens: PositiveInt
    model: SeddModel
    graph: SeddGraph
    noise: SeddNoise

    def build(self, weights: Weights) -> Backbone:
        renamed = Config(
            hidden_dim=self.model.hidden_size,
            n_blocks=self.model.n_blocks,
            n_heads=self.model.n_heads,
            cond_dim=self.model.cond_dim,
            model_length=self.model.length,
            vocab_size=self.tokens + 1,
            time_conditioning=True,
        )
        return DiT("sedd", "", renamed, weights)


def modulated_norm(x: Tensor, weight: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """The residual stream and its norms stay float32 in every dtype, as the authors' do."""
    normed = F.layer_norm(x, x.shape[-1:], eps=1e-5)
    return torch.addcmul(shift, normed, torch.addcmul(weight, weight, scale)).to(weight.dtype)


class Block(nn.Module):
    def __init__(self, config: Config, weights: Weights, name: str, layer: int) -> None:
        super().__init__()
        d = config.hidden_dim
        self.own = slice(layer * MODULATIONS, (layer + 1) * MODULATIONS)
        self.attention_norm = weights.take(f"{name}.norm1.weight", d)
        qkv = weights.borrow(f"{name}.attn_qkv.weight", 3 * d, d).chunk(3)
        is_last = layer == config.n_blocks - 1
        self.attention = weights.attention(qkv, None, config.n_heads, layer, is_last)
        self.mix = weights.linear(f"{name}.attn_out", d, d, bias=False)
        self.mlp_norm = weights.take(f"{name}.norm2.weight", d)
        self.up = weights.linear(f"{name}.mlp.0", d, 4 * d, gelu="tanh")
        self.down = weights.linear(f"{name}.mlp.2", 4 * d, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        modulation, queries = context.modulation[self.own], context.queries
        shift, scale = map(context.run.shown.by_lane, modulation[:2])
        gate, mlp_shift, mlp_scale, mlp_gate = map(queries.by_lane, modulation[2:])
        attended = self.attention(modulated_norm(x, self.attention_norm, shift, scale), context)
        x = torch.addcmul(queries.pick(x), gate, self.mix(attended))
        wide = self.up(modulated_norm(x, self.mlp_norm, mlp_shift, mlp_scale))
        return torch.addcmul(x, mlp_gate, self.down(wide))


class DiT(Backbone):
    def __init__(self, family: str, prefix: str, config: Config, weights: Weights) -> None:
        super().__init__()
        d, vocabulary, small = config.hidden_dim, config.vocab_size, config.cond_dim
        self.spec = Spec(
            family,
            d,
            config.n_blocks,
            vocabulary,
            config.model_length,
            mask_id=vocabulary - 1,
            pad_id=vocabulary - 2,
            end_ids=(vocabulary - 2,),
            barred_ids=(vocabulary - 1,),
            is_timed=config.time_conditioning,
            is_rotary=True,
        )
        # The largest tensors come first, while there is room for their passing copies.
        self.head = weights.head(f"{prefix}output_layer.linear", d, vocabulary, bias=True)
        self.embedding = weights.embedding(f"{prefix}vocab_embed.embedding", vocabulary, d)
        self.head_norm = weights.take(f"{prefix}output_layer.norm_final.weight", d)

        # The stored frequencies are only checked: they must stay float32 in every dtype.
        half = d // config.n_heads // 2
        weights.take(f"{prefix}rotary_emb.inv_freq", half)
        self.frequencies = frequencies(half, 10_000, weights.device)

        self.time_rates = frequencies(TIME_FEATURES // 2, 10_000, weights.device)
        self.time_up = weights.linear(f"{prefix}sigma_map.mlp.0", TIME_FEATURES, small)
        self.time_down = weights.linear(f"{prefix}sigma_map.mlp.2", small, small)
        # All adaLN maps read the same vector, so they are one product.
        blocks = [f"{prefix}blocks.{n}" for n in range(config.n_blocks)]
        widths = {f"{name}.adaLN_modulation": MODULATIONS * d for name in blocks}
        widths[f"{prefix}output_layer.adaLN_modulation"] = 2 * d
        self.adaptive = weights.merged(*weights.borrow_all(widths, small, bias=True))
        is_dry, no_noise = self.head_norm.is_meta, torch.zeros(1, device=weights.device)
        self.timeless = () if is_dry else self.modulation(no_noise)
        self.blocks = nn.ModuleList(
            Block(config, weights, name, n) for n, name in enumerate(blocks)
        )

    def modulation(self, sigma: Tensor) -> Sequence[Tensor]:
        angles = sigma.float()[:, None, None] * self.time_rates
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.dtype)
        condition = silu(self.time_down(silu(self.time_up(features))))
        return self.adaptive(condition).float().split(self.spec.width, -1)

    def embed(self, run: Pass) -> tuple[Tensor, Context]:
        modulation = self.timeless
        if self.spec.is_timed:
            assert run.sigma is not None
            modulation = self.modulation(run.sigma)
        turn = rotation(run.shown.positions, self.frequencies)
        return self.embedding(run.ids).float(), Context(run, run.shown, turn, modulation)

    def finish(self, x: Tensor, context: Context) -> Tensor:
        shift, scale = map(context.queries.by_lane, context.modulation[-2:])
        return modulated_norm(x, self.head_norm, shift, scale)
