"""The one loop that all generation runs on."""

from dlmengine.runtime.rows import Row
from dlmengine.runtime.scheduler import Room, Scheduler
from dlmengine.runtime.slots import Slots

__all__ = ["Room", "Row", "Scheduler", "Slots"]
