"""What a run has found so far. Asking for anything else raises `Missing`, with the remedy."""

import shlex
from functools import cached_property
from pathlib import Path
from typing import Any

from dlmengine.analysis.ablation import Ablation
from dlmengine.analysis.measures import saved
from dlmengine.errors import InputError
from dlmengine.fit.features import Contrast
from dlmengine.fit.run import Run
from dlmengine.io.files import read_json, read_tensors
from dlmengine.steering import Pack
from dlmengine.steering.optimal import Array
from dlmengine.steering.records import Pole
from dlmengine.sweep.run import Table, load_table


class Missing(InputError):
    """Why a figure cannot be drawn. There is no command if no stage could give it."""

    def __init__(self, reason: str, command: str = "") -> None:
        super().__init__(f"{reason} {command}".strip())
        self.reason, self.command = reason, command


class Results:
    def __init__(self, run: Run) -> None:
        self.run, self.where = run, shlex.quote(str(run.folder))
        self.attributes = {name: a.poles for name, a in run.settings.attributes.items()}
        self.poles = [pole for poles in self.attributes.values() for pole in poles]

    def unfinished(self) -> Missing:
        return Missing(
            "The fit has not come this far. Resume it, with the options that began it:",
            f"dlmengine fit --out {self.where} ...",
        )

    def _stage(self, name: str) -> Path:
        folder = self.run.result(name)
        if folder is None:
            raise self.unfinished()
        return folder

    @cached_property
    def quality(self) -> dict[str, Any]:
        return read_json(self._stage("quality") / "quality.json")

    @cached_property
    def layers(self) -> list[int]:
        return sorted(map(int, self.quality))

    @cached_property
    def contrasts(self) -> dict[str, Contrast]:
        """Those of the attributes that are done."""
        stages = {name: self.run.stage_name("features", name) for name in self.attributes}
        found = {name: self.run.contrast(name) for name, s in stages.items() if self.run.result(s)}
        if not found:
            raise self.unfinished()
        return found

    def curves(self, kind: str) -> dict[int, dict[str, Array]]:
        """The dynamics stage's `mean` or `by_mask`, by layer and by each pole with features."""
        tensors = read_tensors(self._stage("dynamics") / "curves.safetensors")[0]
        found: dict[int, dict[str, Array]] = {}
        for layer in self.layers:
            for pole in self.poles:
                key = f"{pole}.{layer}"
                if f"{key}.mean" in tensors and tensors[f"{key}.mean"].numel():
                    found.setdefault(layer, {})[pole] = tensors[f"{key}.{kind}"].double().numpy()
        if not found:
            raise self.unfinished()  # they are of an earlier fit's attributes
        return found

    @cached_property
    def dynamics(self) -> dict[str, Any]:
        return read_tensors(self._stage("dynamics") / "curves.safetensors")[1]

    @cached_property
    def calibration(self) -> dict[str, Any]:
        return read_json(self._stage("calibration") / "poles.json")

    @cached_property
    def pack(self) -> Pack:
        return Pack.load(self._stage("pack"))

    @cached_property
    def pack_poles(self) -> list[Pole]:
        return [pole for attribute in self.pack.attributes.values() for pole in attribute.poles]

    @cached_property
    def sweep(self) -> Table:
        if (self.run.folder / "sweep" / "table.json").is_file():
            table = load_table(self.run.folder / "sweep")
            if table.edits == self.pack.edit_digests():
                return table
        raise Missing("This needs a sweep of the finished fit:", f"dlmengine sweep {self.where}")

    def measured(self, name: str) -> Any:
        record = saved(self.run, name)
        if record is None:
            raise Missing(
                "This needs the finished fit and its model:",
                f"dlmengine report {self.where} --measure {name}",
            )
        return record["result"]

    @cached_property
    def probes(self) -> dict[str, list[float]]:
        """A fit that chose its layers by probing has read at least as many texts as a measure."""
        folder = self.run.result("probes")
        return read_json(folder / "accuracy.json") if folder else self.measured("probes")

    @cached_property
    def ablations(self) -> dict[str, list[Ablation]]:
        by_pole: dict[str, list[Ablation]] = {}
        for row in self.measured("ablations"):
            by_pole.setdefault(row["pole"], []).append(Ablation(**row))
        return by_pole
