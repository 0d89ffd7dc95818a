"""How the processes that torchrun starts share the rows. They need no process group."""

import os
from dataclasses import dataclass

from dlmengine.errors import InputError
from dlmengine.loading.device import choose_device


@dataclass(frozen=True)
class Rank:
    """It makes the rows whose index, modulo `count`, is its `number`."""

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

    def device(self, asked: str | None) -> str | None:
        if not self.is_launched or asked not in (None, "cuda"):
            return asked
        return f"cuda:{self.local}" if choose_device(asked).type == "cuda" else "cpu"
