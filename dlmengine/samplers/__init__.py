"""The ancestral, analytic and confidence samplers, as one step over plans made in advance."""

from dlmengine.samplers.denoiser import Denoiser
from dlmengine.samplers.plan import Row
from dlmengine.samplers.settings import Sampling

__all__ = ["Denoiser", "Row", "Sampling"]
