"""Products with a packed matrix: by the kernel on a CPU, and otherwise in plain torch."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import BuildError
from dlmengine.layers.packed import FLOATS, GROUP, PANEL, Packed
from dlmengine.steering.op import extension

Gelu = Literal["none", "tanh"] | None
ACTIVATIONS: dict[Gelu, int] = {None: 0, "none": 1, "tanh": 2}  # as csrc/matmul/product.h
SILU = 3
EXPANDED_AT_ONCE = 2**26  # any matrix of an 8B model's blocks, but not its head
WIDTHS = {"float32": FLOATS, "int8": 8, "int4": 4}
# Only there is the kernel known to beat oneDNN in float32.
SERVES_FLOATS = extension.product_kernels()[0] in ("avx512-vnni", "avx2")

_product = torch.ops.dlmengine.product.default


def plain_product(x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu) -> Tensor:
    """A gated matrix takes no bias, and its gate takes SiLU unless there is a `gelu`."""
    parts = [F.linear(x, part.expand(x.dtype)) for part in weight.split(EXPANDED_AT_ONCE)]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return activated(y if bias is None else y.add_(bias), gelu, weight.gated)


def activated(y: Tensor, gelu: Gelu, gated: int) -> Tensor:
    if gated:
        gate, up = y.unflatten(-1, (-1, 2, PANEL // 2)).unbind(-2)
        gate = F.gelu(gate, approximate=gelu) if gelu else F.silu(gate)
        return (gate * up).flatten(-2)[..., :gated]
    return F.gelu(y, approximate=gelu) if gelu else y


def kernel_product(
    x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu, kernel: int = 0
) -> Tensor:
    """`plain_product` of `rounded(x)`. `kernel` indexes `extension.product_kernels()`."""
    if x.dtype != torch.float32:
        return kernel_product(x.float(), weight, bias, gelu, kernel).to(x.dtype)
    outputs, is_gated = weight.gated or weight.rows, weight.gated > 0
    after = ACTIVATIONS[gelu] or SILU * is_gated
    return _product(
        x.contiguous(), weight.codes, weight.scales, bias, outputs, after, kernel, is_gated
    )


def rounded(x: Tensor, bits: int) -> Tensor:
    """The inputs as the kernel takes them, in float64: beside rounded weights, 8 bits each, with a
    scale for each group."""
    if bits == FLOATS:
        return x.double()
    groups = F.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / 127
    return ((groups / scale).round().double() * scale).flatten(-2)[..., : x.shape[-1]]


def check_product(device: torch.device, bits: int, kernel: int | None) -> None:
    """Raise unless a kernel, or with None the plain path, agrees with float64 on the CPU."""
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    noise = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device=cpu)
    x, matrix, bias = noise(17, 100), noise(70, 100) / 10, noise(70)
    weight = Packed.of([matrix], bits, device)
    gated = Packed.gating(matrix[:35], matrix[35:], bits, device)
    product = plain_product if kernel is None else functools.partial(kernel_product, kernel=kernel)
    found = [product(x.to(device), weight, bias.to(device), "none")]
    found.append(product(x.to(device), gated, None, None))

    exact = weight.expand(torch.float64).cpu()
    y = F.linear(x.double() if kernel is None else rounded(x, bits), exact)
    expected = torch.cat([F.gelu(y + bias), F.silu(y[:, :35]) * y[:, 35:]], 1)
    error = (torch.cat(found, 1).cpu() - expected).abs().max()
    is_rounded_well = (exact - matrix).abs().max() <= matrix.abs().max() * 2 ** (1.1 - bits)
    if not (error < 1e-4 and is_rounded_well):
        raise BuildError(
            f"The {bits}-bit product on {device} disagrees with the reference. Do not trust this "
            "build: reinstall dlmengine, and report the output of `dlmengine doctor` if it happens "
            "again."
        )


@functools.cache
def check_once() -> None:
    for bits in WIDTHS.values():
        check_product(torch.device("cpu"), bits, 0)
