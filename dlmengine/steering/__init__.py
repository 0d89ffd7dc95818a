"""The steering edit, for any model: nothing here knows a backbone."""

from dlmengine.steering.module import Steering
from dlmengine.steering.pack import Pack

__all__ = ["Pack", "Steering"]
