"""Products with a packed matrix: by the kernel on a CPU, and otherwise in plain torch."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import BuildError
from dlmengine.layers.devices import runs
from dlmengine.layers.hadamard import GROUP, block_size
from dlmengine.layers.packed import FLOATS, FORMATS, PANEL, Packed, interleaved
from dlmengine.steering.op import extension

Gelu = Literal["none", "tanh"] | None
Product = Callable[..., Tensor]  # of x, weight, bias and gelu

ACTIVATIONS: dict[Gelu, int] = {None: 0, "none": 1, "tanh": 2}  # as csrc/matmul/product.h
SILU = 3
EXPANDED_AT_ONCE = 2**26  # any matrix of an 8B model's blocks, but not its head
LEAST_INTEGER_TOKENS = 32  # CUDA's integer product refuses 16 or fewer
WIDTHS = {"float32": FLOATS} | FORMATS
# Only on x86 is the kernel known to beat oneDNN in float32.
SERVES_FLOATS = "avx2" in extension.product_kernels()

_product = torch.ops.dlmengine.product.default


def plain_product(x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu) -> Tensor:
    """A gated matrix takes no bias, and its gate takes SiLU unless there is a `gelu`."""
    parts = weight.split(EXPANDED_AT_ONCE)
    if weight.bits == FLOATS:
        return _finished([F.linear(x, part.expand(x.dtype)) for part in parts], weight, bias, gelu)
    # Rotating the inputs is less work than rotating the weights back. Both sides are scaled as by
    # an orthogonal matrix, so that float16 holds them.
    root, ys = block_size(weight.columns) ** 0.5, []
    turned = (weight.rotate(x) / root).to(x.dtype)
    for part in parts:
        scales = (part.row_scales[:, None] * root).to(x.dtype)
        ys.append(F.linear(turned, part.integers()[: part.rows] * scales))
    return _finished(ys, weight, bias, gelu)


def integer_product(x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu) -> Tensor:
    """As the kernel's, by torch's integer product. It reads 8-bit weights where they lie."""
    integers, scales = rounded(x.reshape(-1, x.shape[-1]), weight)
    integers = F.pad(integers, (0, 0, 0, max(LEAST_INTEGER_TOKENS - len(scales), 0)))
    ys = []
    for part in weight.split(EXPANDED_AT_ONCE):
        sums = torch._int_mm(integers, part.integers().T)[: len(scales), : part.rows]
        ys.append((sums * scales * part.row_scales).to(x.dtype).view(*x.shape[:-1], part.rows))
    return _finished(ys, weight, bias, gelu)


def has_integer_product(device: torch.device) -> bool:
    return runs(_try_integers, device)


def _try_integers(device: torch.device) -> None:
    ones = torch.ones(LEAST_INTEGER_TOKENS, GROUP, dtype=torch.int8, device=device)
    torch._int_mm(ones, ones.T)


def kernel_product(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    gelu: Gelu,
    kernel: int = 0,
    residual: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """`plain_product`, with x `rounded` if the weights are, plus `residual`.

    `kernel` indexes `extension.product_kernels()`. With `counts`, `weight` is that many matrices
    of whole panels, each for so many of the tokens in turn, and `weight.rows` counts one's rows.
    """
    if x.dtype != torch.float32:
        y = kernel_product(x.float(), weight, bias, gelu, kernel, None, counts).to(x.dtype)
        return y if residual is None else y.add_(residual)
    outputs, is_gated = weight.gated or weight.rows, weight.gated > 0
    after = ACTIVATIONS[gelu] or SILU * is_gated
    return _product(
        x.contiguous(), weight.codes, weight.scales, weight.gains, bias, outputs, after, kernel,
        is_gated, residual if residual is None else residual.contiguous(), counts,
    )  # fmt: skip


def rounded(x: Tensor, weight: Packed) -> tuple[Tensor, Tensor]:
    """The inputs as the kernel takes them: rotated, in int8, with a scale for each token."""
    turned = weight.rotate(x.float())
    scales = turned.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / 127
    return (turned / scales).round_().to(torch.int8), scales


def activated(y: Tensor, gelu: Gelu, gated: int) -> Tensor:
    if gated:
        gate, up = y.unflatten(-1, (-1, 2, PANEL // 2)).unbind(-2)
        gate = F.gelu(gate, approximate=gelu) if gelu else F.silu(gate)
        return (gate * up).flatten(-2)[..., :gated]
    return F.gelu(y, approximate=gelu) if gelu else y


def _finished(ys: list[Tensor], weight: Packed, bias: Tensor | None, gelu: Gelu) -> Tensor:
    y = ys[0] if len(ys) == 1 else torch.cat(ys, -1)
    return activated(y if bias is None else y.add_(bias), gelu, weight.gated)


def check_product(device: torch.device, bits: int, product: Product) -> None:
    """Raise unless `product` agrees with float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    noise = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    # In few digits, which rotate exactly whatever the order of the sums.
    x, matrix, bias = (noise(17, 100) * 64).round() / 64, noise(70, 100) / 10, noise(70)
    weight = Packed.of([matrix], bits)
    gated = replace(Packed.of(interleaved(matrix[:35], matrix[35:]), bits), gated=35)
    found = [product(x.to(device), weight.to(device), bias.to(device), "none")]
    found.append(product(x.to(device), gated.to(device), None, None))

    exact = weight.expand(torch.float64)
    y = F.linear(x.double(), exact)
    if bits != FLOATS and product is not plain_product:
        integers, scales = rounded(x, weight)
        sums = F.linear(integers.double(), weight.integers()[:70].double())
        y = sums * scales * weight.row_scales
    expected = torch.cat([F.gelu(y + bias), F.silu(y[:, :35]) * y[:, 35:]], 1)
    error = (torch.cat(found, 1).cpu() - expected).abs().max()
    is_rounded_well = (exact - matrix).norm() <= matrix.norm() * 2 ** (1 - bits)
    if not (error < 1e-4 and is_rounded_well):
        raise BuildError(
            f"The {bits}-bit product on {device} disagrees with the reference. Do not trust this "
            "build: reinstall dlmengine, and report the output of `dlmengine doctor` if it happens "
            "again."
        )


@functools.cache
def check_once() -> None:
    for bits in WIDTHS.values():
        check_product(torch.device("cpu"), bits, kernel_product)
