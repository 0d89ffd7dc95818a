"""Admitting rows, running them a pass at a time, and retiring them."""

import logging
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dlmengine.errors import Error, InputError, NumericError
from dlmengine.layers.passes import Tap
from dlmengine.runtime.assembly import lanes_of, lay_out, make_pass, shape_of
from dlmengine.runtime.graphs import Graphs
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.rows import Row
from dlmengine.runtime.slots import Slot, Slots
from dlmengine.samplers.offers import offers

logger = logging.getLogger(__name__)

AnyRow = TypeVar("AnyRow", bound=Row)

# Attention still pads, so the rows times the longest of them may be only this many budgets.
MOST_PADDING = 3


class NoRoomError(Error, torch.OutOfMemoryError):
    """One row alone is too large for the device."""


class Room(NamedTuple):
    """The most that runs at once. A guided row's tokens count twice."""

    rows: int
    tokens: int


class Scheduler(Generic[AnyRow]):
    """Rows are admitted in the order that they came. One thread may use it at a time."""

    def __init__(self, slots: Slots, room: Room, graphs: Graphs | None = None) -> None:
        slots.reset(*room)
        self.slots, self.room, self.graphs, self.model = slots, room, graphs, slots.model
        self.waiting: deque[AnyRow] = deque()
        self.running: dict[AnyRow, Slot] = {}
        self.budget = room.tokens  # lowered when memory runs out

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, row: AnyRow) -> None:
        if row.size > self.room.tokens:
            raise InputError(f"{row.size:,} tokens pass the limit of {self.room.tokens:,} at once.")
        self.waiting.append(row)

    def abort(self, row: AnyRow) -> None:
        if row in self.running:
            self.slots.give_back(self.running.pop(row))
        elif row in self.waiting:
            self.waiting.remove(row)

    def step(self) -> list[AnyRow]:
        """Run one pass, and return the rows that were in it. Those that are done have left."""
        while rows := self.admit():
            try:
                self.reveal(rows, self.features(rows))
                return rows
            except (RuntimeError, MemoryError) as failure:
                # The CPU's allocator has no error type. Any other fault is no row's own.
                is_memory = isinstance(failure, torch.OutOfMemoryError | MemoryError)
                if not is_memory and "can't allocate memory" not in str(failure):
                    raise
            if len(rows) == 1:
                rows[0].fail(NoRoomError("This row alone does not fit in the device's memory."))
                self.abort(rows[0])
                return rows
            self.budget = sum(row.size for row in rows) // 2
            logger.warning("Out of memory: going on with %d tokens at a time.", self.budget)
        return []

    @torch.inference_mode()
    def admit(self) -> list[AnyRow]:
        """Fill the free slots, and return the next pass's rows, with those of a kind together."""
        kinds: dict[Hashable, list[AnyRow]] = {}
        count = tokens = longest = 0
        for row in self._in_turn():
            count, tokens, longest = count + 1, tokens + row.size, max(longest, row.size)
            is_full = tokens > self.budget or count * longest > MOST_PADDING * self.budget
            if count > self.room.rows or (count > 1 and is_full):
                break
            if row not in self.running:
                self.running[row] = self.slots.take(row)
                self.waiting.popleft()
            kinds.setdefault(row.policy.kind(row.move), []).append(row)
        return [row for alike in kinds.values() for row in alike]

    @torch.inference_mode()
    def features(
        self, rows: Sequence[AnyRow], is_steered: bool = True, reader: Tap | None = None
    ) -> Tensor:
        """The head's input at the positions of each row's move, end to end.

        A `reader` follows the steering after each block, and is shown every token of the pass.
        """
        lanes = [lane for row in rows for lane in lanes_of(row, self.running[row], is_steered)]
        slots = {row: self.running[row] for row in rows}
        with self.slots.sharing(lanes, slots, is_on=reader is None) as lanes:
            return self._run(rows, lanes, reader)

    def _run(self, rows: Sequence[AnyRow], lanes: list[Lane], reader: Tap | None) -> Tensor:
        shape = shape_of(lanes, any(row.policy.uses_cache for row in rows))
        if self.graphs is not None and reader is None:
            return _by_position(rows, self.graphs.features(lanes, shape))
        arrays, device = lay_out(lanes, shape, self.model.spec), self.model.device
        run = make_pass({n: torch.from_numpy(a).to(device) for n, a in arrays.items()}, self.slots)
        if reader is None:
            return _by_position(rows, self.model(run).flatten(0, 1))
        assert run.wanted is not None
        every = self.model(run._replace(wanted=None, taps=[*run.taps, reader]))
        return _by_position(rows, run.wanted.pick(every).flatten(0, 1))

    @torch.inference_mode()
    def reveal(self, rows: Sequence[AnyRow], features: Tensor) -> None:
        asks = [(row.policy, row.move) for row in rows]
        for row, offer in zip(rows, offers(self.model, asks, features), strict=True):
            if offer is None:
                row.fail(self._overflow(row))
            else:
                row.advance(offer)
            if row.is_done:
                self.abort(row)

    def _in_turn(self) -> Iterator[AnyRow]:
        yield from list(self.running)
        while self.waiting:
            yield self.waiting[0]

    def _overflow(self, row: AnyRow) -> NumericError:
        dtype = str(self.model.dtype).removeprefix("torch.")
        cause = "Lower the steering strength" if row.doses else "Check the model's weights"
        wider = ", or use bfloat16 or float32" if dtype == "float16" else ""
        return NumericError(f"The states or logits are not finite in {dtype}. {cause}{wider}.")


def _by_position(rows: Sequence[Row], by_lane: Tensor) -> Tensor:
    if all(row.lanes == 1 and len(row.move.read) == len(row.move.at) for row in rows):
        return by_lane
    lanes = iter(by_lane.split([len(row.move.read) for row in rows for _ in range(row.lanes)]))
    parts = []
    for row in rows:
        own = next(lanes)
        if row.lanes == 2:
            # The head is affine, so guiding its input guides the logits, in one product, not two.
            own = next(lanes).lerp(own, 1 + row.policy.sampling.guidance)
        parts.append(own.expand(len(row.move.at), -1))
    return torch.cat(parts)
