"""Whether this installation computes what it should. Nothing here downloads."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.backbones.families import build
from dlmengine.backbones.weights import RandomWeights, Weights
from dlmengine.engine import Engine
from dlmengine.errors import BuildError
from dlmengine.layers.devices import CPU
from dlmengine.layers.experts import check_grouped, has_grouped_product
from dlmengine.layers.norms import RMSNorm
from dlmengine.layers.packed import FORMATS
from dlmengine.layers.product import (
    WIDTHS,
    check_product,
    has_integer_product,
    integer_product,
    kernel_product,
    plain_product,
)
from dlmengine.layers.ragged import check_attention
from dlmengine.layers.rotation import plain_rotate, rotate
from dlmengine.layers.varlen import check_varlen, has_varlen
from dlmengine.loading.device import choose_device, choose_dtype, gpus
from dlmengine.loading.recipe import load_recipe
from dlmengine.runtime.capture import Capturer
from dlmengine.sae import SAE
from dlmengine.sampling import Keywords
from dlmengine.steering import Pack, op
from dlmengine.steering.cards import why_torch_fails
from dlmengine.steering.records import ModelIdentity

WIDTH, HEAD = 64, 128
TINY_MDLM = {"hidden_dim": WIDTH, "n_blocks": 2, "n_heads": 4, "cond_dim": 16, "vocab_size": 97}
SAMPLERS: list[Keywords] = [
    {"sampler": "ancestral"},
    {"sampler": "confidence"},
    {"sampler": "confidence", "block": 4, "cache": "dual"},
]

Checks = Iterator[tuple[str, Callable[[], None]]]


def checks() -> Checks:
    """Each check's name, and a function that raises if it fails."""
    for kernel in op.extension.cpu_kernels():
        for name, dtype in op.DTYPES.items():
            yield f"op on cpu ({kernel}) in {name}", partial(_check_cpu_kernel, kernel, dtype)
    for number, kernel in enumerate(op.extension.product_kernels()):
        for name, bits in WIDTHS.items():
            own = partial(kernel_product, kernel=number)
            yield f"product on cpu ({kernel}) in {name}", partial(check_product, CPU, bits, own)
    for number, kernel in enumerate(op.extension.attention_kernels()):
        yield f"attention on cpu ({kernel})", partial(check_attention, number)
    yield "norm and rotation on cpu", _check_rowwise
    for device in gpus():
        yield from gpu_checks(device)


def gpu_checks(device: torch.device) -> Checks:
    """A fast path of torch's that the device lacks is not used, and so has no check."""
    if device.type == "cuda" and why_torch_fails(device.index):
        yield f"torch on {device}", partial(_check_usable, device)
        return
    kind, usual = "plain" if op.why_folded(device) else "fused", choose_dtype(None, device)
    for name, dtype in op.DTYPES.items():
        yield f"{kind} op on {device} in {name}", partial(op.check_kernel, device, dtype)
    for name, bits in FORMATS.items():
        check = partial(check_product, device, bits)
        yield f"product on {device} in {name}", partial(check, plain_product)
        if has_integer_product(device):
            yield f"integer product on {device} in {name}", partial(check, integer_product)
    if has_grouped_product(device, usual):
        yield f"grouped product on {device}", partial(check_grouped, device, usual)
    if has_varlen(device, usual, HEAD):
        yield f"variable-length attention on {device}", partial(check_varlen, device, usual, HEAD)
    yield f"generation on {device}", partial(check_generation, device)
    if device.type == "cuda":
        yield f"graph replay on {device}", partial(check_replay, device)


def _check_usable(device: torch.device) -> None:
    choose_device(device)


def _check_cpu_kernel(kernel: str, dtype: torch.dtype) -> None:
    active = op.extension.cpu_kernel()
    op.extension.use_cpu_kernel(kernel)
    try:
        op.check_kernel(CPU, dtype)
    finally:
        op.extension.use_cpu_kernel(active)


def _check_rowwise() -> None:
    noise = torch.randn(3, 2, 5, 2, 38, generator=torch.Generator().manual_seed(0))
    x, turn, gain = noise[0], noise[1], noise[2, 0, 0, 0]
    expected = plain_rotate(F.rms_norm(x, [38], gain, 1e-5), turn)
    if not torch.allclose(rotate(RMSNorm(gain, 1e-5)(x), turn), expected, atol=1e-5):
        raise BuildError("The norm or the rotation disagrees with plain torch.")


def check_generation(device: torch.device) -> None:
    """A small model must write there what it writes on the CPU."""
    if case := _first_difference(_tiny_engine(CPU), _tiny_engine(device)):
        raise BuildError(f"{device} differs from the CPU under {case}. Use --device cpu.")


def check_replay(
    device: torch.device, capturer: Callable[[torch.device], Capturer] = Capturer
) -> None:
    """Replay must give the eager loop's tokens, also when a graph is reused with other data."""
    eager = _tiny_engine(device)
    if case := _first_difference(eager, Engine(eager.model, eager.identity, capturer=capturer)):
        raise BuildError(f"Replay differs from the eager loop under {case}. Do not use --graphs.")


class _SameWeights(Weights):
    """Random, and alike on every device. In float32, so that other kernels do not tip a draw."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.float32)
        self.source = RandomWeights(CPU, torch.float32, tuned=False, seed=0)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.source.take(name, *shape).to(self.device)


def _tiny_engine(device: torch.device) -> Engine:
    model = build(load_recipe("mdlm").config | TINY_MDLM, _SameWeights(device))
    return Engine(model, ModelIdentity(id="random weights", revision=None, fingerprint="random"))


def _first_difference(first: Engine, second: Engine) -> str | None:
    w_enc, w_dec = torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(0)) / 8
    sae = SAE(w_enc, torch.zeros(8), w_dec, torch.zeros(WIDTH))
    pack = Pack.from_features({0: sae}, {"test": {0: {j: (-1.0) ** j for j in range(8)}}})
    for sampler in SAMPLERS:
        for seed, steer in enumerate(({"test": 5}, {"test": -5}, {"test": 0}, None)):
            expected, found = (
                engine.generate(
                    [[1, 2, 3, 4], [5, 6, 7, 8][: 4 - seed % 2]],
                    steer=steer,
                    seed=seed,
                    pack=pack,
                    **sampler | {"length": 12, "steps": 6},
                )
                for engine in (first, second)
            )
            if found != expected:
                return f"{sampler} with steer={steer}"
    return None
