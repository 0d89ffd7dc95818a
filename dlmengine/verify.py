"""Closing the loop: each finished row is judged, and one that falls short is made again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

from dlmengine.errors import Error, InputError
from dlmengine.judges.poles import Judges, PoleJudges
from dlmengine.judges.text import text_digest
from dlmengine.limits import MAX_STRENGTH, whole_number
from dlmengine.runtime import BatchLimits, Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.runtime.runner import longest_first
from dlmengine.samplers.random import row_seed
from dlmengine.steering.schedule import named_strengths
from dlmengine.tasks.requests import Request, Sample
from dlmengine.tasks.task import Options, Task, make_task

TRIES, MAX_TRIES = 4, 100
FIRST_SHARE = 0.85  # of a pole's recommended strength
GROWTH = 1.25
MOST_GROWTH = 2.0  # beyond which the text is lost, and only a new seed can help
MOST_HELD = 8  # in batches: under `unique` a row waits for those before it


@dataclass(frozen=True)
class VerifyOptions:
    """What a caller asks of each row. It is false if that is nothing."""

    verify: float | None = None
    tries: int | None = None
    judge: Judges = None
    unique: bool = False

    def __post_init__(self) -> None:
        is_number = isinstance(self.verify, Real) and not isinstance(self.verify, bool)
        if self.verify is not None and not (is_number and 0 <= self.verify <= 1):
            raise InputError(f"verify is a confidence from 0 to 1, not {self.verify!r:.80}.")
        if self.tries is not None:
            whole_number("tries", self.tries, 1, MAX_TRIES)
            if not self:
                raise InputError("tries needs verify, the confidence that a row must reach.")
        if self.judge is not None and self.verify is None:
            raise InputError("A judge needs verify: the confidence to reach, or 0 only to score.")

    def __bool__(self) -> bool:
        return self.verify is not None or self.unique

    @property
    def most_tries(self) -> int:
        return int(self.tries or TRIES) if self.verify or self.unique else 1


@dataclass(frozen=True)
class Outcome:
    index: int
    extra: Any  # whatever came with the row
    sample: Sample
    error: Error | None = None
    is_duplicate: bool = False  # no try had a new text


class _Try(NamedTuple):
    sample: Sample
    digest: bytes | None  # None unless texts must be unique

    @property
    def scores(self) -> list[float]:
        """In the order of `sample.steer`."""
        return list((self.sample.scores or {}).values())


@dataclass(eq=False)
class _Row:
    index: int
    extra: Any
    request: Request
    tries: list[_Try] = field(default_factory=list)
    is_running: bool = True  # or waiting for its judges
    failure: Outcome | None = None


class Verifier:
    """A row's tries follow from its own seed and scores, so batchmates change nothing."""

    def __init__(
        self,
        engine: EngineProtocol,
        options: Options,
        checks: VerifyOptions,
        make_task: Callable[[Options, Request, int], Task] = make_task,
        make_row: Callable[[Any, Any], Row] = Row,
    ) -> None:
        self.runner, self.options, self.checks = engine.runner, options, checks
        self.make_task, self.make_row = make_task, make_row
        self.judges = PoleJudges(options.pack, checks.judge, engine.model.device, options.steer)
        if checks.verify is not None and options.codec.tokenizer is None:
            raise InputError("verify reads text, and this checkpoint has no tokenizer.")

    def check(self, task: Task) -> None:
        """Load the row's judges. Every row passes through here before any is run."""
        if self.checks.verify is not None:
            self.judges.load(self.judges.poles_for(task.steer))

    def outcomes(self, requests: Sequence[Request], batch_size: int | None) -> Iterator[Outcome]:
        """Check a call's requests, and yield each one's outcome as it settles."""
        tasks = [self.make_task(self.options, request, i) for i, request in enumerate(requests)]
        for task in tasks:
            self.check(task)
        # Retries settle in the order of their indices, and other rows in any.
        order = range(len(tasks)) if self.checks else longest_first(tasks)
        rows = ((i, requests[i], tasks[i], None) for i in order)
        for settled in self.run(rows, self.runner.limits_for(tasks, batch_size)):
            yield from settled

    def run(
        self,
        rows: Iterable[tuple[int, Request, Task, Any]],
        limits: BatchLimits,
        texts: set[bytes] | None = None,
        watch: Callable[[Sequence[Row]], None] = lambda rows: None,
    ) -> Iterator[list[Outcome]]:
        """Take rows in the order of their indices, and yield them as they settle.

        With `texts`, the digests of those already taken, each row tries for a new one.
        """
        held, finished = list[_Row](), list[Row]()

        def new_rows() -> Iterator[Row | None]:
            for index, request, task, extra in rows:
                while len(held) >= MOST_HELD * limits.rows:
                    yield None
                held.append(_Row(index, extra, request))
                yield self.make_row(self._first(request, task), held[-1])

        with self.runner.scheduler(self.options.pack, limits) as scheduler:
            for ran in scheduler.run(new_rows()):
                watch(ran)
                finished += [row for row in ran if row.is_done]
                # Judges wait for a batch, or for the last rows.
                if self.checks.verify is None or len(finished) >= len(scheduler):
                    self._score(finished, texts is not None)
                    finished.clear()
                settled, again = self._review(held, texts)
                for row in again:
                    row.is_running = True
                    scheduler.add(self.make_row(self._next(row), row))
                if settled:
                    held[:] = [row for row in held if row not in settled]
                    yield list(settled.values())

    def _first(self, request: Request, task: Task) -> Task:
        if not self.checks.verify:
            return task
        given = named_strengths(self.options.steer if request.steer is None else request.steer)
        strengths = {
            pole: _rounded(FIRST_SHARE * strength) if given[pole] is None else strength
            for pole, strength in task.steer.items()
        }
        return self.make_task(self.options, replace(request, seed=task.seed, steer=strengths), 0)

    def _next(self, row: _Row) -> Task:
        first, last = row.tries[0].sample, row.tries[-1]
        # Hashed twice, since `row_seed(seed, k)` is the k-th sample of a row with a seed.
        request = replace(row.request, seed=row_seed(row_seed(first.seed, -1), len(row.tries)))
        if not self.checks.verify:
            return self.make_task(self.options, request, 0)
        strengths = dict(last.sample.steer)
        # An unsteered row may have scores, and has no strength to raise.
        for (pole, strength), score in zip(last.sample.steer.items(), last.scores, strict=False):
            if score < self.checks.verify:
                most = min(MOST_GROWTH * abs(first.steer[pole]), MAX_STRENGTH)
                strengths[pole] = max(min(_rounded(GROWTH * strength), most), -most)
        return self.make_task(self.options, replace(request, steer=strengths), 0)

    def _score(self, finished: Sequence[Row], is_unique: bool) -> None:
        least, succeeded = self.checks.verify, list[tuple[Row, Sample]]()
        for each in finished:
            row, sample = each.key, each.sample()
            row.is_running = False
            if each.error is None:
                succeeded.append((each, sample))
            else:
                sample = replace(sample, verified=None if least is None else False)
                row.failure = Outcome(row.index, row.extra, sample, each.error)
        # In a chat the prompt is an instruction, which may well name the pole.
        shown = [(s.completion if each.task.chat else s.text) or "" for each, s in succeeded]
        poles = [[] if least is None else self.judges.poles_for(s.steer) for _, s in succeeded]
        found = self.judges(shown, poles)
        for (each, sample), text, confidences in zip(succeeded, shown, found, strict=True):
            if least is not None:
                scores = dict(_score(*pair, sample.steer) for pair in confidences.items())
                # An empty text shows no pole, whatever a judge makes of it.
                verified = all((s if text.strip() else 0) >= least for s in scores.values())
                sample = replace(sample, scores=scores, verified=verified)
            digest = text_digest(sample.text, sample.tokens) if is_unique else None
            each.key.tries.append(_Try(sample, digest))

    def _review(
        self, held: Sequence[_Row], texts: set[bytes] | None
    ) -> tuple[dict[_Row, Outcome], list[_Row]]:
        """The rows that settle, and those to try again.

        With `texts`, a text goes to the first row in order that wants it, so rows settle in
        order. One that must wait claims its text, which lets later rows try again meanwhile.
        """
        settled, again, claimed, is_next = {}, [], set[bytes](), True

        def is_new(each: _Try) -> bool:
            return texts is None or (each.digest not in texts and each.digest not in claimed)

        for row in held:
            outcome, digest = (None, None) if row.is_running else self._outcome(row, is_new)
            if outcome is None:
                again += [] if row.is_running else [row]
                is_next = texts is None
                continue
            if is_next:
                settled[row] = outcome
            if texts is not None and digest is not None:
                (texts if is_next else claimed).add(digest)
        return settled, again

    def _outcome(
        self, row: _Row, is_new: Callable[[_Try], bool]
    ) -> tuple[Outcome | None, bytes | None]:
        """The first try that is good or, once there are no more, the best. With its digest."""

        def merits(each: _Try) -> tuple[bool, bool, bool]:
            loops = bool(self.checks.verify) and each.sample.repetitive
            return is_new(each), each.sample.verified is not False, not loops

        if not row.tries:
            return row.failure, None
        kept = next((each for each in row.tries if all(merits(each))), None)
        if kept is not None:
            count = row.tries.index(kept) + 1
        elif row.failure is None and len(row.tries) < self.checks.most_tries:
            return None, None
        else:
            kept = max(row.tries, key=lambda each: (merits(each), sorted(each.scores)))
            count = len(row.tries) + (row.failure is not None)
        sample = replace(kept.sample, tries=count)
        return Outcome(row.index, row.extra, sample, None, not is_new(kept)), kept.digest


def _score(pole: str, confidence: float, steer: dict[str, float]) -> tuple[str, float]:
    """A negative strength asks for the pole's absence."""
    if steer.get(pole, 0) < 0:
        pole, confidence = f"not {pole}", 1 - confidence
    return pole, round(confidence, 4)


def _rounded(strength: float) -> float:
    """To three digits, so that a row's strengths can be typed."""
    return float(f"{strength:.3g}")
