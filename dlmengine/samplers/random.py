"""Random numbers with no state: each is a hash of (seed, purpose, step, position).

So batchmates, skipped steps and graph replay change nothing. Stored seeds rely on these hashes.
"""

import hashlib
import secrets
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

SEED_BITS = 53  # so that a seed survives JSON readers that hold numbers as doubles

Array = TypeVar("Array", Tensor, np.ndarray)


class Purpose(IntEnum):
    TOKEN = 1
    REVEAL = 2
    ORDER = 3


def fresh_seed() -> int:
    return secrets.randbits(SEED_BITS)


def row_seed(seed: int, index: int) -> int:
    """Hashed, so that runs with neighbouring seeds share no sample."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - SEED_BITS)


def _top_bits(x: Array, count: int) -> Array:
    """A logical right shift, which torch's signed integers lack."""
    return (x >> (64 - count)) & ((1 << count) - 1)


def _mix(x: Array) -> Array:
    """SplitMix64's finaliser, with its constants as signed integers. Products wrap."""
    x = (x ^ _top_bits(x, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _top_bits(x, 37)) * (0x94D049BB133111EB - 2**64)
    return x ^ _top_bits(x, 33)


def seed_key(seed: Array) -> Array:
    """The seed's share of the hash, done once for a request."""
    return _mix(seed + (0x9E3779B97F4A7C15 - 2**64))


def uniform(key: Array, purpose: Purpose, step: Array | int, position: Array) -> Array:
    """float64 in (0, 1). The int64 arguments broadcast."""
    counter = (position + (int(purpose) << 56)) + step * (1 << 28)
    bits: Any = _top_bits(_mix(key ^ _mix(counter)), 52)
    if isinstance(key, Tensor):  # which would add in float32
        bits = bits.double()
    return (bits + 0.5) * 2.0**-52
