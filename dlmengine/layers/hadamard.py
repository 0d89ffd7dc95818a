"""The rotation that rounded weights and their inputs share, in plain torch.

Each block of channels is multiplied by a Hadamard matrix, as in csrc/matmul/cpu/rounding.h. A block
is the largest power of two that divides the channels. Nothing is normalised: the weights' scales
take that in.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 64  # channels are padded to a multiple of this


def padded(channels: int) -> int:
    return channels + -channels % GROUP


def block_size(channels: int) -> int:
    return padded(channels) & -padded(channels)


def signs(channels: int) -> Tensor:
    """As if random. Without them, what all channels have in common would be rotated into one."""
    hashed = torch.arange(channels, device="cpu").square() % 2**32 * 0x1E3779B1
    return (1 - (hashed >> 31) % 2 * 2).float()


def rotated(x: Tensor) -> Tensor:
    """Padded. On integers of 8 bits it is exact in float32, and so the same in any batch."""
    if x.shape[-1] % GROUP:
        x = F.pad(x, (0, -x.shape[-1] % GROUP))
    # A Hadamard matrix is the Kronecker product of two smaller ones.
    outer = _hadamard(block_size(x.shape[-1]) // GROUP, x.device, x.dtype)
    blocks = (x.reshape(-1, GROUP) @ _hadamard(GROUP, x.device, x.dtype)).view(
        -1, len(outer), GROUP
    )
    return (blocks.mT @ outer).mT.reshape(x.shape)


@cache
@torch.inference_mode(False)
def _hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.cat([matrix.repeat(1, 2), torch.cat([matrix, -matrix], 1)])
    return matrix.to(device, dtype)
