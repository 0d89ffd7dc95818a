"""A run folder. Each stage's result is filed under a hash of its inputs, and none is deleted."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dlmengine.engine import Engine
from dlmengine.errors import InputError, LoadError, check_format, validate
from dlmengine.files import PathLike, read_json, read_tensors, write_json
from dlmengine.fit.corpus import Corpus
from dlmengine.fit.features import Contrast
from dlmengine.fit.settings import FitSettings
from dlmengine.hashing import digest
from dlmengine.sae import SAE, load_sae
from dlmengine.steering.pack import FILE_NAME
from dlmengine.steering.records import ModelIdentity

FORMAT = 1
MANIFEST = "run.json"

logger = logging.getLogger(__name__)


class Manifest(BaseModel):
    format: int = FORMAT
    source: str  # what Engine.load opens the model by
    model: ModelIdentity
    settings: FitSettings
    stages: dict[str, str] = {}  # the latest fit's stages, and their folders under stages/


class Run:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise LoadError(f"{folder} is not a run folder: it has no {MANIFEST}.")
        data = read_json(path)
        check_format(data.get("format"), FORMAT, path)
        return cls(Path(folder), validate(Manifest, data, path))

    @classmethod
    def start(cls, folder: Path, engine: Engine, settings: FitSettings) -> "Run":
        """Begin a fit. Nothing is written until a stage runs."""
        manifest = Manifest(
            source=engine.core.source, model=engine.core.identity, settings=settings
        )
        if (folder / MANIFEST).exists():
            earlier = cls.open(folder).manifest
            if not earlier.model.matches(manifest.model):
                raise InputError(f"{folder} is a run of {earlier.model.id}: choose another --out.")
            manifest.stages = {n: stage for n, stage in earlier.stages.items() if n != "pack"}
        elif (folder / FILE_NAME).exists():
            raise InputError(f"{folder} holds a pack that no fit there made: choose another --out.")
        return cls(folder, manifest)

    @property
    def settings(self) -> FitSettings:
        return self.manifest.settings

    @property
    def pack_path(self) -> Path:
        return self.folder / FILE_NAME

    def load_engine(self, model: str | None, device: str | None, dtype: str | None) -> Engine:
        """The run's model with its pack. `model` says where that model is, if it has moved."""
        source, revision = self.manifest.source, self.manifest.model.revision
        if model is not None:
            source, revision = model, None
        return Engine.load(source, self.needed("pack"), device, dtype, revision=revision)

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

    def stage(self, name: str, inputs: Any, work: Callable[[Path], None]) -> Path:
        """Run `work` on the stage's folder, unless it has already finished with these inputs.

        `work` may find files there from a try that was cut short. An earlier stage's folder name
        stands for all of that stage's inputs.
        """
        folder = self.folder / "stages" / f"{name}-{digest(inputs)}"
        if (folder / "done.json").is_file():
            logger.info("%s: unchanged", name)
        else:
            self._save()
            started = time.monotonic()
            folder.mkdir(parents=True, exist_ok=True)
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
