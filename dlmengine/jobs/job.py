"""A job: its rows, on their way through the scheduler to a file or to the caller."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.io.progress import progress
from dlmengine.jobs.inputs import Inputs
from dlmengine.jobs.layout import Layout
from dlmengine.jobs.ledger import Ledger, Tally
from dlmengine.jobs.ranks import Rank
from dlmengine.jobs.settings import Settings
from dlmengine.jobs.summary import Summary
from dlmengine.jobs.unique import TURN_ROWS, WrittenTexts
from dlmengine.judges.text import Texts
from dlmengine.rewriting.rewrite import Rewriter, RewriteRow
from dlmengine.runtime import Row
from dlmengine.samplers.random import row_seed
from dlmengine.steering.schedule import Steer, named_strengths
from dlmengine.tasks.requests import Request, Sample
from dlmengine.tasks.task import Options, Task, steering_for
from dlmengine.verify import Outcome, Verifier, VerifyOptions

logger = logging.getLogger(__name__)

MAX_ROWS = 100_000_000  # a job holds one byte for each
SECONDS_BETWEEN_LOOKS = 0.05

OutputRow = dict[str, Any]
Watch = Callable[[Sequence[Sample]], None]


class Job:
    """Making a job checks every row, and loads the judges that they need.

    `watch` is shown the running rows after each pass, in place of a progress bar. With a
    `rewriter`, the inputs are texts to rewrite.
    """

    def __init__(
        self,
        engine: Engine,
        options: Options,
        inputs: Inputs,
        n: int = 1,
        batch_size: int | None = None,
        watch: Watch | None = None,
        checks: VerifyOptions | None = None,
        rewriter: Rewriter | None = None,
    ) -> None:
        self.engine, self.options, self.inputs, self.n, self.watch = (
            engine,
            options,
            inputs,
            n,
            watch,
        )
        self.checks, self.rewrite = checks or VerifyOptions(), rewriter.share if rewriter else None
        self.verifier = Verifier(
            engine, options, self.checks, *((rewriter.task, RewriteRow) if rewriter else ())
        )
        self.total, longest = count_rows(inputs, n), 0
        steering_for(options)  # so that a fault of the whole call is not blamed on a row
        with progress("Checking", inputs.count, "prompts") as advance:
            for entry in inputs:
                with inputs.naming(entry.line):
                    task = self.verifier.make_task(options, entry.request, 0)
                    self.verifier.check(task)
                longest = max(longest, task.size)
                advance(1)
        self.limits = engine.runner.limits(
            self.total, longest, batch_size, bool(options.sampling.cache)
        )

    def emit(self, show: Callable[[OutputRow], None]) -> None:
        """Show the rows in order, each as soon as those before it are ready."""
        tally, ready, due = Tally(bytearray(self.total)), dict[int, OutputRow](), 0
        pending = self._pending(
            self.options, Layout(self.inputs.count, [self.n]), lambda index: True
        )
        summary, steerings = Summary(), self._steerings()
        with self._progress(Rank(), self.total, 0) as advance:
            for rows in self._finished(pending, Texts()):
                ready.update((row["index"], row) for row in rows)
                while due in ready:
                    tally.add(ready[due])
                    if self.checks:
                        summary.add(next(steerings), ready[due])
                    show(ready.pop(due))
                    due += 1
                advance(len(rows))
        _report(summary)
        tally.raise_failures()

    def write(self, ledger: Ledger, show: Callable[[OutputRow], None] | None = None) -> None:
        """Append this rank's missing rows. Once the output is whole, show all of it in order,
        and raise an error if rows failed."""
        rank, settings = ledger.rank, ledger.begin(self._settings())
        options, layout = self.options._replace(seed=settings.seed), settings.layout
        done = ledger.tally(self.total).done
        if 1 in done and rank.number == 0:
            logger.info("%s has %d of %d rows already.", ledger.output, done.count(1), self.total)

        def owns(index: int) -> bool:
            return rank.owns(index // TURN_ROWS if self.checks.unique else index)

        def is_wanted(index: int) -> bool:
            return not done[index] and owns(index)

        texts = WrittenTexts(ledger, self.total, owns) if self.checks.unique else Texts()
        share = sum(map(owns, range(self.total)))
        with self._progress(rank, share, share - sum(map(is_wanted, range(self.total)))) as advance:
            for rows in self._finished(self._pending(options, layout, is_wanted), texts):
                ledger.append(rows)
                advance(len(rows))

        tally = ledger.tally(self.total)
        if 0 in tally.done:
            if rank.count == 1:
                raise InputError(f"{ledger.path} lost rows as the job ran. {ledger.how_to_resume}")
            # Failures are for the last rank to report: torchrun ends all when one exits non-zero.
            logger.info("Rank %d has written its share of %s.", rank.number, ledger.output)
            return
        ledger.finish(layout)
        logger.info("%s has all %d rows.", ledger.output, self.total)
        summary = Summary()
        if show is not None or self.checks:
            for steer, row in zip(self._steerings(), ledger.rows(layout), strict=True):
                if self.checks:
                    summary.add(steer, row)
                if show is not None:
                    show(row)
        _report(summary)
        tally.raise_failures()

    def _finished(
        self, pending: Iterable[tuple[int, Request, Task, Any]], texts: Texts
    ) -> Iterator[list[OutputRow]]:
        def watch(rows: Sequence[Row]) -> None:
            if self.watch is not None:
                self.watch([row.sample() for row in rows])

        for outcomes in self.verifier.run(pending, self.limits, texts, watch):
            if outcomes:
                yield list(map(_output_row, outcomes))
            else:  # it is another rank's turn
                time.sleep(SECONDS_BETWEEN_LOOKS)

    def _pending(
        self, options: Options, layout: Layout, is_wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, Request, Task, Any]]:
        """In the order of their indices."""
        for samples in layout.rounds:
            for place, (_, request, meta) in enumerate(self.inputs):
                for k, index in zip(samples, layout.indices(place, samples), strict=True):
                    if not is_wanted(index):
                        continue
                    own = request
                    if request.seed is not None and k:  # or all n would be alike
                        own = replace(request, seed=row_seed(request.seed, k))
                    yield index, own, self.verifier.make_task(options, own, index), meta

    def _steerings(self) -> Iterator[Steer]:
        """What each row asks for, in the input's order."""
        for _, request, _ in self.inputs:
            yield from [self.options.steer if request.steer is None else request.steer] * self.n

    def _progress(
        self, rank: Rank, total: int, done: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        if self.watch is not None:
            return nullcontext(lambda amount: None)
        title = f"Rank {rank.number}" if rank.count > 1 else "Generating"
        return progress(title, total, "rows", done, bar=rank.count == 1)

    def _settings(self) -> Settings:
        options, checks = self.options, self.checks
        return Settings(
            input=self.inputs.digest,
            prompts=self.inputs.count,
            n=self.n,
            model=self.engine.identity,
            loading=self.engine.loading,
            pack=None if options.pack is None else options.pack.digest(),
            steer=named_strengths(options.steer),
            schedule=options.schedule,
            sampling=options.sampling.model_dump(mode="json"),
            length_given="length" in options.named,
            chat_given="chat" in options.named,
            seed=options.seed,
            verify=checks.verify,
            tries=checks.most_tries,
            judges=self.verifier.judges.names,
            unique=checks.unique,
            rewrite=self.rewrite,
        )


def count_rows(inputs: Inputs, n: int) -> int:
    if inputs.count * n > MAX_ROWS:
        raise InputError(f"A job may have {MAX_ROWS:,} rows, not {inputs.count * n:,}.")
    return inputs.count * n


def _report(summary: Summary) -> None:
    for line in summary.lines():
        logger.info("%s", line)


def _output_row(outcome: Outcome) -> OutputRow:
    sample = outcome.sample
    output = {"index": outcome.index} | {f.name: getattr(sample, f.name) for f in fields(sample)}
    output |= dict.fromkeys(outcome.marks, True)
    if outcome.extra:
        output["meta"] = outcome.extra
    if outcome.error is not None:
        output |= dict.fromkeys(("text", "tokens", "completion")) | {"error": str(outcome.error)}
    return output
