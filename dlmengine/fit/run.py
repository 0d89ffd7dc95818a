"""A run folder. Each stage's result is filed under a hash of its inputs, and none is deleted."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from dlmengine.engine import Engine
from dlmengine.errors import InputError, LoadError, validate
from dlmengine.fit.corpus import Corpus
from dlmengine.fit.features import Contrast
from dlmengine.fit.settings import FitSettings
from dlmengine.io.files import PathLike, read_json, read_tensors, write_json
from dlmengine.io.hashing import digest
from dlmengine.io.migrations import newest_format, read_stored, stage_conditions
from dlmengine.jobs.settings import Provenance
from dlmengine.sae import SAE, load_sae
from dlmengine.steering.pack import FILE_NAME

MANIFEST = "run.json"
METHOD = 2  # of the stages

logger = logging.getLogger(__name__)


class Manifest(Provenance):
    format: int = newest_format("run")
    source: str  # what Engine.load opens the model by
    settings: FitSettings
    stages: dict[str, str] = Field(default_factory=dict)  # the latest fit's, with their folders


class Conditions(BaseModel):
    """What shapes a stage's result, but is no reason to throw a finished one away."""

    method: int
    precision: str | None = None  # such as float32, or bfloat16 with int8 weights

    @classmethod
    def of(cls, stage: Path) -> "Conditions":
        return validate(cls, stage_conditions(stage), stage)


class Run:
    def __init__(self, folder: Path, manifest: Manifest, precision: str | None = None) -> None:
        self.folder, self.manifest = folder, manifest
        self.conditions = Conditions(method=METHOD, precision=precision)
        self.precisions = {precision} if precision else set()  # of the stages that this fit used

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise LoadError(f"{folder} is not a run folder: it has no {MANIFEST}.")
        return cls(Path(folder), validate(Manifest, read_stored(path, "run"), path))

    @classmethod
    def start(cls, folder: Path, engine: Engine, settings: FitSettings) -> "Run":
        """Begin a fit. Nothing is written until a stage runs."""
        precision = str(engine.dtype).removeprefix("torch.")
        loading = dict(engine.loading)
        if weights := loading.pop("weights", None):  # each command chooses anew, as it does a dtype
            precision += f" with {weights} weights"
        manifest = Manifest.of(engine, source=engine.source, loading=loading, settings=settings)
        if (folder / MANIFEST).exists():
            earlier = cls.open(folder).manifest
            _check_unchanged(folder, manifest, earlier)
            manifest.judge_digests = earlier.judge_digests
            manifest.stages = {n: stage for n, stage in earlier.stages.items() if n != "pack"}
        elif (folder / FILE_NAME).exists():
            raise InputError(f"{folder} holds a pack that no fit there made: choose another --out.")
        return cls(folder, manifest, precision)

    def check_judges(self, digests: dict[str, str]) -> None:
        """Refuse a judge that has changed since this folder first used it."""
        wanted = self.manifest.model_copy(update={"judge_digests": digests})
        _check_unchanged(self.folder, wanted, self.manifest)
        self.manifest.judge_digests |= digests

    @property
    def settings(self) -> FitSettings:
        return self.manifest.settings

    @property
    def pack_path(self) -> Path:
        return self.folder / FILE_NAME

    def load_engine(
        self,
        model: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        **loading: Any,
    ) -> Engine:
        """The run's model with its pack. `model` says where that model is, if it has moved."""
        if model is None:
            model = self.manifest.source
            loading.setdefault("revision", self.manifest.model.revision)
        loading = self.manifest.loading | loading
        engine = Engine.load(model, self.needed("pack"), device, dtype, **loading)
        wanted = self.manifest.model_copy(update={"checkpoint": engine.digest})
        if changes := wanted.changes_from(self.manifest):
            raise InputError(
                f"{self.folder} was fitted with {'; '.join(changes)}. Name that model with --model."
            )
        return engine

    def result(self, name: str) -> Path | None:
        """A finished stage's folder."""
        stage = self.manifest.stages.get(name)
        return None if stage is None else self.folder / "stages" / stage

    def needed(self, name: str) -> Path:
        folder = self.result(name)
        if folder is None:
            raise InputError(f"{self.folder} has not finished its {name} stage: run its fit again.")
        return folder

    def stage_name(self, kind: str, attribute: str) -> str:
        """Numbered, since an attribute's name may not suit a folder."""
        return f"{kind}{list(self.settings.attributes).index(attribute) + 1}"

    def corpus(self) -> Corpus:
        return Corpus(**read_json(self.needed("corpus") / "texts.json"))

    def saes(self) -> dict[int, SAE]:
        """The SAEs by layer: those that the run trained, or those that it was given."""
        return {
            int(layer): load_sae(entry["location"] or self.needed("saes") / f"layer_{layer}")
            for layer, entry in read_json(self.needed("quality") / "quality.json").items()
        }

    def contrast(self, attribute: str) -> Contrast:
        folder = self.needed(self.stage_name("features", attribute))
        return read_tensors(folder / "contrast.safetensors")[0]

    def stage(
        self,
        name: str,
        inputs: Any,
        work: Callable[[Path], None],
        formerly: str | None = None,
        runs_model: bool = True,
    ) -> Path:
        """Run `work` on the stage's folder, unless it has already finished with these inputs.

        `work` may find files there from a try that was cut short. An earlier stage's folder name
        stands for all of that stage's inputs. `formerly` says how method 1 differed, if it did.
        """
        folder = self.folder / "stages" / f"{name}-{digest(inputs)}"
        begun, difference = Conditions.of(folder), None
        if formerly and begun.method < METHOD:
            difference = f"by an earlier dlmengine, which {formerly}"
        elif runs_model and begun.precision not in (None, self.conditions.precision):
            difference = f"in {begun.precision}"

        if (folder / "done.json").is_file():
            logger.info("%s: unchanged", name)
            if difference:
                logger.warning("%s was made %s. Another --out would redo it.", name, difference)
            if runs_model and begun.precision:
                self.precisions.add(begun.precision)
        else:
            self._save()
            started = time.monotonic()
            if difference and any(path.name != "begun.json" for path in folder.glob("*")):
                aside = folder.rename(_set_aside(folder, begun))
                logger.warning("%s was begun %s. That work is now in %s.", name, difference, aside)
            if (own := _set_aside(folder, self.conditions)).exists():
                (folder / "begun.json").unlink(missing_ok=True)
                own.rename(folder)
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "begun.json", self.conditions.model_dump())
            work(folder)
            seconds = round(time.monotonic() - started)
            write_json(folder / "done.json", {"inputs": inputs, "seconds": seconds})
            logger.info("%s: done in %d s", name, seconds)
        if self.manifest.stages.get(name, folder.name) != folder.name:
            # The stages after it were made from the result that it replaces.
            names = list(self.manifest.stages)
            self.manifest.stages = {n: self.manifest.stages[n] for n in names[: names.index(name)]}
        self.manifest.stages[name] = folder.name
        self._save()
        return folder

    def _save(self) -> None:
        write_json(self.folder / MANIFEST, self.manifest.model_dump(mode="json"))


def _check_unchanged(folder: Path, wanted: Manifest, stored: Manifest) -> None:
    if changes := wanted.changes_from(stored):
        raise InputError(f"{folder} was begun with {'; '.join(changes)}. Choose another --out.")


def _set_aside(stage: Path, begun: Conditions) -> Path:
    """Where unfinished work waits for a fit under the same conditions."""
    return stage.with_name(f"{stage.name}.unfinished-{digest(begun.model_dump())}")
