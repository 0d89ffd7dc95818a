"""A pack's weights on a device, and the call of the op that uses them."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from dlmengine.sae import SAE
from dlmengine.sae.model import keep_top, normalize
from dlmengine.steering import op
from dlmengine.steering.pack import Pack
from dlmengine.steering.reference import steer_reference


class Constants(nn.Module):
    def hold(self, **tensors: Tensor) -> None:
        """Not persistent, so that a model's checkpoints are the same with steering as without."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class _TopK(Constants):
    """A whole encoder, kept only to find which of the selected features make each token's top k."""

    w_enc: Tensor
    b_enc: Tensor
    ids: Tensor
    columns: Tensor

    def __init__(self, sae: SAE, ids_by_column: dict[int, int]) -> None:
        super().__init__()
        assert sae.k is not None
        self.k = sae.k
        columns, ids = torch.tensor(list(ids_by_column.items())).T
        w_enc = sae.w_enc.cpu().contiguous()
        self.hold(w_enc=w_enc, b_enc=sae.b_enc.cpu(), ids=ids, columns=columns)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        kept = keep_top(_encode(x, self.w_enc, self.b_enc), self.k)
        return h.index_copy(-1, self.columns, kept[..., self.ids])


class SteeredLayer(Constants):
    delta: Tensor
    w_enc: Tensor
    b_enc: Tensor
    w_dec: Tensor
    threshold: Tensor

    def __init__(self, pack: Pack, number: int) -> None:
        super().__init__()
        layer = pack.layers[number]
        self.index = list(pack.layers).index(number)
        self.clamp = pack.gate != "linear"
        self.normalization = layer.normalization
        self.hold(
            delta=torch.stack(
                [a.delta.get(number, layer.b_enc * 0) for a in pack.attributes.values()]
            ),
            w_enc=layer.w_enc,
            b_enc=layer.b_enc,
            w_dec=layer.w_dec,
            threshold=layer.threshold * (pack.gate == "native"),
        )
        self.topk = nn.ModuleList(
            _TopK(pack.open_sae(key), ids)
            for key in pack.needed_saes()
            if (ids := {i: j for i, (sae, j) in enumerate(layer.features) if sae == key})
        )
        is_plain_relu = not self.topk and not self.threshold.any()
        self.op_encodes = is_plain_relu and self.normalization == "none"
        self.is_fused = True  # as it is on the CPU, where it starts

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.is_fused = self.w_dec.is_meta or op.why_folded(self.w_dec.device) is None
        return self

    def activations(self, hidden: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The op's `h` and `scale`, for the gates and SAEs that its own encoder does not cover."""
        with torch.autocast(hidden.device.type, enabled=False):
            x, scale = normalize(hidden.to(_at_least_float32(hidden)), self.normalization)
            if not self.clamp:
                return None, scale
            h = _encode(x, self.w_enc, self.b_enc)
            h = h * (h > self.threshold)
            for topk in self.topk:
                h = topk(x, h)
            return h, scale

    def edit(
        self, x: Tensor, alpha: Tensor, row: Tensor, step: Tensor, mask: Tensor | None
    ) -> None:
        """Steer x [B, L, d] in place. Nothing is checked but what the op checks."""
        h, scale = (None, None) if self.op_encodes else self.activations(x)
        # Read from the dict, since a module's attributes cost a microsecond each.
        held = self._buffers
        weights = held["delta"], held["w_enc"], held["b_enc"], held["w_dec"]
        edit = op.in_use(self.is_fused)
        edit(x, alpha, row, step, self.index, *weights, self.clamp, mask, h, scale)

    def edited(
        self, x: Tensor, alpha: Tensor, row: Tensor, step: Tensor, mask: Tensor | None
    ) -> Tensor:
        """The same edit as a new tensor, in plain torch, through which a gradient can flow."""
        h, scale = (None, None) if self.op_encodes else self.activations(x)
        table = alpha, row, step, self.index
        weights = self.delta, self.w_enc, self.b_enc, self.w_dec
        with torch.autocast(x.device.type, enabled=False):
            return steer_reference(
                x, *table, *weights, self.clamp, mask, h, scale, _at_least_float32(x)
            )


def _encode(x: Tensor, w_enc: Tensor, b_enc: Tensor) -> Tensor:
    return op.ordered_linear(x, w_enc.to(x.dtype)).add_(b_enc.to(x.dtype))


def _at_least_float32(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class ResidentPack:
    """Uploaded once, and only read afterwards, so that any number of runs can share it."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        op.check_once(device)
        self.pack = pack
        self.layers = {number: SteeredLayer(pack, number).to(device) for number in pack.layers}
