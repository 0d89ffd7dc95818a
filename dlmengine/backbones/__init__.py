"""The models' forward passes, rewritten in plain torch, and the reading of their checkpoints."""

from dlmengine.backbones.base import Backbone, Spec
from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.backbones.loading import load_backbone, random_backbone

__all__ = ["Backbone", "Checkpoint", "Spec", "load_backbone", "random_backbone"]
