"""A job: its rows in batches of like length, on their way to a file or to the caller."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from dlmengine.engine.engine import Engine
from dlmengine.engine.requests import Request, Sample
from dlmengine.engine.tasks import Call, Task, batches
from dlmengine.errors import InputError
from dlmengine.jobs.inputs import Inputs
from dlmengine.jobs.ledger import Ledger, Tally
from dlmengine.jobs.ranks import Rank
from dlmengine.jobs.recovery import Recovery
from dlmengine.jobs.settings import Settings, pack_digest
from dlmengine.progress import progress
from dlmengine.samplers.random import row_seed
from dlmengine.steering.schedule import named_strengths

logger = logging.getLogger(__name__)

MAX_ROWS = 100_000_000  # a job holds one byte for each
WINDOW_ROWS = 1_024  # sorted by length together: this, not the input's size, sets the memory

OutputRow = dict[str, Any]
Run = Callable[[Call, Sequence[Task]], list[Sample]]


class Pending(NamedTuple):
    number: int  # the output's `index`
    task: Task
    meta: dict[str, Any]


class Job:
    """Row `p * n + k` is the k-th sample of prompt p. Making a job checks every row.

    `run` stands in for the engine's own way to run a batch, and shows its own progress.
    """

    def __init__(
        self,
        engine: Engine,
        call: Call,
        inputs: Inputs,
        n: int = 1,
        batch_size: int | None = None,
        run: Run | None = None,
    ) -> None:
        self.engine, self.call, self.inputs = engine, call, inputs
        self.n, self.batch_size, self.run = n, batch_size, run
        self.total = count_rows(inputs, n)
        call.task(Request([], length=1), 0)  # a fault of the whole call is not laid to a row
        with progress("Checking", inputs.count, "prompts") as advance:
            for entry in inputs:
                with inputs.naming(entry.line):
                    call.task(entry.request, 0)
                advance(1)

    def emit(self, show: Callable[[OutputRow], None]) -> None:
        """Show the rows in order, each as soon as those before it are ready."""
        tally, ready, due = Tally(bytearray(self.total)), dict[int, OutputRow](), 0
        with self._progress(Rank(), self.total, 0) as advance:
            for rows in self._batches(self.call, lambda index: True):
                ready.update((row["index"], row) for row in rows)
                while due in ready:
                    tally.add(ready[due])
                    show(ready.pop(due))
                    due += 1
                advance(len(rows))
        tally.raise_failures()

    def write(self, ledger: Ledger) -> None:
        """Append this rank's missing rows. Failed rows raise an error once the output is whole."""
        rank = ledger.rank
        call = replace(self.call, seed=ledger.begin(self._settings()))
        done = ledger.tally(self.total).done
        if 1 in done and rank.number == 0:
            logger.info("%s has %d of %d rows already.", ledger.path, done.count(1), self.total)

        def is_wanted(index: int) -> bool:
            return not done[index] and rank.owns(index)

        share = sum(map(rank.owns, range(self.total)))
        with self._progress(rank, share, share - sum(map(is_wanted, range(self.total)))) as advance:
            for rows in self._batches(call, is_wanted):
                ledger.append(rows)
                advance(len(rows))

        tally = ledger.tally(self.total)
        if 0 in tally.done and rank.count > 1:
            # Failures are for the last rank to report: torchrun ends all when one exits non-zero.
            logger.info("Rank %d has written its share of %s.", rank.number, ledger.path)
            return
        logger.info("%s has %d of %d rows.", ledger.path, tally.done.count(1), self.total)
        tally.raise_failures()

    def _batches(self, call: Call, is_wanted: Callable[[int], bool]) -> Iterator[list[OutputRow]]:
        recovery = Recovery(partial(self.run or self.engine.core.run, call))
        size = self.batch_size or 1
        pending = self._pending(call, is_wanted)
        while window := list(islice(pending, max(WINDOW_ROWS // size, 4) * size)):
            tasks = [row.task for row in window]
            for batch in batches(tasks, self.batch_size, self.engine.device.type):
                places = iter(batch)
                for outcomes in recovery.outcomes([tasks[i] for i in batch]):
                    rows = [_output_row(window[next(places)], outcome) for outcome in outcomes]
                    yield sorted(rows, key=lambda row: row["index"])

    def _pending(self, call: Call, is_wanted: Callable[[int], bool]) -> Iterator[Pending]:
        for place, (_, request, meta) in enumerate(self.inputs):
            for index in filter(is_wanted, range(place * self.n, (place + 1) * self.n)):
                own = request
                if request.seed is not None and index % self.n:  # or all n would be alike
                    own = replace(request, seed=row_seed(request.seed, index % self.n))
                yield Pending(index, call.task(own, index), meta)

    def _progress(
        self, rank: Rank, total: int, done: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        if self.run is not None:
            return nullcontext(lambda amount: None)
        title = f"Rank {rank.number}" if rank.count > 1 else "Generating"
        return progress(title, total, "rows", done, bar=rank.count == 1)

    def _settings(self) -> Settings:
        call = self.call
        return Settings(
            input=self.inputs.digest,
            prompts=self.inputs.count,
            n=self.n,
            model=self.engine.core.identity,
            pack=None if call.pack is None else pack_digest(call.pack),
            steer=named_strengths(call.steer),
            schedule=call.schedule,
            sampling=call.sampling.model_dump(),
            length_given="length" in call.named,
            chat_given="chat" in call.named,
            seed=call.seed,
        )


def count_rows(inputs: Inputs, n: int) -> int:
    if inputs.count * n > MAX_ROWS:
        raise InputError(f"A job may have {MAX_ROWS:,} rows, not {inputs.count * n:,}.")
    return inputs.count * n


def _output_row(pending: Pending, outcome: Sample | str) -> OutputRow:
    task = pending.task
    row = {
        "index": pending.number,
        "prompt": task.prompt,
        "text": None if isinstance(outcome, str) else outcome.text,
        "tokens": None if isinstance(outcome, str) else outcome.tokens,
        "steer": {dose.pole: dose.strength for dose in task.doses},
        "seed": task.row.seed,
    }
    if pending.meta:
        row["meta"] = pending.meta
    if isinstance(outcome, str):
        row["error"] = outcome
    return row
