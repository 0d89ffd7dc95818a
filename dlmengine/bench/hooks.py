"""The steering edit as plain torch does it, for forward hooks. Each edits its states in place.

They get every advantage that a constant strength allows: shifts are worked out beforehand,
products run in the model's dtype, and the residual correction costs one decode and not two.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.errors import NumericError
from dlmengine.sae import SAE
from dlmengine.sae.sinks import ordinary_tokens
from dlmengine.steering import Pack
from dlmengine.steering.resident import SteeredLayer
from dlmengine.steering.schedule import Steer, alpha_table, resolve

Edit = Callable[[Tensor], Tensor]

ATTRIBUTES = ("first", "second", "third")
# The paper's: for each of three attributes, 20 features raised and 20 lowered.
SELECTED = 120


def random_rows(rows: int, width: int, generator: torch.Generator) -> Tensor:
    """Of about unit length."""
    bound = (3 / width) ** 0.5
    empty = torch.empty(rows, width, device=generator.device)
    return empty.uniform_(-bound, bound, generator=generator)


def random_pack(
    width: int, layers: list[int], selected: int = SELECTED, density: float = 0.5
) -> Pack:
    """Three attributes, each lowering half of its features.

    `density` is the share of activations above zero: for states of unit variance, or for any
    states if it is a half.
    """
    generator = torch.Generator().manual_seed(0)
    bias = torch.full((selected,), NormalDist().inv_cdf(min(density, 1 - 1e-9)))
    saes = {}
    for layer in layers:
        w_enc, w_dec = (random_rows(selected, width, generator) for _ in range(2))
        saes[layer] = SAE(w_enc, bias, w_dec, torch.zeros(width))
    sizes = (0.25 + torch.rand(selected, generator=generator) / 2).tolist()
    attributes = {
        name: {n: {j: sizes[j] * (-1) ** j for j in range(a, selected, 3)} for n in layers}
        for a, name in enumerate(ATTRIBUTES)
    }
    return Pack.from_features(saes, attributes)


def shifts(pack: Pack, steer: Steer, layer: int) -> Tensor:
    """s [K] under the uniform schedule."""
    steered = SteeredLayer(pack, layer)
    return _alpha(pack, steer)[0, 0, steered.index] @ steered.delta


def op_edit(pack: Pack, steer: Steer, layer: int, device: torch.device, rows: int = 1) -> Edit:
    """The fused op on a batch of `rows`, called as the engine's forward pass calls it."""
    steered, alpha = SteeredLayer(pack, layer).to(device), _alpha(pack, steer).to(device)
    zeros = torch.zeros(rows, dtype=torch.int64, device=device)

    def edit(x: Tensor) -> Tensor:
        steered.edit(x, alpha, zeros, zeros, None)
        return x

    return edit


def _alpha(pack: Pack, steer: Steer) -> Tensor:
    return torch.from_numpy(alpha_table(pack, [resolve(pack, steer, "uniform")], [1]))


class Hook:
    gate = "relu"  # under which the op makes the same edit

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def bytes(self) -> int:
        return sum(held.nbytes for held in vars(self).values() if isinstance(held, Tensor))


def _add_product(x: Tensor, coefficients: Tensor, w_dec: Tensor) -> Tensor:
    flat = x.view(-1, x.shape[-1])
    if x.dtype == w_dec.dtype:
        flat.addmm_(coefficients, w_dec)
    else:  # MDLM's and SEDD's states are float32 in every dtype
        flat.add_(coefficients @ w_dec)
    return x


class DictionaryHook(Hook):
    """The paper's: encode and decode every feature. The pack's rows lie among random ones."""

    def __init__(
        self,
        pack: Pack,
        steer: Steer,
        layer: int,
        device: torch.device,
        dtype: torch.dtype,
        features: int,
    ) -> None:
        steered, generator = pack.layers[layer], torch.Generator(device).manual_seed(layer + 1)
        features = max(features, len(steered.features))
        ids = torch.randperm(features, generator=generator, device=device)[: len(steered.features)]

        def among(others: Tensor, selected: Tensor) -> Tensor:
            return others.index_copy_(0, ids, selected.to(device)).to(dtype)

        self.w_enc = among(random_rows(features, pack.width, generator), steered.w_enc)
        self.w_dec = among(random_rows(features, pack.width, generator), steered.w_dec)
        self.b_enc = among(torch.zeros(features, device=device), steered.b_enc)
        self.shift = among(torch.zeros(features, device=device), shifts(pack, steer, layer))

    def __call__(self, x: Tensor) -> Tensor:
        h = F.linear(x.flatten(0, 1).to(self.w_enc.dtype), self.w_enc, self.b_enc).relu_()
        return _add_product(x, h.neg_().clamp_(min=self.shift), self.w_dec)


class ColumnsHook(Hook):
    """The best that we can do in plain torch: two thin products and a clamp.

    Only lowered features are encoded. The raised ones are folded into one more decoder row,
    whose coefficient is clamped to 1.
    """

    def __init__(
        self, pack: Pack, steer: Steer, layer: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        steered, shift = pack.layers[layer], shifts(pack, steer, layer)
        lowered = shift < 0

        def with_fold(values: Tensor, last: Tensor) -> Tensor:
            return torch.cat([values[lowered], last[None]]).to(device, dtype)

        self.w_negated = with_fold(-steered.w_enc, torch.zeros(pack.width))
        self.b_negated = with_fold(-steered.b_enc, torch.zeros(()))
        self.w_dec = with_fold(steered.w_dec, shift.relu() @ steered.w_dec)
        self.low = with_fold(shift, torch.ones(()))
        self.high = with_fold(torch.zeros_like(shift), torch.ones(()))

    def __call__(self, x: Tensor) -> Tensor:
        negated = F.linear(x.flatten(0, 1).to(self.w_dec.dtype), self.w_negated, self.b_negated)
        return _add_product(x, negated.clamp_(self.low, self.high), self.w_dec)


class VectorHook(Hook):
    """A contrastive vector: one addition, whose cost does not depend on where the vector points."""

    gate = "linear"

    def __init__(
        self, pack: Pack, steer: Steer, layer: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.vector = (shifts(pack, steer, layer) @ pack.layers[layer].w_dec).to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return x.add_(self.vector)


class FoldedHook(Hook):
    """For a layer whose rows read nothing: all that they do is one addition."""

    def __init__(
        self, pack: Pack, steer: Steer, layer: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.gate = pack.gate
        zeros = torch.zeros(1, 1, pack.width)
        self.vector = op_edit(pack, steer, layer, zeros.device)(zeros)[0, 0].to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return x.add_(self.vector)


def check_edit(
    name: str,
    edit: Edit,
    pack: Pack,
    steer: Steer,
    layer: int,
    x: Tensor,
    dtype: torch.dtype,
) -> None:
    """Raise unless `edit`, whose products are in `dtype`, changes `x` as the op does."""
    gate: Any = edit.gate if isinstance(edit, Hook) else pack.gate
    op = op_edit(replace(pack, gate=gate), steer, layer, x.device, len(x))
    # A hook's product adds to the states in parts, and a sink's rounding would then hide the edit.
    kept = ordinary_tokens([x.flatten(0, 1)]).view(x.shape[:2])
    expected, found, x = op(x.clone())[kept].float(), edit(x.clone())[kept].float(), x[kept]
    size, error = float((expected - x).norm()), float((found - expected).norm())
    # Relative to the edit and not the states, which may dwarf it, plus their own last rounding.
    allowed = max(1e-4, 4 * torch.finfo(dtype).eps) * size
    allowed += torch.finfo(x.dtype).eps * float(expected.norm())
    if not error <= allowed:
        raise NumericError(
            f"The {name} hook differs from the op at layer {layer}, by {error:.3g} in an edit of "
            f"{size:.3g}, so their times cannot be compared. Run `dlmengine doctor`."
        )


@contextmanager
def hooked(blocks: nn.ModuleList, edits: Mapping[int, Edit]) -> Iterator[None]:
    def as_hook(edit: Edit) -> Callable[[nn.Module, Any, Any], Any]:
        def hook(block: nn.Module, inputs: Any, output: Any) -> Any:
            is_tuple = isinstance(output, tuple)  # as in transformers 4
            return (edit(output[0]), *output[1:]) if is_tuple else edit(output)

        return hook

    with ExitStack() as handles:
        for layer, edit in edits.items():
            handles.enter_context(blocks[layer].register_forward_hook(as_hook(edit)))
        yield
