"""Finding each matrix's large inputs, so that rounding can spare them.

A few channels carry values a thousand times the others', and multiply the weights' errors by as
much. So an input is divided by the square root of its size, and its weights are multiplied by it.
Those channels are a property of the model and hardly of the text, so random tokens find them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones.base import Backbone, noise_level
from dlmengine.layers.linear import Linear
from dlmengine.layers.packed import Packed
from dlmengine.layers.product import Product

ROWS, TOKENS = 2, 64
HIDDEN = 0.3  # the share of them, in a diffusion model


@torch.inference_mode()
def input_gains(model: Backbone, matrices: Sequence[Packed]) -> list[Tensor | None]:
    """For each of `matrices`, if one of the model's linear maps has it. This spends the model."""
    found: dict[int, Tensor] = {}

    def noting(product: Product, x: Tensor, weight: Packed, *rest: Any) -> Tensor:
        power = x.flatten(0, -2).float().cpu().square().mean(0)
        excess = (power / power.median()).nan_to_num(1, 1).clamp(1, 2**32)
        found[id(weight.codes)] = excess.sqrt().rsqrt()
        return product(x, weight, *rest)

    maps = [module for module in model.modules() if isinstance(module, Linear)]
    for linear in maps:
        linear.product = partial(noting, linear.product)
    sigma = noise_level(torch.full([1], HIDDEN, device=model.device))
    model.head(model(model.whole(_tokens(model).to(model.device), sigma=sigma)))
    return [found.get(id(matrix.codes)) for matrix in matrices]


def _tokens(model: Backbone) -> Tensor:
    spec, generator = model.spec, torch.Generator().manual_seed(0)
    shape = ROWS, min(TOKENS, spec.max_length)
    # A vocabulary begins with its special tokens and bytes, and then its commonest words.
    first = spec.vocabulary // 200
    ids = first + torch.randint(spec.vocabulary // 6 + 1, shape, generator=generator, device="cpu")
    is_hidden = torch.rand(shape, generator=generator, device="cpu") < HIDDEN
    ids = spec.noised(ids, is_hidden, generator)
    if spec.frame:
        ids[:, 0], ids[:, -1] = spec.frame
    return ids
