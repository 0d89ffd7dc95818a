"""The one loop that all generation runs on."""

from dlmengine.runtime.rows import Row
from dlmengine.runtime.scheduler import BatchLimits, Scheduler, Taps

__all__ = ["BatchLimits", "Row", "Scheduler", "Taps"]
