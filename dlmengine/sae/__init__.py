"""Sparse autoencoders: their maths, their training and their files."""

from dlmengine.sae.formats import load_sae
from dlmengine.sae.model import SAE

__all__ = ["SAE", "load_sae"]
