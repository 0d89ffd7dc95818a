"""torch's flash attention over lanes that lie end to end, which pads nothing on a GPU."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.errors import BuildError
from dlmengine.layers.devices import runs
from dlmengine.layers.ragged import Layout, attention_reference


class Varlen(NamedTuple):
    """Each query sees all of its lane's keys."""

    query_starts: Tensor  # int32 [lanes + 1]
    key_starts: Tensor
    most_queries: int  # of any lane
    most_keys: int
    read: Tensor | None = None  # where each key lies in the cache; None if they are the pass's own


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, lanes: Varlen, scale: float) -> Tensor:
    """From q [N, heads, D], and k and v [any, key heads, D], to [N, heads · D].

    This is the op under `torch.nn.attention.varlen`, whose wrapper imports torch's compiler.
    """
    if lanes.read is not None:
        k, v = k.index_select(0, lanes.read), v.index_select(0, lanes.read)
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(q, k, v, *lanes[:4], 0.0, False, False, scale=scale)[0].flatten(1)


def has_varlen(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """It takes CUDA from compute capability 8.0, half precision, and heads of up to 256."""
    return runs(_try_varlen, device, dtype, size)


def _try_varlen(device: torch.device, dtype: torch.dtype, size: int) -> None:
    x = torch.ones(2, 1, size, dtype=dtype, device=device)
    starts = torch.arange(3, dtype=torch.int32, device=device)
    varlen_attention(x, x, x, Varlen(starts, starts, 1, 1), 1.0)


def check_varlen(device: torch.device, dtype: torch.dtype, size: int) -> None:
    """Raise unless it agrees with float64 on the CPU, for uneven lanes and shared key heads."""
    generator = torch.Generator().manual_seed(0)
    noise = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    q, keys_and_values = noise(9, 4, size).to(dtype), noise(150, 2, 2, size).to(dtype)
    starts = torch.tensor([[0, 1, 6, 9], [0, 137, 142, 150]], dtype=torch.int32, device="cpu")
    lanes = Varlen(starts[0].to(device), starts[1].to(device), 5, 137)
    k, v = keys_and_values.to(device).unbind(1)
    found = varlen_attention(q.to(device), k, v, lanes, 0.1)

    first, reach = (
        at.repeat_interleave(starts[0].diff()) for at in (starts[1, :-1], starts[1, 1:])
    )
    layout = Layout(1, len(q), first=first[None], reach=reach[None])
    expected = attention_reference(q, k.cpu(), v.cpu(), layout, 0.1)
    if not (found.cpu() - expected).abs().max() < max(4 * torch.finfo(dtype).eps, 1e-4):
        raise BuildError(
            f"torch's variable-length attention on {device} disagrees with the reference in "
            f"{dtype}. Try another release of torch, and report the output of `dlmengine doctor`."
        )
