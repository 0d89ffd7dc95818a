"""How files that earlier releases stored are brought up to date as they are read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dlmengine.errors import check_format
from dlmengine.io.files import read_json

Data = dict[str, Any]


def _job_1_to_2(job: Data) -> Data:
    """Version 1 had no digests, and no default of its time depended on whether it was named."""
    job = dict(job)
    unnamed = {name for name in ("length", "chat") if not job.pop(f"{name}_given", False)}
    return job | {"checkpoint": None, "named": sorted(set(job.get("sampling", ())) - unnamed)}


def _run_1_to_2(run: Data) -> Data:
    return run | {"checkpoint": None}


# For each kind of file, the step from each version to the next.
STEPS: dict[str, Sequence[Callable[[Data], Data]]] = {
    "job": [_job_1_to_2],
    "run": [_run_1_to_2],
    "sweep": [],
    "provenance": [],
    "measure": [],
}


def newest_format(kind: str) -> int:
    return len(STEPS[kind]) + 1


def read_stored(path: Path, kind: str) -> Data:
    """A JSON file of any release, in the newest format."""
    data = read_json(path)
    check_format(data.get("format"), newest_format(kind), path)
    for step in STEPS[kind][data["format"] - 1 :]:
        data = step(data)
    return data | {"format": newest_format(kind)}


def move_rows_from_table(table: Path, log: Path) -> None:
    """The first release wrote a job's JSON Lines under any name, a table's too."""
    if log.exists() or not table.exists():
        return
    with table.open("rb") as file:
        is_json_lines = file.read(9) == b'{"index":'
    if is_json_lines:
        table.replace(log)


def stage_conditions(stage: Path) -> Data:
    """The first release kept no record of how a fit's stage was begun."""
    path = stage / "begun.json"
    return read_json(path) if path.exists() else {"method": 1, "precision": None}


def earlier_sampling(family: str) -> Data:
    """The defaults under which 0.1.0 filed a sweep's samples, where they have changed since."""
    steps = {"llada": 64, "dream": 256, "qwen3-mdlm": 128, "qwen3-bd3lm": 128}
    return {"ban": None, "no_repeat": None} | ({"steps": steps[family]} if family in steps else {})
