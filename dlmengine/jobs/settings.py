"""What decides a job's samples: kept beside the output, so that a rerun cannot mix in others."""

from pathlib import Path
from typing import Any

from pydantic import Field

from dlmengine.errors import check_format, validate
from dlmengine.io.files import read_json, write_json
from dlmengine.jobs.layout import Layout
from dlmengine.sampling import Sampling
from dlmengine.steering.records import ModelIdentity, Record

FORMAT = 1


class Settings(Record):
    format: int = FORMAT
    input: str  # a digest of the rows
    prompts: int
    n: int
    earlier_n: list[int] = Field(default_factory=list)  # before each top-up
    model: ModelIdentity
    loading: dict[str, Any] = Field(default_factory=dict)  # as `Engine.loading`
    pack: str | None  # a digest
    steer: dict[str, float | None]
    schedule: Any
    sampling: dict[str, Any]
    # Given, these two apply to every row. Left out, they give way to [MASK] gaps.
    length_given: bool
    chat_given: bool
    seed: int | None  # None until the job has drawn one
    verify: float | None = None
    tries: int = 1
    judges: dict[str, str] = Field(default_factory=dict)  # by pole
    unique: bool = False
    rewrite: float | None = None  # the share of each text, in a job that rewrites
    tables: list[str] = Field(default_factory=list)  # digests of the last two that were written

    @property
    def layout(self) -> Layout:
        return Layout(self.prompts, [*self.earlier_n, self.n])

    @classmethod
    def load(cls, path: Path) -> "Settings":
        data = read_json(path)
        check_format(data.get("format"), FORMAT, path)
        return validate(cls, data, path)

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    def changes_from(self, stored: "Settings") -> list[str]:
        """In words. A rerun that gives no seed takes the stored one, and `n` may grow."""
        changes = [
            f"another {name}"
            for name, same in (
                ("input", self.input == stored.input),
                (f"model ({stored.model.id})", self.model.matches(stored.model)),
                ("pack", self.pack == stored.pack),
            )
            if not same
        ]
        old, new = stored.comparable(), self.comparable()
        if self.seed is None:
            new["seed"] = old["seed"]
        new["n"] = min(self.n, stored.n)
        differing = [name for name in old | new if old.get(name) != new.get(name)]
        changes += [f"{n} {old.get(n)!r:.80}, not {new.get(n)!r:.80}" for n in differing]
        for name, was, now in (
            ("length", stored.length_given, self.length_given),
            ("chat", stored.chat_given and old["chat"], self.chat_given and new["chat"]),
        ):
            if was != now and name not in differing:
                changes.append(f"--{name} {'given' if was else 'left out'}")
        return changes

    def comparable(self) -> dict[str, Any]:
        """Every setting by name. A keyword that is newer than the record had its default."""
        defaults = Sampling(sampler="confidence", length=0).model_dump(mode="json")
        apart = {"format", "input", "prompts", "model", "pack", "length_given", "chat_given"}
        apart |= {"earlier_n", "tables"}
        own = self.model_dump(mode="json", exclude=apart)
        return defaults | own.pop("sampling") | own.pop("loading") | own
