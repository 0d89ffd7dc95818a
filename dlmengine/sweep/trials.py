"""Generating and scoring samples under many conditions, each sample once.

A sample is filed under a hash of all that decides it. So a rerun resumes, conditions that come to
the same α share their samples, and no sample of another pack or setting can be mixed in.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dlmengine.engine import Engine
from dlmengine.errors import InputError, validate
from dlmengine.io.files import write_json
from dlmengine.io.hashing import digest
from dlmengine.io.log import Log
from dlmengine.io.migrations import earlier_sampling, newest_format, read_stored
from dlmengine.io.progress import progress
from dlmengine.jobs.settings import Provenance
from dlmengine.judges.models import Scorer
from dlmengine.runtime import Row
from dlmengine.steering import Pack
from dlmengine.steering.schedule import Schedule
from dlmengine.sweep.metrics import Scored
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import Task, make_task

SCORED_AT_ONCE = 64

logger = logging.getLogger(__name__)


class Condition(NamedTuple):
    pack: Pack
    steer: Mapping[str, float]
    schedule: Schedule = "uniform"
    prefix: str = ""  # an instruction, which the judges are not shown
    label: str = ""  # for whoever reads the log


class Evaluator:
    """Sample i has the same prompt and seed under every condition."""

    def __init__(
        self,
        engine: Engine,
        scorer: Scorer,
        path: Path,
        prompts: Sequence[str],
        sampling: dict[str, Any],
        seed: int,
    ) -> None:
        if engine.tokenizer is None:
            raise InputError("Judges read text, and this checkpoint has no tokenizer.")
        self.engine, self.scorer, self.log = engine, scorer, Log(path)
        self._provenance_path = path.with_suffix(".provenance.json")
        self.prompts, self.sampling, self.seed = prompts, sampling, seed
        self._is_first_run = True

    def run(self, conditions: Sequence[Condition], samples: int, title: str) -> list[list[Scored]]:
        self._keep_earlier_defaults(conditions, samples)
        shared, planned = self._plan(conditions, samples, self.sampling)
        self._check_provenance(shared)
        waiting: dict[Pack, dict[str, tuple[Task, Condition]]] = {}
        for condition, tasks in zip(conditions, planned, strict=True):
            for key, task in tasks:
                if key not in self.log.records:
                    waiting.setdefault(condition.pack, {}).setdefault(key, (task, condition))

        with progress(title, sum(map(len, waiting.values())), "samples") as advance:
            for pack, by_key in waiting.items():
                entries = [(key, condition) for key, (_, condition) in by_key.items()]
                rows = self.engine.runner.finished(pack, [task for task, _ in by_key.values()])
                while done := list(islice(rows, SCORED_AT_ONCE)):
                    self._score(done, dict(entries[row.key] for row in done))
                    advance(len(done))
        return [[Scored(**self.log.records[key]) for key, _ in tasks] for tasks in planned]

    def _plan(
        self, conditions: Sequence[Condition], samples: int, keywords: Mapping[str, Any]
    ) -> tuple[str, list[list[tuple[str, Task]]]]:
        """The hash of what all samples share, and each condition's tasks with their keys."""
        engine, packs = self.engine, list(dict.fromkeys(c.pack for c in conditions))
        options = {p: engine.options(seed=self.seed, pack=p, keywords=keywords) for p in packs}
        edits = {pack: pack.edit_digests() for pack in packs}
        # Defaults are left out, so that a new keyword does not change the keys.
        settings = options[packs[0]].sampling.model_dump(exclude_defaults=True)
        settings |= {name: value for name, value in engine.loading.items() if name != "base"}
        if (dtype := str(engine.dtype).removeprefix("torch.")) != "float32":
            settings["dtype"] = dtype
        judges = [(j.spec.model_dump(), j.head) for j in self.scorer.judges.values()]
        shared = digest([engine.identity.fingerprint, settings, judges])

        def keyed(condition: Condition, i: int) -> tuple[str, Task]:
            prompt = condition.prefix + self.prompts[i % len(self.prompts)]
            request = Request(prompt, condition.steer, condition.schedule)
            task = make_task(options[condition.pack], request, i)
            specs = [(edits[condition.pack][spec.attribute], spec.alpha) for spec in task.specs]
            return digest([shared, task.ids, task.seed, specs, *self._clock(task)]), task

        return shared, [[keyed(condition, i) for i in range(samples)] for condition in conditions]

    def _keep_earlier_defaults(self, conditions: Sequence[Condition], samples: int) -> None:
        """A log that an earlier release began goes on under the defaults of its time."""
        earlier = earlier_sampling(self.engine.model.spec.family) | self.sampling

        def is_begun(keywords: Mapping[str, Any]) -> bool:
            planned = self._plan(conditions, samples, keywords)[1]
            return any(key in self.log.records for tasks in planned for key, _ in tasks)

        if (
            self._is_first_run
            and self.log.records
            and not is_begun(self.sampling)
            and is_begun(earlier)
        ):
            logger.info("Going on under the defaults that these samples began with: %s.", earlier)
            self.sampling = earlier
        self._is_first_run = False

    def _check_provenance(self, shared: str) -> None:
        """A key holds only the model's fingerprint and the judges' names, not their content."""
        path, own = self._provenance_path, Provenance.of(self.engine, self.scorer.digests())
        stored = read_stored(path, "provenance").get("by_key", {}) if path.exists() else {}
        if shared not in stored:
            by_key = stored | {shared: own.model_dump(mode="json")}
            write_json(path, {"format": newest_format("provenance"), "by_key": by_key})
        elif changes := own.changes_from(validate(Provenance, stored[shared], path)):
            raise InputError(
                f"The samples in {path.parent} were made with {'; '.join(changes)}. "
                "Choose another --out."
            )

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
        confidence, perplexity = self.scorer.confidence(texts), self.scorer.perplexity(texts)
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
