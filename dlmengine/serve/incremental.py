"""Incremental detokenisation for streaming."""

from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from dlmengine.runtime import Row
from dlmengine.runtime.rows import HALF_A_CHARACTER
from dlmengine.tasks.requests import Sample


class Span(NamedTuple):
    """A run of the canvas. The `new` tokens came since the last update; a mask stands alone."""

    kind: Literal["given", "written", "new", "mask"]
    text: str


class Progress(NamedTuple):
    text: str = ""  # each begins with the one before it
    canvas: list[Span] | None = None
    sample: Sample | None = None  # once the row is done


class IncrementalDecoder:
    """Only the scheduler's thread may `update`. Any thread may read `progress`, which is replaced
    whole: a slow reader skips to the newest, so nothing piles up for it."""

    def __init__(self, row: Row, is_streamed: bool, shows_canvas: bool = False) -> None:
        self.row, self.progress = row, Progress()
        self._shows_canvas, self._seen, self._settled = shows_canvas, np.array(row.task.ids), 0
        # `settled_text` is of the last stretch alone, so several gaps are told at the end.
        is_one_stretch = bool((np.diff(np.flatnonzero(row.policy.generated)) == 1).all())
        self._appends = is_streamed and is_one_stretch

    @property
    def prompt_tokens(self) -> int:
        return len(self.row.task.ids) - int(self.row.policy.generated.sum())

    @property
    def completion_tokens(self) -> int:
        """Once it is done. End tokens, which fill what is left of the canvas, do not count."""
        sample, ends = self.progress.sample, self.row.codec.spec.end_ids
        return sum(token not in ends for token in sample.tokens) if sample else 0

    def update(self) -> bool:
        """Bring `progress` up to date after a pass, and say whether it changed."""
        row, text, sample = self.row, self.progress.text, None
        if row.is_done:
            sample = row.sample()
            text = sample.completion or ""
        elif self._appends and (settled := row.policy.settled) > self._settled:
            self._settled = settled
            text = max(text, row.settled_text(), key=len)
        now = Progress(text, self._spans() if self._shows_canvas else None, sample)
        is_news, self.progress = now != self.progress, now
        return is_news

    def _spans(self) -> list[Span]:
        row, policy = self.row, self.row.policy
        canvas = policy.canvas[: len(row.task.ids)]
        ids, generated = canvas.tolist(), policy.generated[: len(canvas)]
        tests = [canvas == policy.spec.mask_id, ~generated, canvas != self._seen]
        kinds = np.select(tests, ["mask", "given", "new"], "written").tolist()
        self._seen = canvas.copy()
        spans, start = [], row.task.given if row.task.chat else 0
        for kind, run in groupby(kinds[start:]):
            end = start + len(list(run))
            if kind == "mask":
                spans += [Span(kind, "")] * (end - start)
            elif text := row.codec.continuation(ids[:start], ids[start:end]):
                spans.append(Span(kind, text.rstrip(HALF_A_CHARACTER)))
            start = end
        return spans
