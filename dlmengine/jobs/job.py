"""A job: its rows, on their way through the scheduler to a file or to the caller."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from dlmengine.engine import Engine
from dlmengine.errors import Error, InputError
from dlmengine.io.log import Record
from dlmengine.io.progress import progress
from dlmengine.jobs.inputs import Inputs
from dlmengine.jobs.log import JobLog
from dlmengine.jobs.ranks import Rank
from dlmengine.jobs.settings import Settings
from dlmengine.jobs.summary import Summary
from dlmengine.rewriting.rewrite import Rewriter, RewriteRow
from dlmengine.runtime import Row
from dlmengine.samplers.random import row_seed
from dlmengine.steering.schedule import named_strengths
from dlmengine.tasks.requests import Request, Sample
from dlmengine.tasks.task import Options, Task, steering_for
from dlmengine.verify import Outcome, Verifier, VerifyOptions

logger = logging.getLogger(__name__)

MAX_ROWS = 100_000_000  # a job holds a few bytes for each

Show = Callable[[Record], None]
Watch = Callable[[Sequence[Sample]], None]


class Job:
    """Making a job checks every row, and loads the judges that they need.

    `watch` is shown the running rows after each pass, in place of a progress bar. With a
    `rewriter`, the inputs are texts to rewrite. `stored` is `JobLog.stored`, to resume.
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
        stored: Settings | None = None,
    ) -> None:
        # Another model is refused by `write`, and the stored keywords may not suit this one.
        if stored is not None and stored.model.matches(engine.identity):
            options = stored.resumed(options, engine.recipe.fast)
        self.engine, self.options, self.inputs = engine, options, inputs
        self.n, self.watch, self.checks = n, watch, checks or VerifyOptions()
        self.rewrite = rewriter.share if rewriter else None
        self.verifier = Verifier(
            engine, options, self.checks, *((rewriter.task, RewriteRow) if rewriter else ())
        )
        self.total, self.is_steered, longest = count_rows(inputs, n), False, 0
        steering_for(options)  # so that a fault of the whole call is not blamed on a row
        with progress("Checking", inputs.count, "prompts") as advance:
            for entry in inputs:
                with inputs.naming(entry.line):
                    task = self.verifier.make_task(options, entry.request, 0)
                    self.verifier.check(task)
                longest = max(longest, task.size)
                self.is_steered |= bool(task.specs)
                advance(1)
        self.limits = engine.runner.limits(
            self.total, longest, batch_size, bool(options.sampling.cache)
        )

    def emit(self, show: Show) -> None:
        """Show the rows in order, each as soon as those before it are ready."""

        def in_order() -> Iterator[Record]:
            ready, due = dict[int, Record](), 0
            texts = set[bytes]() if self.checks.unique else None
            for rows in self._run(self.options, [range(self.n)], bytearray(self.total), texts):
                ready.update((row["index"], row) for row in rows)
                while due in ready:
                    yield ready.pop(due)
                    due += 1

        self._report(in_order(), show)

    def write(self, log: JobLog, show: Show | None = None) -> None:
        """Append this rank's missing rows. Once the output is whole, show all of it in order,
        and raise an error if rows failed."""
        log.begin(self._settings())
        options, rounds = self.options._replace(seed=log.settings.seed), log.settings.rounds()
        done, rank = log.done(), log.rank
        if 1 in done and rank.number == 0:
            logger.info("%s has %d of %d rows already.", log.output, done.count(1), self.total)
        if rank.count > 1:
            for rows in self._run(options, rounds, done, None, rank):
                log.append(rows, is_merged=False)
            # Failures are for the last rank to report: torchrun ends all when one exits non-zero.
            if not log.is_last_rank():
                logger.info(
                    "Rank %d is done. The last to finish writes %s.", rank.number, log.output
                )
                return

        texts = log.merge()
        for rows in self._run(options, rounds, log.done(), texts):
            log.append(rows, is_merged=True)
        if 0 in log.done():
            raise InputError(f"{log.output} lost rows as the job ran. {log.how_to_resume}")
        log.write_table()
        logger.info("%s has all %d rows.", log.output, self.total)
        self._report(log.rows(), show)

    def _run(
        self,
        options: Options,
        rounds: Sequence[range],
        done: bytearray,
        texts: set[bytes] | None,
        rank: Rank = Rank(),  # noqa: B008
    ) -> Iterator[list[Record]]:
        """Make the rank's rows that are not `done`."""

        def pending() -> Iterator[tuple[int, Request, Task, Any]]:
            indices = count()
            for samples in rounds:
                for _, request, meta in self.inputs:
                    for k, index in zip(samples, indices, strict=False):
                        if done[index] or index % rank.count != rank.number:
                            continue
                        own = request
                        if request.seed is not None and k:  # or all n would be alike
                            own = replace(request, seed=row_seed(request.seed, k))
                        yield index, own, self.verifier.make_task(options, own, index), meta

        def watch(rows: Sequence[Row]) -> None:
            if self.watch is not None:
                self.watch([row.sample() for row in rows])

        share = done[rank.number :: rank.count]
        if 0 not in share:
            return
        title = f"Rank {rank.number}" if rank.count > 1 else "Generating"
        bar = progress(title, len(share), "rows", share.count(1), bar=rank.count == 1)
        with nullcontext(lambda amount: None) if self.watch else bar as advance:
            for outcomes in self.verifier.run(pending(), self.limits, texts, watch):
                yield list(map(_output_row, outcomes))
                advance(len(outcomes))

    def _report(self, rows: Iterable[Record], show: Show | None) -> None:
        """`rows` has all of the job's, in the order of the input."""
        requests = (entry.request for entry in self.inputs for _ in range(self.n))
        summary, failed, first = Summary(), 0, ""
        for row, request in zip(rows, requests, strict=True):
            if self.checks:
                summary.add(self.options.steer if request.steer is None else request.steer, row)
            if "error" in row:
                failed, first = failed + 1, first or f"index {row['index']}: {row['error']}"
            if show is not None:
                show(row)
        for line in summary.lines():
            logger.info("%s", line)
        if failed:
            raise Error(f"{failed:,} of {self.total:,} rows failed. The first is {first}")

    def _settings(self) -> Settings:
        options, checks, judges = self.options, self.checks, self.verifier.judges
        return Settings.of(
            self.engine,
            judges.digests(),
            input=self.inputs.digest,
            prompts=self.inputs.count,
            n=self.n,
            pack=options.pack.digest() if options.pack and self.is_steered else None,
            steer=named_strengths(options.steer),
            schedule=options.schedule,
            sampling=options.sampling.model_dump(mode="json"),
            named=sorted(options.named),
            seed=options.seed,
            verify=checks.verify,
            tries=checks.most_tries,
            judges=judges.names,
            unique=checks.unique,
            rewrite=self.rewrite,
        )


def count_rows(inputs: Inputs, n: int) -> int:
    if inputs.count * n > MAX_ROWS:
        raise InputError(f"A job may have {MAX_ROWS:,} rows, not {inputs.count * n:,}.")
    return inputs.count * n


def _output_row(outcome: Outcome) -> Record:
    row = {"index": outcome.index, **vars(outcome.sample), "repetitive": outcome.sample.repetitive}
    if outcome.is_duplicate:
        row["duplicate"] = True
    if outcome.extra:
        row["meta"] = outcome.extra
    if outcome.error is not None:
        row |= dict.fromkeys(("text", "tokens", "completion"))
        row |= {"repetitive": False, "error": str(outcome.error)}
    return row
