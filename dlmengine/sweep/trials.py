"""Generating and scoring samples under many conditions, each sample once.

A sample is filed under a hash of all that decides it. So a rerun resumes, conditions that come to
the same α share their samples, and no sample of another pack or setting can be mixed in.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.io.hashing import digest
from dlmengine.io.log import Log
from dlmengine.io.progress import progress
from dlmengine.judges.models import Panel
from dlmengine.runtime import Row
from dlmengine.steering import Pack
from dlmengine.steering.schedule import Schedule
from dlmengine.sweep.metrics import Scored
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import Task, make_task

SCORED_AT_ONCE = 64


class Condition(NamedTuple):
    pack: Pack
    steer: Mapping[str, float]
    schedule: Schedule = "uniform"
    prefix: str = ""  # an instruction, which the judges are not shown
    label: str = ""  # for whoever reads the log


class Trials:
    """Sample i has the same prompt and seed under every condition."""

    def __init__(
        self,
        engine: Engine,
        panel: Panel,
        path: Path,
        prompts: Sequence[str],
        sampling: dict[str, Any],
        seed: int,
    ) -> None:
        if engine.tokenizer is None:
            raise InputError("Judges read text, and this checkpoint has no tokenizer.")
        self.engine, self.panel, self.log = engine, panel, Log(path)
        self.prompts, self.sampling, self.seed = prompts, sampling, seed

    def run(self, conditions: Sequence[Condition], samples: int, title: str) -> list[list[Scored]]:
        packs = list(dict.fromkeys(condition.pack for condition in conditions))
        calls = {
            p: self.engine.options(seed=self.seed, pack=p, keywords=self.sampling) for p in packs
        }
        edits = {pack: pack.edit_digests() for pack in packs}
        judges = [(j.spec.model_dump(), j.head) for j in self.panel.judges.values()]
        sampling = calls[packs[0]].sampling.model_dump(exclude_defaults=True)
        shared = digest([self.engine.identity.fingerprint, sampling | self._loading, judges])

        keys: list[list[str]] = []
        waiting: dict[Pack, dict[str, tuple[Task, Condition]]] = {pack: {} for pack in packs}
        for condition in conditions:
            keys.append([])
            for i in range(samples):
                prompt = condition.prefix + self.prompts[i % len(self.prompts)]
                request = Request(prompt, condition.steer, condition.schedule)
                task = make_task(calls[condition.pack], request, i)
                specs = [(edits[condition.pack][d.attribute], d.alpha) for d in task.specs]
                keys[-1].append(
                    key := digest([shared, task.ids, task.seed, specs, *self._clock(task)])
                )
                if key not in self.log.records:
                    waiting[condition.pack].setdefault(key, (task, condition))

        with progress(title, sum(map(len, waiting.values())), "samples") as advance:
            for pack, by_key in waiting.items():
                entries = [(key, condition) for key, (_, condition) in by_key.items()]
                rows = self.engine.runner.finished(pack, [task for task, _ in by_key.values()])
                while done := list(islice(rows, SCORED_AT_ONCE)):
                    self._score(done, dict(entries[row.key] for row in done))
                    advance(len(done))
        return [[Scored(**self.log.records[key]) for key in part] for part in keys]

    @property
    def _loading(self) -> dict[str, Any]:
        """Defaults are left out of a key, so that the samples of older releases keep theirs."""
        dtype = str(self.engine.dtype).removeprefix("torch.")
        return self.engine.loading | ({} if dtype == "float32" else {"dtype": dtype})

    def _clock(self, task: Task) -> list[int]:
        """The first release stretched a schedule over idle steps too: its samples then differ."""
        if all(len(spec.alpha) == 1 for spec in task.specs):
            return []
        policy = Row(task).policy
        return [] if policy.ticks == policy.steps else [policy.ticks]

    def _length_as_decoded(self, prefix: str) -> int:
        """A tokenizer may not give a text back letter for letter."""
        codec = self.engine.codec
        return len(codec.text(codec.ids(prefix.rstrip())))

    def _score(self, rows: Sequence[Row], batch: dict[str, Condition]) -> None:
        for row in rows:
            row.check()
        samples, conditions = [row.sample() for row in rows], list(batch.values())
        texts = [
            (sample.text or "")[self._length_as_decoded(condition.prefix) :].lstrip()
            for sample, condition in zip(samples, conditions, strict=True)
        ]
        confidence, perplexity = self.panel.confidence(texts), self.panel.perplexity(texts)
        self.log.append(
            [
                {
                    "key": key,
                    "method": conditions[i].label,
                    "steer": samples[i].steer,
                    "seed": samples[i].seed,
                    "text": texts[i],
                    "confidence": {pole: values[i] for pole, values in confidence.items()},
                    "perplexity": perplexity[i] if math.isfinite(perplexity[i]) else None,
                }
                for i, key in enumerate(batch)
            ]
        )


def shift_length(pack: Pack, attribute: str) -> float:
    """How far a strength of 1 moves the states before the clamp, summed over the layers."""
    deltas = pack.attributes[attribute].delta
    return sum(float((delta @ pack.layers[n].w_dec).norm()) for n, delta in deltas.items())


def rounded(strength: float) -> float:
    return float(f"{strength:.2g}")
