"""Editing a text, so that it leans toward a pole. Each text is one row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from dlmengine.errors import InputError
from dlmengine.io.files import PathLike
from dlmengine.rewriting.reader import SCHEDULE, Reader, Vocabulary
from dlmengine.rewriting.search import Search
from dlmengine.rewriting.words import Clause, Edit, clauses, edited
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.runtime.queries import QueryRow
from dlmengine.sampling import Sampling
from dlmengine.steering import Pack
from dlmengine.steering.schedule import Steer, recommended_for
from dlmengine.tasks.guards import is_repetitive
from dlmengine.tasks.requests import Request, Sample, own_keywords
from dlmengine.tasks.task import Options, Task, seed_for, steering_for

SHARE, TEMPERATURE = 0.5, 0.3
PASS_TOKENS = 256  # the most that one text has in a pass
PASSES_A_CLAUSE = 20  # for forecasts
MOST_PUSH = 2.0


@dataclass(frozen=True)
class Rewritten(Sample):
    """`prompt` is the original. `tokens` and `completion` are the new words alone."""

    edits: list[Edit] = field(default_factory=list)
    turned: bool = False  # whether the model reads it as on the pole's side, with no clause against

    @property
    def repetitive(self) -> bool:
        return is_repetitive(self.text or "")


@dataclass(frozen=True)
class RewriteTask(Task):
    clauses: list[Clause]
    budget: int  # in words
    push: float  # the strength over the recommended one
    reader: Reader

    @property
    def size(self) -> int:
        return self.reader.size


class Rewriter:
    def __init__(
        self, engine: EngineProtocol, share: float = SHARE, most_tokens: int = PASS_TOKENS
    ) -> None:
        self.codec, self.share = engine.codec, checked_share(share)
        self.reader = Reader(Vocabulary(engine.codec, engine.model), min(most_tokens, PASS_TOKENS))

    def task(self, options: Options, request: Request, index: int) -> RewriteTask:
        text = request.prompt
        if not isinstance(text, str):
            raise InputError(f"rewrite takes text, not {text!r:.80}.")
        others = {"schedule": request.schedule, "length": request.length} | own_keywords(request)
        _refuse_keywords({name: value for name, value in others.items() if value is not None})
        ids = self.codec.encode(text, chat=False, gaps=False).ids + self.codec.closing
        specs, push = steering_for(options, request), 0.0
        if not specs:
            raise InputError("rewrite needs steer: the pole to move the text toward.")
        assert options.pack is not None
        for spec in specs:
            if list(options.pack.attributes.values())[spec.attribute].holds:
                raise InputError(
                    f"rewrite steers both ways, and {spec.pole!r} only holds features."
                )
            push = max(push, abs(spec.strength) / recommended_for(options.pack, spec.pole))
        specs = [spec._replace(alpha=spec.alpha * SCHEDULE) for spec in specs]
        sampling = options.sampling.updated(own_keywords(request))
        seed = seed_for(options, request, index)
        budget = max(int(round(self.share * len(text.split()), 6)), 1)
        common = text, False, len(ids), ids, seed, sampling, specs, self.codec, options.rules
        return RewriteTask(*common, clauses(text), budget, min(push, MOST_PUSH), self.reader)


class RewriteRow(QueryRow):
    def __init__(self, task: RewriteTask, key: Any = None) -> None:
        reader = Reader(task.reader.vocabulary, task.size)  # its leans are this row's own
        rest = task.budget, task.push, task.sampling.temperature, task.seed
        self.search = Search(task.prompt, task.clauses, reader, *rest)
        self.expected_passes = PASSES_A_CLAUSE * len(task.clauses)
        super().__init__(task, key, self.search.run())

    def sample(self) -> Rewritten:
        task, edits = self.task, self.search.edits
        is_whole = self.is_done and self.error is None
        new = " ".join(edit["new"] for edit in edits if edit["new"])
        return Rewritten(
            task.prompt,
            edited(task.prompt, edits),
            self.codec.plain_ids(new),
            task.steer,
            task.seed,
            new,
            "stop" if is_whole else None,
            self.passes,
            edits=edits,
            turned=is_whole and self.search.is_turned,
        )


def checked_share(share: object) -> float:
    number: Any = share
    if not isinstance(share, Real) or isinstance(share, bool) or not 0 < number <= 1:
        raise InputError(f"share must be above 0 and at most 1, not {share!r:.80}.")
    return float(number)


def rewrite_options(
    engine: EngineProtocol,
    steer: Steer,
    seed: int | None = None,
    pack: PathLike | Pack | None = None,
    keywords: Mapping[str, Any] | None = None,
) -> Options:
    """What the rewrites of one call share. Of the sampling keywords, it takes `temperature`."""
    if not engine.model.spec.fills_gaps:
        raise InputError(
            f"rewrite fills gaps from the words on both sides, and {engine.identity.id} "
            f"({engine.recipe.name}) sees none after the place where it writes."
        )
    if engine.codec.tokenizer is None:
        raise InputError("rewrite reads text, and this checkpoint has no tokenizer.")
    _refuse_keywords(keywords or {})
    plain = Sampling(sampler="confidence", length=0, steps=len(SCHEDULE), temperature=TEMPERATURE)
    options = engine.options(steer, "uniform", seed, pack)
    steering_for(options)  # refuses an unknown pole
    return options._replace(sampling=plain.updated(keywords or {}))


def _refuse_keywords(given: Mapping[str, Any]) -> None:
    if others := given.keys() - {"temperature"}:
        raise InputError(f"rewrite edits a text in place, so it takes no {min(others)}.")
