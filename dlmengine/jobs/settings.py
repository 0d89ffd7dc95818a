"""What decides an output. It is stored beside the output, so that a rerun cannot mix in others."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from dlmengine.engine import Engine
from dlmengine.errors import validate
from dlmengine.io.migrations import newest_format, read_stored
from dlmengine.sampling import Sampling
from dlmengine.steering.records import ModelIdentity
from dlmengine.tasks.task import Options

# Named, these apply to every row. Left out, they give way to a row's gaps, length or poles.
OVERRIDING = ("length", "steps", "chat", "positions")


class Provenance(BaseModel):
    """The model and judges that made stored rows. Jobs, sweeps and fits all keep one."""

    model: ModelIdentity
    checkpoint: str | None  # `Engine.digest`; None until an older record has been resumed
    loading: dict[str, Any] = {}  # `Engine.loading`
    judge_digests: dict[str, str] = {}  # by name

    @classmethod
    def of(cls, engine: Engine, judge_digests: Mapping[str, str] = {}, **fields: Any) -> Self:
        own = {"model": engine.identity, "checkpoint": engine.digest, "loading": engine.loading}
        return cls.model_validate(own | {"judge_digests": judge_digests} | fields)

    def changes_from(self, stored: Self) -> list[str]:
        """Each difference, in words."""
        # An adapter's base may move, and `checkpoint` covers its content.
        changes = _differences(stored.loading | {"base": None}, self.loading | {"base": None})
        if not self.model.matches(stored.model):
            changes.append(f"another model ({stored.model.id})")
        elif stored.checkpoint not in (None, self.checkpoint):
            changes.append(f"other weights, config, tokenizer or template in {stored.model.id}")
        return changes + [
            f"another version of the judge {name}"
            for name, digest in self.judge_digests.items()
            if stored.judge_digests.get(name, digest) != digest
        ]


class Settings(Provenance):
    """Of a job."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    format: int = newest_format("job")
    input: str  # a digest of the rows
    prompts: int
    n: int
    earlier_n: list[int] = []  # before each top-up
    pack: str | None  # a digest; None if no row is steered
    steer: dict[str, float | None]
    schedule: Any
    sampling: dict[str, Any]
    named: list[str]  # the sampling keywords that the first command gave
    seed: int | None  # None until the job has drawn one
    verify: float | None = None
    tries: int = 1
    judges: dict[str, str] = {}  # by pole
    unique: bool = False
    rewrite: float | None = None  # the share of each text, in a job that rewrites
    tables: list[str] = []  # digests of the last two that were written

    @classmethod
    def load(cls, path: Path) -> "Settings":
        stored = validate(cls, read_stored(path, "job"), path)
        # A keyword that is newer than the record was off.
        off = Sampling(sampler="confidence", length=0).model_dump(mode="json")
        return stored.model_copy(update={"sampling": off | stored.sampling})

    @property
    def total(self) -> int:
        return self.prompts * self.n

    def rounds(self) -> list[range]:
        """The samples that each `-n` added to a prompt. A round's indices follow the last's."""
        return [range(*ends) for ends in pairwise((0, *self.earlier_n, self.n))]

    def indices_in_input_order(self) -> Iterator[int]:
        rounds = self.rounds()
        for prompt in range(self.prompts):
            for samples in rounds:
                first = self.prompts * samples.start + prompt * len(samples)
                yield from range(first, first + len(samples))

    def resumed(self, options: Options, fast: Mapping[str, Any]) -> Options:
        """`options`, with the stored value of each sampling keyword that they do not name."""
        named = options.named | set(fast if "fast" in options.named else ())
        kept = {k: v for k, v in self.sampling.items() if k in Sampling.model_fields.keys() - named}
        sampling = validate(Sampling, options.sampling.model_dump() | kept, "The job's settings")
        return options._replace(sampling=sampling, named=options.named | set(self.named))

    def changes_from(self, stored: Self) -> list[str]:
        """A rerun that gives no seed takes the stored one, and `n` may grow."""
        changes = super().changes_from(stored)
        changes += ["another input"] * (self.input != stored.input)
        changes += ["another pack"] * (self.pack not in (None, stored.pack))
        names = {"n", "steer", "schedule", "seed", "verify", "tries", "judges", "unique", "rewrite"}
        old, new = (s.sampling | s.model_dump(mode="json", include=names) for s in (stored, self))
        new |= {"n": min(self.n, stored.n), "seed": stored.seed if self.seed is None else self.seed}
        newly_named = [name for name in OVERRIDING if name in {*self.named} - {*stored.named}]
        changes += [
            f"--{name} left out" for name in newly_named if new[name] == old[name] is not False
        ]
        return changes + _differences(old, new)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [f"{name} {old.get(name)!r:.80}, not {new.get(name)!r:.80}" for name in names]
