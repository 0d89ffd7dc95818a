"""What decides a job's samples: kept beside the output, so that a rerun cannot mix in others."""

import hashlib
import json
from pathlib import Path
from typing import Any

from dlmengine.errors import check_format, validate
from dlmengine.files import read_json, write_json
from dlmengine.steering import Pack
from dlmengine.steering.records import ModelIdentity, Record

FORMAT = 1


class Settings(Record):
    format: int = FORMAT
    input: str  # a digest of the rows
    prompts: int
    n: int
    model: ModelIdentity
    pack: str | None  # a digest
    steer: dict[str, float | None]
    schedule: Any
    sampling: dict[str, Any]
    # Given, these two apply to every row. Left out, they give way to [MASK] gaps.
    length_given: bool
    chat_given: bool
    seed: int | None  # None until the job has drawn one

    @classmethod
    def load(cls, path: Path) -> "Settings":
        data = read_json(path)
        check_format(data.get("format"), FORMAT, path)
        return validate(cls, data, path)

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    def changes_from(self, stored: "Settings") -> list[str]:
        """In words. A rerun that gives no seed takes the stored one."""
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
            del new["seed"]
        # A keyword added since the job began cannot be compared.
        differing = [name for name in new if old.get(name, new[name]) != new[name]]
        changes += [f"{name} {old[name]!r:.80}, not {new[name]!r:.80}" for name in differing]
        for name, was, now in (
            ("length", stored.length_given, self.length_given),
            ("chat", stored.chat_given, self.chat_given),
        ):
            if was != now and name not in differing:
                changes.append(f"--{name} {'given' if was else 'left out'}")
        return changes

    def comparable(self) -> dict[str, Any]:
        return self.sampling | self.model_dump(include={"n", "steer", "schedule", "seed"})


def pack_digest(pack: Pack) -> str:
    """Of all that steers, so that a pack may be moved but not refitted."""
    digest = hashlib.sha256()
    tensors = [t for n in pack.layers.values() for t in (n.w_enc, n.b_enc, n.w_dec, n.threshold)]
    tensors += [delta for a in pack.attributes.values() for delta in a.delta.values()]
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    steering = {"name", "fractions", "calibration", "sensitivity"}
    described = [
        pack.gate,
        {n: [layer.features, layer.normalization] for n, layer in pack.layers.items()},
        [list(a.delta) for a in pack.attributes.values()],
        [pole.model_dump(include=steering) for a in pack.attributes.values() for pole in a.poles],
    ]
    digest.update(json.dumps(described).encode())
    return digest.hexdigest()
