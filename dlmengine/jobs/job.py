"""A job: its rows, on their way through the scheduler to a file or to the caller."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any

from dlmengine.engine import Engine, Request, Sample
from dlmengine.engine.generation import Generation
from dlmengine.engine.tasks import Call
from dlmengine.errors import InputError
from dlmengine.jobs.inputs import Inputs
from dlmengine.jobs.ledger import Ledger, Tally
from dlmengine.jobs.ranks import Rank
from dlmengine.jobs.settings import Settings
from dlmengine.progress import progress
from dlmengine.samplers.random import row_seed
from dlmengine.steering.schedule import named_strengths

logger = logging.getLogger(__name__)

MAX_ROWS = 100_000_000  # a job holds one byte for each

OutputRow = dict[str, Any]
Watch = Callable[[Sequence[Sample]], None]


class Job:
    """Row `p * n + k` is the k-th sample of prompt p. Making a job checks every row.

    `watch` is shown the running rows after each pass, in place of a progress bar.
    """

    def __init__(
        self,
        engine: Engine,
        call: Call,
        inputs: Inputs,
        n: int = 1,
        batch_size: int | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.core, self.call, self.inputs, self.n, self.watch = engine.core, call, inputs, n, watch
        self.total, longest = count_rows(inputs, n), 0
        call.task(Request([], length=1), 0)  # a fault of the whole call is not laid to a row
        with progress("Checking", inputs.count, "prompts") as advance:
            for entry in inputs:
                with inputs.naming(entry.line):
                    longest = max(longest, call.task(entry.request, 0).size)
                advance(1)
        self.room = self.core.room(self.total, longest, batch_size, bool(call.sampling.cache))

    def emit(self, show: Callable[[OutputRow], None]) -> None:
        """Show the rows in order, each as soon as those before it are ready."""
        tally, ready, due = Tally(bytearray(self.total)), dict[int, OutputRow](), 0
        with self._progress(Rank(), self.total, 0) as advance:
            for rows in self._finished(self.call, lambda index: True):
                ready.update((row["index"], row) for row in rows)
                while due in ready:
                    tally.add(ready[due])
                    show(ready.pop(due))
                    due += 1
                advance(len(rows))
        tally.raise_failures()

    def write(self, ledger: Ledger, show: Callable[[OutputRow], None] | None = None) -> None:
        """Append this rank's missing rows. Once the output is whole, show all of it in order,
        and raise an error if rows failed."""
        rank = ledger.rank
        call = replace(self.call, seed=ledger.begin(self._settings()))
        done = ledger.tally(self.total).done
        if 1 in done and rank.number == 0:
            logger.info("%s has %d of %d rows already.", ledger.path, done.count(1), self.total)

        def is_wanted(index: int) -> bool:
            return not done[index] and rank.owns(index)

        share = sum(map(rank.owns, range(self.total)))
        with self._progress(rank, share, share - sum(map(is_wanted, range(self.total)))) as advance:
            for rows in self._finished(call, is_wanted):
                ledger.append(rows)
                advance(len(rows))

        tally = ledger.tally(self.total)
        if 0 in tally.done and rank.count > 1:
            # Failures are for the last rank to report: torchrun ends all when one exits non-zero.
            logger.info("Rank %d has written its share of %s.", rank.number, ledger.path)
            return
        logger.info("%s has %d of %d rows.", ledger.path, tally.done.count(1), self.total)
        if show is not None:
            for row in ledger.rows(self.total):
                show(row)
        tally.raise_failures()

    def _finished(self, call: Call, is_wanted: Callable[[int], bool]) -> Iterator[list[OutputRow]]:
        for rows in self.core.passes(call.pack, self._pending(call, is_wanted), self.room):
            if self.watch is not None:
                self.watch([row.sample() for row in rows])
            if done := [_output_row(row) for row in rows if row.is_done]:
                yield sorted(done, key=lambda row: row["index"])

    def _pending(self, call: Call, is_wanted: Callable[[int], bool]) -> Iterator[Generation]:
        for place, (_, request, meta) in enumerate(self.inputs):
            for index in filter(is_wanted, range(place * self.n, (place + 1) * self.n)):
                own = request
                if request.seed is not None and index % self.n:  # or all n would be alike
                    own = replace(request, seed=row_seed(request.seed, index % self.n))
                yield self.core.start(call.task(own, index), (index, meta))

    def _progress(
        self, rank: Rank, total: int, done: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        if self.watch is not None:
            return nullcontext(lambda amount: None)
        title = f"Rank {rank.number}" if rank.count > 1 else "Generating"
        return progress(title, total, "rows", done, bar=rank.count == 1)

    def _settings(self) -> Settings:
        call = self.call
        return Settings(
            input=self.inputs.digest,
            prompts=self.inputs.count,
            n=self.n,
            model=self.core.identity,
            loading=self.core.loading,
            pack=None if call.pack is None else call.pack.digest(),
            steer=named_strengths(call.steer),
            schedule=call.schedule,
            sampling=call.sampling.model_dump(mode="json"),
            length_given="length" in call.named,
            chat_given="chat" in call.named,
            seed=call.seed,
        )


def count_rows(inputs: Inputs, n: int) -> int:
    if inputs.count * n > MAX_ROWS:
        raise InputError(f"A job may have {MAX_ROWS:,} rows, not {inputs.count * n:,}.")
    return inputs.count * n


def _output_row(row: Generation) -> OutputRow:
    (index, meta), sample = row.key, row.sample()
    output = {"index": index} | {f.name: getattr(sample, f.name) for f in fields(sample)}
    if meta:
        output["meta"] = meta
    if row.error is not None:
        output |= dict.fromkeys(("text", "tokens", "completion")) | {"error": str(row.error)}
    return output
