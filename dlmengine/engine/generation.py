"""A task in flight: when its text is done, and the sample that it makes."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import Any, Literal

import numpy as np

from dlmengine.engine.requests import Sample
from dlmengine.engine.tasks import Task
from dlmengine.engine.text import Codec
from dlmengine.runtime import Row
from dlmengine.samplers import POLICIES, Offer, Rules


class Generation(Row):
    """`key` is the caller's own name for it.

    Stops act on the last stretch of new text: the continuation or, with none, the last gap.
    """

    def __init__(self, task: Task, codec: Codec, rules: Rules, key: Any = None) -> None:
        kind = POLICIES[task.sampling.sampler]
        super().__init__(kind(task.ids, task.seed, task.sampling, codec.spec, rules), task.doses)
        self.task, self.codec, self.key = task, codec, key
        edges = np.diff(self.policy.generated[: task.given], prepend=False, append=False)
        self._gaps: list[list[int]] = np.flatnonzero(edges).reshape(-1, 2).tolist()
        self._start, self._end = task.given, len(task.ids) - len(codec.closing)
        self._continues = self._start < self._end
        if not self._continues:
            self._start, self._end = self._gaps.pop()
        self._before_stop: str | None = None  # the last stretch, once a stop string has cut it

    def advance(self, offer: Offer) -> None:
        super().advance(offer)
        sampling = self.task.sampling
        if not sampling.stop and not sampling.early_stop:
            return
        canvas, spec, settled = self.policy.canvas, self.codec.spec, self.policy.settled
        ids, after = self._last_stretch(settled)
        if sampling.stop:
            self._before_stop = cut_at_stop(self._new_text(self._start, ids), sampling.stop)
        if sampling.early_stop and after:
            canvas[min(settled, self._end) - len(after) : self._end] = after[0]
            self.is_done = True
        elif self._before_stop is not None:
            canvas[settled : self._end] = spec.end_ids[0]
            self.is_done = True

    def settled_text(self) -> str:
        """As much of the last stretch as no later pass will change, short of a stop string."""
        if self._before_stop is not None:
            return self._before_stop
        return self._new_text(self._start, self._last_stretch(self.policy.settled)[0])

    def sample(self) -> Sample:
        task, (ids, after) = self.task, self._last_stretch(self._end)
        text, completion = (None, None) if self.codec.tokenizer is None else self._texts(ids)
        reason: Literal["stop", "length"] | None = None
        if self.is_done and self.error is None:
            reason = "stop" if after or self._before_stop is not None else "length"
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
        return self.codec.continuation(before, ids)

    def _texts(self, ids: list[int]) -> tuple[str, str]:
        task, codec, canvas = self.task, self.codec, self.policy.canvas.tolist()
        last = self._new_text(self._start, ids) if self._before_stop is None else self._before_stop
        if task.chat:
            is_text = isinstance(task.prompt, str)
            turns = [task.prompt] if is_text else [message["content"] for message in task.prompt]
            return "\n".join([*turns, last]), last
        before, after = canvas[: self._start], canvas[self._end : task.given]
        if self._before_stop is None:
            text = codec.text(before + ids + after)
        else:
            text = codec.text(before) + last + codec.continuation(before, after)
        return text, "".join(self._new_text(a, canvas[a:b]) for a, b in self._gaps) + last


def cut_at_stop(text: str, stops: Sequence[str]) -> str | None:
    """At the stop that is complete first, so that the pace of the reveals changes nothing."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else None
