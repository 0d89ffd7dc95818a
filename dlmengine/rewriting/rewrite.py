"""Changing a few of a text's words, so that it leans toward a pole. Each text is one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from dlmengine.errors import InputError
from dlmengine.io.files import PathLike
from dlmengine.rewriting.gauge import Gauge
from dlmengine.rewriting.policy import Editing
from dlmengine.rewriting.words import Lexicon, Word, split
from dlmengine.runtime import Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.sampling import Sampling
from dlmengine.steering import Pack
from dlmengine.steering.schedule import Steer
from dlmengine.tasks.guards import is_repetitive
from dlmengine.tasks.requests import Request, Sample, own_keywords
from dlmengine.tasks.task import Options, Task, seed_for, steering_for

SHARE, TEMPERATURE = 0.3, 0.3
# The strength's share at each value of the policy's clock. More would also shift the subject.
BOTH_WAYS = np.array([[0.25], [-0.25]])


class Edit(TypedDict):
    start: int  # in the original's characters
    end: int
    old: str
    new: str


@dataclass(frozen=True)
class Rewritten(Sample):
    """`prompt` is the original. `tokens` and `completion` are the new words alone."""

    edits: list[Edit] = field(default_factory=list)

    @property
    def repetitive(self) -> bool:
        return is_repetitive(self.text or "")


@dataclass(frozen=True)
class RewriteTask(Task):
    words: list[Word]
    most_gaps: int
    lexicon: Lexicon
    pack: Pack

    def policy(self) -> Editing:
        common = self.ids, self.seed, self.sampling, self.codec.spec, self.rules
        gauge = Gauge(self.lexicon.model, self.pack, self.specs)
        return Editing(self.words, self.most_gaps, self.lexicon, gauge, *common)


class Rewriter:
    def __init__(self, engine: EngineProtocol, share: float = SHARE) -> None:
        self.codec, self.share = engine.codec, checked_share(share)
        self.lexicon = Lexicon(engine.codec, engine.model)

    def task(self, options: Options, request: Request, index: int) -> RewriteTask:
        text, limit = request.prompt, self.codec.spec.max_length
        if not isinstance(text, str):
            raise InputError(f"rewrite takes text, not {text!r:.80}.")
        others = {"schedule": request.schedule, "length": request.length} | own_keywords(request)
        _refuse_keywords({name: value for name, value in others.items() if value is not None})
        ids = self.codec.encode(text, chat=False, gaps=False).ids + self.codec.closing
        words: list[Word] = []
        if len(ids) <= limit:
            ids, words = split(self.codec, text)
        if len(ids) > limit:
            raise InputError(
                f"A text of {len(ids):,} tokens passes the model's limit of {limit:,}. "
                "Rewrite it a paragraph at a time."
            )
        specs = steering_for(options, request)
        if not specs:
            raise InputError("rewrite needs steer: the pole to move the text toward.")
        sampling = options.sampling.updated(own_keywords(request))
        assert options.pack is not None
        for spec in specs:
            if list(options.pack.attributes.values())[spec.attribute].holds:
                raise InputError(
                    f"rewrite steers both ways, and {spec.pole!r} only holds features."
                )
        specs = [spec._replace(alpha=spec.alpha * BOTH_WAYS) for spec in specs]
        most_gaps = max(int(round(self.share * len(text.split()), 6)), 1)
        ids = ids if words else [*self.codec.opening, self.codec.spec.mask_id, *self.codec.closing]
        seed = seed_for(options, request, index)
        common = text, False, len(ids), ids, seed, sampling, specs, self.codec, options.rules
        return RewriteTask(*common, words, most_gaps, self.lexicon, options.pack)


class RewriteRow(Row):
    policy: Editing

    def sample(self) -> Rewritten:
        task, lexicon = self.task, self.policy.lexicon
        changes = sorted(self.policy.changes.items(), key=lambda change: change[0].start)
        edits = [
            Edit(
                start=w.start, end=w.start + len(w.text), old=w.text, new=lexicon.in_place_of(w, t)
            )
            for w, t in changes
        ]
        return Rewritten(
            task.prompt,
            "".join(kept + new for kept, _, new in pieces(task.prompt, edits)),
            [token for _, token in changes],
            task.steer,
            task.seed,
            " ".join(edit["new"] for edit in edits),
            "stop" if self.is_done and self.error is None else None,
            self.passes,
            edits=edits,
        )


def pieces(original: str, edits: Sequence[Edit]) -> list[tuple[str, str, str]]:
    """The text that stays before each edit, its old word and its new. The last has no edit."""
    found, done = [], 0
    for edit in edits:
        found.append((original[done : edit["start"]], edit["old"], edit["new"]))
        done = edit["end"]
    return [*found, (original[done:], "", "")]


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
    plain = Sampling(sampler="confidence", length=0, temperature=TEMPERATURE)
    options = engine.options(steer, "uniform", seed, pack)
    steering_for(options)  # refuses an unknown pole
    return options._replace(sampling=plain.updated(keywords or {}))


def _refuse_keywords(given: Mapping[str, Any]) -> None:
    if others := given.keys() - {"temperature"}:
        raise InputError(f"rewrite changes single words in place, so it takes no {min(others)}.")
