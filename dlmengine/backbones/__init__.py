"""The models' forward passes, in plain torch."""

from dlmengine.backbones.base import Backbone, Spec

__all__ = ["Backbone", "Spec"]
