"""A task in flight: its progress, when its text is done, and the sample that it makes."""

from collections.abc import Sequence
from functools import cached_property
from itertools import dropwhile, groupby, takewhile
from typing import Any, Literal

import numpy as np

from dlmengine.errors import Error
from dlmengine.samplers import SampledTokens
from dlmengine.steering.schedule import stretch
from dlmengine.tasks.requests import Sample
from dlmengine.tasks.task import Task

HALF_A_CHARACTER = "\ufffd"


class Row:
    """Only the scheduler advances it. `key` is the caller's own name for it.

    Stops act on the last stretch of new text: the continuation or, with none, the last gap.
    """

    def __init__(self, task: Task, key: Any = None) -> None:
        self.task, self.key, self.codec, self.policy = task, key, task.codec, task.policy()
        self.lanes = task.sampling.lanes
        self.size = self.lanes * len(self.policy.canvas)  # in tokens
        self.passes, self.is_done = 0, False
        self.error: Error | None = None
        self._moves = self.policy.moves()
        self.move = next(self._moves)  # the next one or, once it is done, the last

        edges = np.diff(self.policy.generated[: task.given], prepend=False, append=False)
        self._gaps: list[list[int]] = np.flatnonzero(edges).reshape(-1, 2).tolist()
        self._start, self._end = task.given, len(task.ids) - len(self.codec.closing)
        self._continues = self._start < self._end
        if not self._continues and self._gaps:
            self._start, self._end = self._gaps.pop()
        self._before_stop: str | None = None  # the last stretch, once a stop string has cut it

        # A special token has no text. So in the stops, and in the text that they are sought in,
        # each that they name is a lone surrogate, which no real text holds.
        self._stops = list(task.sampling.stop)
        named = self.codec.special_tokens_in("\0".join(self._stops)) if self._stops else {}
        self._marks = {token: chr(0xD800 + place) for place, token in enumerate(named)}
        for token in sorted(named, key=lambda token: -len(named[token])):
            self._stops = [stop.replace(named[token], self._marks[token]) for stop in self._stops]

    @property
    def is_steered_now(self) -> bool:
        ticks, clock = self.policy.ticks, self.move.clock
        return any(stretch(spec.alpha, ticks)[clock].any() for spec in self.task.specs)

    @cached_property
    def expected_passes(self) -> int:
        return self.policy.expected_passes

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def fail(self, error: Error) -> None:
        self.error, self.is_done = error, True

    def advance(self, sampled: SampledTokens) -> None:
        self.passes += 1
        try:
            self.move = self._moves.send(sampled)
        except StopIteration:
            self.is_done = True
        sampling = self.task.sampling
        if not sampling.stop and not sampling.early_stop:
            return
        canvas, spec, settled = self.policy.canvas, self.codec.spec, self.policy.settled
        ids, after = self._last_stretch(settled)
        if sampling.stop:
            cut = cut_at_stop(self._marked_text(ids), self._stops)
            self._before_stop = None if cut is None else self._unmarked(cut)
        if sampling.early_stop and after:
            canvas[min(settled, self._end) - len(after) : self._end] = after[0]
            self.is_done = True
        elif self._before_stop is not None:
            canvas[settled : self._end] = spec.end_ids[0]
            self.is_done = True

    def settled_text(self) -> str:
        """As much of the last stretch as no later pass will change or cut off."""
        if self._before_stop is not None:
            return self._before_stop
        ids = self._last_stretch(self.policy.settled)[0]
        text = self._marked_text(ids)
        return self._unmarked(text if self.is_done else certain(text, self._stops))

    def sample(self) -> Sample:
        task, (ids, after) = self.task, self._last_stretch(self._end)
        text, completion = (None, None) if self.codec.tokenizer is None else self._texts(ids)
        reason: Literal["stop", "length"] | None = None
        if self.is_done and self.error is None:
            is_whole = after or self._before_stop is not None or task.pattern is not None
            reason = "stop" if is_whole else "length"
        tokens = self.policy.canvas[self.policy.generated].tolist()
        return Sample(
            task.prompt, text, tokens, task.steer, task.seed, completion, reason, self.passes
        )

    def _last_stretch(self, end: int) -> tuple[list[int], list[int]]:
        """Its ids before `end`, split at the end token."""
        ends = self.codec.spec.end_ids
        ids = self.policy.canvas[self._start : min(end, self._end)].tolist()
        if not self._continues and not self.task.sampling.early_stop:
            return ids, []  # in a gap, an end token is only left out
        if self.task.given == 0:
            # With no prompt, MDLM and SEDD open a document with their end token.
            ids = list(dropwhile(ends.__contains__, ids))
        kept = list(takewhile(lambda token: token not in ends, ids))
        return kept, ids[len(kept) :]

    def _new_text(self, start: int, ids: list[int]) -> str:
        before = [] if self.task.chat else self.policy.canvas[:start].tolist()
        text = self.codec.continuation(before, ids)
        return text.removeprefix(" ") if start == self.task.space_at else text

    def _marked_text(self, ids: list[int]) -> str:
        text, shown, done = "", 0, 0
        for mark, run in groupby(ids, self._marks.get):
            done += (count := len(list(run)))
            new = self._new_text(self._start, ids[:done])
            text, shown = text + (mark * count if mark else new[shown:]), len(new)
        return text

    def _unmarked(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self._marks.values())))

    def _texts(self, ids: list[int]) -> tuple[str, str]:
        task, codec, canvas = self.task, self.codec, self.policy.canvas.tolist()
        last = self._new_text(self._start, ids) if self._before_stop is None else self._before_stop
        if task.chat:
            is_text = isinstance(task.prompt, str)
            turns = [task.prompt] if is_text else [message["content"] for message in task.prompt]
            return "\n".join([*turns, last]), last
        before, after = canvas[: self._start], canvas[self._end : task.given]
        if self._before_stop is None and task.space_at is None:
            text = codec.text(before + ids + after)
        else:
            space = " " * (self._start == task.space_at)
            text = codec.text(before) + space + last + codec.continuation(before, after)
        return text, "".join(self._new_text(a, canvas[a:b]) for a, b in self._gaps) + last


def cut_at_stop(text: str, stops: Sequence[str]) -> str | None:
    """At the stop that is complete first, so that the pace of the reveals changes nothing."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else None


def certain(text: str, stops: Sequence[str]) -> str:
    """Without an end that later tokens could change: half a character, or the start of a stop."""
    text = text.rstrip(HALF_A_CHARACTER)
    end = len(text)
    for stop in stops:
        at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        end = end if at < 0 else min(end, at)
    return text[:end]
