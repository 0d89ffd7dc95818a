"""Changing a few of a text's words, so that it leans toward a pole. Each text is one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from dlmengine.engine.generation import Generation
from dlmengine.engine.requests import Request, Sample, own_keywords
from dlmengine.engine.rewrite_policy import Editing
from dlmengine.engine.rewrite_reading import Gauge
from dlmengine.engine.rewrite_words import Lexicon, Word, split
from dlmengine.engine.tasks import Call, Task
from dlmengine.engine.text import Codec
from dlmengine.errors import InputError
from dlmengine.files import PathLike
from dlmengine.runtime import Row
from dlmengine.runtime.scheduler import NoRoomError
from dlmengine.samplers import Offer, Rules
from dlmengine.sampling import Sampling
from dlmengine.steering import Pack
from dlmengine.steering.schedule import Steer, named_strengths

if TYPE_CHECKING:  # Core imports this file, to start its rows
    from dlmengine.engine.core import Core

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


@dataclass(frozen=True)
class RewriteTask(Task):
    words: list[Word]
    most_gaps: int
    lexicon: Lexicon
    pack: Pack


@dataclass(frozen=True)
class RewriteCall(Call):
    share: float
    lexicon: Lexicon

    def task(self, request: Request, index: int) -> RewriteTask:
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
        plain = super().task(Request([], request.steer, seed=request.seed, length=1), index)
        if not plain.doses:
            raise InputError("rewrite needs steer: the pole to move the text toward.")
        sampling = self.sampling.updated(own_keywords(request))
        assert self.pack is not None
        for dose in plain.doses:
            if list(self.pack.attributes.values())[dose.attribute].holds:
                raise InputError(
                    f"rewrite steers both ways, and {dose.pole!r} only holds features."
                )
        doses = [dose._replace(alpha=dose.alpha * BOTH_WAYS) for dose in plain.doses]
        most_gaps = max(int(round(self.share * len(text.split()), 6)), 1)
        ids = ids if words else plain.ids
        common = text, False, len(ids), ids, plain.seed, sampling, doses
        return RewriteTask(*common, words, most_gaps, self.lexicon, self.pack)


class Rewriting(Generation):
    policy: Editing

    def __init__(self, task: RewriteTask, codec: Codec, rules: Rules, key: Any = None) -> None:
        common = task.ids, task.seed, task.sampling, codec.spec, rules
        gauge = Gauge(task.lexicon.model, task.pack, task.doses)
        policy = Editing(task.words, task.most_gaps, task.lexicon, gauge, *common)
        Row.__init__(self, policy, task.doses)
        self.task, self.codec, self.key = task, codec, key

    def advance(self, offer: Offer) -> None:
        try:
            Row.advance(self, offer)
        except torch.OutOfMemoryError:  # in the gauge, after which the policy cannot go on
            self.fail(NoRoomError("The device has no memory left to read this text's words."))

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


def rewriting(
    core: "Core",
    steer: Steer,
    share: float = SHARE,
    seed: int | None = None,
    pack: PathLike | Pack | None = None,
    keywords: Mapping[str, Any] | None = None,
) -> RewriteCall:
    """The call whose tasks are rewrites. Of the sampling keywords, it takes `temperature`."""
    if not core.model.spec.fills_gaps:
        raise InputError(
            f"rewrite fills gaps from the words on both sides, and {core.identity.id} "
            f"({core.recipe.name}) sees none after the place where it writes."
        )
    if core.codec.tokenizer is None:
        raise InputError("rewrite reads text, and this checkpoint has no tokenizer.")
    _refuse_keywords(keywords or {})
    plain = Sampling(sampler="confidence", length=0, temperature=TEMPERATURE)
    call = core.call(steer, "uniform", seed, pack)
    if named_strengths(steer):
        call.task(Request([], length=1), 0)  # refuses an unknown pole
    fields: dict[str, Any] = vars(call) | {"sampling": plain.updated(keywords or {})}
    return RewriteCall(
        **fields, share=checked_share(share), lexicon=Lexicon(core.codec, core.model)
    )


def _refuse_keywords(given: Mapping[str, Any]) -> None:
    for name in given.keys() - {"temperature"}:
        raise InputError(f"rewrite changes single words in place, so it takes no {name}.")
