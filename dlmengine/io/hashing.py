"""Names for content. Stored runs and sweeps hold them, so their values must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor


def raw_bytes(value: Tensor | np.ndarray) -> memoryview:
    return np.ascontiguousarray(value.cpu().numpy() if isinstance(value, Tensor) else value).data


def digest(inputs: Any) -> str:
    """A short name for JSON data that may hold tensors and arrays."""
    text = json.dumps(
        inputs, sort_keys=True, default=lambda array: hashlib.sha256(raw_bytes(array)).hexdigest()
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
