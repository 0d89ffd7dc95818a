"""The compiled extension: loading it, and holding the op to the reference on each device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import BuildError
from dlmengine.steering.cards import why_kernel_fails
from dlmengine.steering.folded import steer_folded_
from dlmengine.steering.reference import steer_reference

try:
    import dlmengine._C as extension  # after torch, whose libraries it links
except ImportError as failure:
    raise BuildError(
        f"dlmengine's compiled extension did not load ({failure}). In a clone, build it with "
        "`make install` or `pip install --no-build-isolation -e .`. After `pip install .`, run "
        "from outside the clone, whose unbuilt source hides the installed package."
    ) from failure

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Takes the arguments of `steer_reference`, and edits x in place.
steer_ = torch.ops.dlmengine.steer_.default


@torch.library.register_fake("dlmengine::steer_")
def _edits_in_place(*arguments: Any, **options: Any) -> None:
    return None


_linear = torch.ops.dlmengine.linear.default


@torch.library.register_fake("dlmengine::linear")
def _product_shape(x: Tensor, w: Tensor, kernel: int = 0) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(w))


def is_fusable(x: Tensor) -> bool:
    """For the CPU's float32 kernels, which have no backward pass."""
    return x.is_cpu and x.dtype == torch.float32 and not x.requires_grad


def ordered_linear(x: Tensor, weight: Tensor, kernel: int = 0) -> Tensor:
    """`F.linear`, whose order of sums follows the batch and the threads. On a CPU in float32 this
    one's does not. `weight` or its transpose is contiguous."""
    if is_fusable(x) and is_fusable(weight):
        return _linear(x.contiguous(), weight, kernel)
    return F.linear(x, weight)


def why_folded(device: torch.device) -> str | None:
    """Why a device steers in plain torch, and any cure. None if it has the fused op."""
    if device.type == "cuda":
        return why_kernel_fails(device.index, extension.cuda_archs)
    return None if device.type == "cpu" else "The fused op is written for CPUs and CUDA."


def in_use(is_fused: bool) -> Callable[..., None]:
    return steer_ if is_fused else steer_folded_


def kernel_name(device: torch.device) -> str:
    if why_folded(device):
        return f"{device.type} (plain torch)"
    built = extension.cpu_kernel() if device.type == "cpu" else extension.cuda_archs
    return f"{device.type} ({built})"


def check_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Run small cases, vector-aligned and not, and raise if one differs from the reference."""
    name, edit = kernel_name(device), in_use(why_folded(device) is None)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    cases = [(3, 19, 67, True), (3, 19, 128, True), (3, 19, 128, False)]
    if device.type == "cuda":
        cases.append((1, 70, 4096, True))  # few, wide tokens are launched as clusters
    for batch, length, width, clamp in cases:
        x, mask = noise(batch, length, width).to(dtype), noise(batch, length) > -1
        row, step = torch.tensor([[1, 0, 2], [2, 0, 1]], device="cpu")[:, :batch]
        weights = noise(2, 13), noise(13, width) / width**0.5, noise(13), noise(13, width) / 4
        arguments = (x, noise(2, 3, 1, 2), row, step, 0, *weights, clamp, mask)
        expected = steer_reference(*arguments)
        copies = [a.to(device, copy=True) if isinstance(a, Tensor) else a for a in arguments]
        edit(*copies)
        edited = torch.as_tensor(copies[0]).cpu()
        if not torch.allclose(edited, expected, rtol=torch.finfo(dtype).eps, atol=1e-4):
            raise BuildError(
                f"The {name} kernel disagrees with the reference in {dtype}, by up to "
                f"{(edited - expected).abs().max():.3g}. Do not trust this build: reinstall "
                "dlmengine, and report the output of `dlmengine doctor` if it happens again."
            )


@functools.cache
def check_once(device: torch.device) -> None:
    """Only what we compiled. Plain torch follows the host program's choice of precision."""
    for dtype in () if why_folded(device) else DTYPES.values():
        check_kernel(device, dtype)
