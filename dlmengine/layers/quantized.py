"""Linear maps and embeddings over packed matrices: by the kernel on a CPU, else in plain torch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.errors import BuildError
from dlmengine.layers.linear import Embedding, Gelu
from dlmengine.layers.packed import GROUP, Packed
from dlmengine.steering.op import extension  # noqa: F401 (loading it registers the op)

ACTIVATIONS: dict[Gelu, int] = {None: 0, "none": 1, "tanh": 2}  # as csrc/matmul/product.h
EXPANDED_AT_ONCE = 2**26  # any matrix of an 8B model's blocks, but not its head


class QuantizedLinear(nn.Module):
    """As `Linear`. `tuned=False` keeps to plain torch, where the inputs are not rounded."""

    def __init__(self, weight: Packed, bias: Tensor | None, tuned: bool, gelu: Gelu = None) -> None:
        super().__init__()
        self.uses_kernel = tuned and weight.codes.is_cpu
        if self.uses_kernel:
            _check_once()
            bias = None if bias is None else bias.float()
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def forward(self, x: Tensor) -> Tensor:
        product = kernel_product if self.uses_kernel else plain_product
        return product(x, self.weight, self.bias, self.gelu)


class QuantizedEmbedding(Embedding):
    table: Packed

    def __init__(self, table: Packed, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.device, self.dtype = table, table.codes.device, dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.table.lookup(ids, self.dtype)


def plain_product(x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu) -> Tensor:
    parts = [F.linear(x, part.expand(x.dtype)) for part in weight.split(EXPANDED_AT_ONCE)]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    y = y if bias is None else y.add_(bias)
    return F.gelu(y, approximate=gelu) if gelu else y


def kernel_product(
    x: Tensor, weight: Packed, bias: Tensor | None, gelu: Gelu, kernel: int = 0
) -> Tensor:
    """`plain_product` of `rounded(x)`. `kernel` indexes `extension.product_kernels()`."""
    product, floats = torch.ops.dlmengine.product.default, x.float().contiguous()
    y = product(floats, weight.codes, weight.scales, bias, weight.rows, ACTIVATIONS[gelu], kernel)
    return y if x.dtype == torch.float32 else y.to(x.dtype)


def rounded(x: Tensor) -> Tensor:
    """The inputs as the kernel takes them, in float64: 8 bits each, with a scale for each group."""
    groups = F.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / 127
    return ((groups / scale).round().double() * scale).flatten(-2)[..., : x.shape[-1]]


def check_product(device: torch.device, bits: int, kernel: int | None) -> None:
    """Raise unless a kernel, or with None the plain path, agrees with float64 on the CPU."""
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    noise = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device=cpu)
    x, matrix, bias = noise(11, 100), noise(70, 100) / 10, noise(70)
    weight = Packed.of([matrix], bits, device)
    exact = weight.expand(torch.float64).cpu()
    if kernel is None:
        found = plain_product(x.to(device), weight, bias.to(device), "none").cpu()
    else:
        found, x = kernel_product(x, weight, bias, "none", kernel), rounded(x)
    error = (found - F.gelu(F.linear(x.double(), exact, bias.double()))).abs().max()
    is_rounded_well = (exact - matrix).abs().max() <= matrix.abs().max() * 2 ** (1.1 - bits)
    if not (error < 1e-4 and is_rounded_well):
        raise BuildError(
            f"The {bits}-bit product on {device} disagrees with the reference. Do not trust this "
            "build: reinstall dlmengine, and report the output of `dlmengine doctor` if it happens "
            "again."
        )


@functools.cache
def _check_once() -> None:
    for bits in (8, 4):
        check_product(torch.device("cpu"), bits, 0)
