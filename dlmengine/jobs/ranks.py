"""How the processes that torchrun starts share the rows. They need no process group."""

import os
from dataclasses import dataclass
from functools import cached_property

from dlmengine.errors import InputError
from dlmengine.loading.device import choose_device

SLOTS = 1 << 30
# SLOTS over the golden ratio: any stretch of indices falls evenly among any number of ranks.
_STRIDE = 663_608_943


@dataclass(frozen=True)
class Rank:
    """Each row has a slot, and each rank a range of slots, which it locks in the output."""

    number: int = 0
    count: int = 1
    local: int | None = None  # None outside torchrun

    @classmethod
    def from_environment(cls) -> "Rank":
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        if not all(name in os.environ for name in names):
            return cls()
        values = [os.environ[name] for name in names]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            raise InputError(f"{', '.join(names)} are {values}, which torchrun would not set.")
        return cls(*map(int, values))

    @property
    def is_launched(self) -> bool:
        return self.local is not None

    @cached_property
    def slots(self) -> range:
        return range(SLOTS * self.number // self.count, SLOTS * (self.number + 1) // self.count)

    def owns(self, index: int) -> bool:
        return index * _STRIDE % SLOTS in self.slots

    def device(self, asked: str | None) -> str | None:
        if not self.is_launched or asked not in (None, "cuda"):
            return asked
        return f"cuda:{self.local}" if choose_device(asked).type == "cuda" else "cpu"
