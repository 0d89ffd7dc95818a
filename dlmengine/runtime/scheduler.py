"""The one driver: it admits rows, runs them a pass at a time, and retires them."""

import logging
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.errors import Error, FaultError, InputError, NumericError
from dlmengine.layers.devices import Upload
from dlmengine.layers.passes import Tap
from dlmengine.runtime.assembly import assemble, lanes_of, shape_of
from dlmengine.runtime.cores import free_cores
from dlmengine.runtime.graphs import Graphs
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.queries import QueryRow, answers, labels_of
from dlmengine.runtime.rows import Row
from dlmengine.runtime.slots import Slot, Slots
from dlmengine.samplers import SampledTokens
from dlmengine.samplers.batch import DrawPlan, sample_tokens

logger = logging.getLogger(__name__)

# Attention pads, so the rows times the longest of them may be only this many token budgets.
MOST_PADDING = 3
# After running out of memory, the budget doubles again after this many good passes. Each growth
# doubles the wait, so a lasting one costs few failed passes.
PASSES_BEFORE_GROWTH = 64
MOST_OVERTAKEN = 256  # waiting rows that are looked through for a short one, at each pass

# Of a pass, for one row: its tokens or its queries' answers. None if they are not finite.
Result = SampledTokens | list[Tensor] | None


class RowTooLargeError(Error, torch.OutOfMemoryError):
    """One row alone is too large for the device."""


class BatchLimits(NamedTuple):
    """The most that runs at once. A guided row's tokens count twice."""

    rows: int
    tokens: int
    # Of `tokens`, those kept for rows of at most this size, which may also pass longer ones.
    reserved: int = 0


class Taps(NamedTuple):
    """What a caller watches inside each pass. Tapped passes never replay as graphs."""

    before: Sequence[Tap] = ()  # after each block, before the steering
    after: Sequence[Tap] = ()  # and after it
    all_tokens: bool = False  # compute every token, also those that nothing else would read
    # Given each steered row with the head's input at its move, steered and then unsteered.
    compare: Callable[[Row, Tensor, Tensor], None] | None = None


class Scheduler:
    """Rows wait in the order that they came. One thread may use it at a time.

    A row that raises or runs out of memory fails alone, here and nowhere else. `check_model`
    raises if no row could run, as after a device's fault, and that failure ends the run.
    """

    def __init__(
        self,
        slots: Slots,
        limits: BatchLimits,
        check_model: Callable[[], None],
        graphs: Graphs | None = None,
        taps: Taps | None = None,
    ) -> None:
        slots.reset(limits.rows, limits.tokens)
        self.slots, self.limits, self.graphs, self.model = slots, limits, graphs, slots.model
        self.taps, self._check_model = taps or Taps(), check_model
        self.waiting: deque[Row] = deque()
        self.running: dict[Row, Slot] = {}
        self.budget = limits.tokens  # lowered when memory runs out
        self._good_passes, self._patience = 0, PASSES_BEFORE_GROWTH

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, row: Row) -> None:
        if row.size > (most := self.limits.tokens):
            raise InputError(f"{row.size:,} tokens pass the limit of {most:,} at once.")
        self.slots.reserve(row)  # here, where a failure is this row's alone
        self.waiting.append(row)

    def abort(self, row: Row) -> None:
        if row in self.running:
            self.slots.release(self.running.pop(row))
        elif row in self.waiting:
            self.waiting.remove(row)

    def run(self, rows: Iterable[Row | None] = ()) -> Iterator[list[Row]]:
        """Yield the rows of each pass, until none is left. Add or abort any between passes.

        `rows` is read only while a slot is free. None in it means that no row is ready yet.
        """
        coming = iter(rows)
        while True:
            for row in islice(coming, max(self.limits.rows - len(self), 0)):
                if row is None:
                    break
                self.add(row)
            if not self:
                self.budget, self._patience = self.limits.tokens, PASSES_BEFORE_GROWTH
                return
            yield self.step()

    @torch.inference_mode()
    def step(self) -> list[Row]:
        """Run one pass, and return the rows that were in it. Those that are done have left."""
        while rows := self.admit():
            try:
                with free_cores(self.model.device):
                    drawn = self._pass(rows)
            except Exception as failure:
                if len(rows) > 1 and _is_out_of_memory(failure):
                    self.budget, self._good_passes = sum(row.size for row in rows) // 2, 0
                    logger.warning("Out of memory: going on with %d tokens at a time.", self.budget)
                    continue
                drawn = None
            # Outside the handler, whose traceback holds the failed pass's tensors.
            for place, row in enumerate(rows):
                try:
                    self._advance(row, self._pass([row])[0] if drawn is None else drawn[place])
                except Exception as failure:
                    self.fail(row, failure)
            self._regain_budget()
            break
        return rows

    def fail(self, row: Row, failure: Exception) -> None:
        """End a row for what it raised, unless the model itself no longer runs."""
        self.abort(row)
        if _is_out_of_memory(failure):
            row.fail(RowTooLargeError("This row alone does not fit in the device's memory."))
        elif isinstance(failure, Error):
            row.fail(failure)
        else:
            self._check_model()
            logger.error("A row failed.\n%s", "".join(traceback.format_exception(failure)))
            row.fail(FaultError(f"This row failed with a {type(failure).__name__}. See the log."))

    @torch.inference_mode()
    def admit(self) -> list[Row]:
        """Fill the free slots, and return the next pass's rows, with those of a kind together.

        While the first waiting row does not fit, a short one may overtake it if it will be done
        no later than the running rows. So no stream of short rows can starve a long one.
        """
        batch = _Batch(self.limits, self.budget)
        if all(map(batch.take, self.running)):
            while self.waiting and batch.take(self.waiting[0]):
                self._start(self.waiting[0])
            if self.limits.reserved and self.waiting and len(batch.rows) < self.limits.rows:
                left = max(row.expected_passes - row.passes for row in batch.rows)
                for row in list(islice(self.waiting, MOST_OVERTAKEN)):
                    is_short = row.size <= self.limits.reserved and row.expected_passes <= left
                    if is_short and batch.take(row):
                        self._start(row)
        kinds: dict[Hashable, list[Row]] = {}
        for row in batch.rows:
            kind = QueryRow if isinstance(row, QueryRow) else row.policy.kind(row.move)
            kinds.setdefault(kind, []).append(row)
        return [row for alike in kinds.values() for row in alike]

    def _start(self, row: Row) -> None:
        self.running[row] = self.slots.acquire(row)
        self.waiting.remove(row)

    @torch.inference_mode()
    def features(
        self, rows: Sequence[Row], is_steered: bool = True, beside: Sequence[Upload] = ()
    ) -> Tensor:
        """The head's input at the positions of each row's move, end to end.

        `beside` goes to the device in the same copy as the pass.
        """
        lanes = [lane for row in rows for lane in lanes_of(row, self.running[row], is_steered)]
        slots = {row: self.running[row] for row in rows}
        with self.slots.sharing(lanes, slots, is_on=not self.taps.all_tokens) as lanes:
            uses_cache = any(row.policy.uses_cache for row in rows)
            return _by_position(rows, self._forward(lanes, uses_cache, beside))

    def _forward(self, lanes: list[Lane], uses_cache: bool, beside: Sequence[Upload]) -> Tensor:
        if self.graphs is not None:
            return self.graphs.features(lanes, shape_of(lanes, uses_cache), beside)
        run, taps = assemble(lanes, uses_cache, self.slots, beside), self.taps
        run = run._replace(taps=[*taps.before, *run.taps, *taps.after])
        if not taps.all_tokens:
            return self.model(run).flatten(0, 1)
        assert run.wanted is not None
        return run.wanted.pick(self.model(run._replace(wanted=None))).flatten(0, 1)

    def _pass(self, rows: Sequence[Row]) -> list[Result]:
        """It changes no row, so it can be run again after a failure."""
        asking = [row for row in rows if isinstance(row, QueryRow)]
        writing = [row for row in rows if not isinstance(row, QueryRow)]
        found: dict[Row, Result] = {}
        if asking:  # apart, or their many short lanes would be padded to the longest canvas
            lanes = [lane for row in asking for lane in row.query_lanes(self.running[row])]
            labels = labels_of(asking)
            features = self._forward(lanes, False, [labels])
            found.update(zip(asking, answers(self.model, asking, features, labels), strict=True))
        if writing:
            found.update(zip(writing, self._draw(writing), strict=True))
        return [found[row] for row in rows]

    def _draw(self, rows: Sequence[Row]) -> list[SampledTokens | None]:
        compare = self.taps.compare
        compared = [row for row in rows if row.is_steered_now] if compare else []
        # The unsteered pass comes first, so that a cache keeps the steered one's keys.
        plain = _by_row(compared, self.features(compared, is_steered=False)) if compared else {}
        plan = DrawPlan.of(moves := [(row.policy, row.move) for row in rows])
        features = self.features(rows, beside=[plan.table, *plan.adjustments])
        if compare:
            for row, own in _by_row(rows, features).items():
                if row in plain:
                    compare(row, own, plain[row])
        return sample_tokens(self.model, moves, features, plan)

    def _advance(self, row: Row, result: Result) -> None:
        if isinstance(result, SampledTokens):
            row.advance(result)
        elif result is not None:
            assert isinstance(row, QueryRow)
            row.answer(result)
        else:
            dtype = str(self.model.dtype).removeprefix("torch.")
            cure = "Lower the steering strength" if row.task.specs else "Check the model's weights"
            wider = ", or use bfloat16 or float32" if dtype == "float16" else ""
            raise NumericError(f"The states or logits are not finite in {dtype}. {cure}{wider}.")
        if row.is_done:
            self.abort(row)

    def _regain_budget(self) -> None:
        self._good_passes += 1
        if self.budget < self.limits.tokens and self._good_passes >= self._patience:
            self.budget = min(2 * self.budget, self.limits.tokens)
            self._good_passes, self._patience = 0, 2 * self._patience


class _Batch:
    """The rows of the next pass, as they are chosen."""

    def __init__(self, limits: BatchLimits, budget: int) -> None:
        self.limits, self.budget, self.rows = limits, budget, list[Row]()
        self.tokens = self.longest = self.long_tokens = 0

    def take(self, row: Row) -> bool:
        """Add the row if it fits. The first always does."""
        count, reserved = len(self.rows) + 1, self.limits.reserved
        tokens, longest = self.tokens + row.size, max(self.longest, row.size)
        long_tokens = self.long_tokens + row.size * (row.size > reserved)
        is_full = tokens > self.budget or count * longest > MOST_PADDING * self.budget
        is_full |= row.size > reserved and long_tokens > self.limits.tokens - reserved
        if count > self.limits.rows or (count > 1 and is_full):
            return False
        self.tokens, self.longest, self.long_tokens = tokens, longest, long_tokens
        self.rows.append(row)
        return True


def _is_out_of_memory(failure: Exception) -> bool:
    """The CPU's allocator has no error type of its own."""
    is_typed = isinstance(failure, torch.OutOfMemoryError | MemoryError)
    return is_typed or "can't allocate memory" in str(failure)


def _by_row(rows: Sequence[Row], features: Tensor) -> dict[Row, Tensor]:
    return dict(zip(rows, features.split([len(row.move.at) for row in rows]), strict=True))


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
