"""Steer diffusion language models with sparse-autoencoder features."""

import importlib
from typing import TYPE_CHECKING, Any

from dlmengine.errors import Error

if TYPE_CHECKING:
    from dlmengine.engine import Engine
    from dlmengine.hosted import learn
    from dlmengine.sae import load_sae
    from dlmengine.steering import Pack, Steering
    from dlmengine.tasks.requests import Request, Sample

__version__ = "0.2.0"
__all__ = ["Engine", "Error", "Pack", "Request", "Sample", "Steering", "learn", "load_sae"]

# Imported on first use, so that `--help` answers without torch and `Steering` loads no model code.
_HOMES = {
    "Engine": "engine",
    "Request": "engine",
    "Sample": "engine",
    "Pack": "steering",
    "Steering": "steering",
    "learn": "hosted",
    "load_sae": "sae",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dlmengine' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dlmengine.{_HOMES[name]}"), name)
