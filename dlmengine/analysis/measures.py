"""The measures that need the model. Each is saved as RUN/measures/NAME.json, for the report.

They are kept out of the fit's list of stages, where redoing one would drop all that follow it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dlmengine.analysis.ablation import Cut, ablate, layer_windows
from dlmengine.analysis.lens import logit_lens
from dlmengine.engine import Engine
from dlmengine.errors import unknown
from dlmengine.fit.dynamics import Trajectory, trajectories_in_batches
from dlmengine.fit.probing import accuracy_by_layer
from dlmengine.fit.run import Run
from dlmengine.fit.words import promoted_words
from dlmengine.io.files import PathLike, write_json
from dlmengine.io.log import locked
from dlmengine.io.migrations import newest_format, read_stored
from dlmengine.io.progress import progress
from dlmengine.judges.models import Scorer
from dlmengine.limits import whole_number
from dlmengine.samplers.random import row_seed
from dlmengine.steering import Pack
from dlmengine.sweep.run import sweep_settings
from dlmengine.sweep.trials import Evaluator
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

SAMPLES = 20
FEATURES_READ = 3  # for each pole and layer, as in Table 4
LENS_SNAPSHOTS = 8
PROBED_TEXTS_PER_SAMPLE = 5
FEATURE_COUNTS = (1, 5, 50)  # beside the run's own
# The fit's stages take the seeds before these.
LENS_SEED, ABLATION_SEED = 4, 5

logger = logging.getLogger(__name__)


def measure(
    folder: PathLike,
    names: Sequence[str] = ("all",),
    samples: int = SAMPLES,
    model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    **loading: Any,
) -> None:
    """Take the named measures of a finished run, unless it has them at this size already."""
    for name in names:
        if name not in (*MEASURES, "all"):
            raise unknown("measure", name, [*MEASURES, "all"])
    samples = whole_number("The number of samples", samples, 2, 100_000)
    run = Run.open(folder)
    with locked(run.folder):
        after, engine = run.needed("calibration").name, None
        for name, work in MEASURES.items():
            if name not in names and "all" not in names:
                continue
            if (earlier := saved(run, name)) and earlier["samples"] == samples:
                logger.info("%s: unchanged", name)
                continue
            engine = engine or run.load_engine(model, device, dtype, **loading)
            assert engine.pack is not None
            if name == "lens" and name not in names and not engine.model.spec.has_mask:
                logger.info("lens: left out, as this model has no mask token")
                continue
            result = work(run, engine, engine.pack, samples)
            record = {
                "format": newest_format("measure"),
                "after": after,
                "samples": samples,
                "result": result,
            }
            write_json(_path(run, name), record)
            logger.info("%s: done", name)


def saved(run: Run, name: str) -> dict[str, Any] | None:
    """A measure's `samples` and `result`, unless a later fit has changed what it measured."""
    path, calibration = _path(run, name), run.result("calibration")
    if calibration is None or not path.is_file():
        return None
    record = read_stored(path, "measure")
    return record if record["after"] == calibration.name else None


def _path(run: Run, name: str) -> Path:
    return run.folder / "measures" / f"{name}.json"


def _words(run: Run, engine: Engine, pack: Pack, samples: int) -> list[dict[str, Any]]:
    found, rows = [], []
    for attribute in pack.attributes.values():
        for sign, pole in zip((1, -1), attribute.poles, strict=True):
            for layer, d in attribute.cohens_d.items():
                order, at = (sign * d).argsort(descending=True)[:FEATURES_READ], pack.layers[layer]
                for i in order[sign * d[order] > 0].tolist():
                    feature = {"layer": layer, "feature": at.features[i][1], "d": float(d[i])}
                    found.append({"pole": pole.name, **feature})
                    rows.append(at.w_dec[i])
    promoted = promoted_words(engine, torch.stack(rows))
    return [feature | {"words": words} for feature, words in zip(found, promoted, strict=True)]


def _lens(run: Run, engine: Engine, pack: Pack, samples: int) -> list[list[float | None]]:
    settings, prompts = run.settings, run.settings.prompts
    options = engine.options(seed=row_seed(settings.seed, LENS_SEED), keywords=settings.sampling)
    tasks = [make_task(options, Request(prompts[i % len(prompts)]), i) for i in range(samples)]

    def generated() -> Iterator[Trajectory]:
        with progress("Reading each layer", samples, "samples") as advance:
            for _, found in trajectories_in_batches(engine, options, tasks, LENS_SNAPSHOTS + 1):
                for one in found:
                    yield one
                    advance(1)

    agreement = logit_lens(engine, generated())[:, :-1]  # the finished text has no masks
    return [[None if np.isnan(share) else share for share in row] for row in agreement.tolist()]


def _probes(run: Run, engine: Engine, pack: Pack, samples: int) -> dict[str, list[float]]:
    count = PROBED_TEXTS_PER_SAMPLE * samples
    return {
        name: accuracy_by_layer(
            engine, {pole: part[:count] for pole, part in texts.fitting.items()}, run.settings
        )
        for name, texts in run.corpus().attributes.items()
    }


def _ablations(run: Run, engine: Engine, pack: Pack, samples: int) -> list[dict[str, Any]]:
    """One calibrated pole of each attribute: the sweep's, where there is a choice."""
    settings, preferred = run.settings, sweep_settings(engine, pack, {}).targets
    strengths = {}
    for attribute in pack.attributes.values():
        if calibrated := [pole for pole in attribute.poles if pole.calibration]:
            pole = max(calibrated, key=lambda pole: pole.name in preferred)
            strengths[pole.name] = pole.calibration["uniform"].recommended

    layers, own = sorted(pack.layers), settings.features_per_pole
    cuts: list[Cut] = [(window, own) for window in layer_windows(layers)]
    cuts += [(layers, count) for count in FEATURE_COUNTS if count != own]
    log = _path(run, "ablations").with_suffix(".jsonl")
    log.parent.mkdir(exist_ok=True)
    scorer, seed = Scorer(pack.attributes, engine.device), row_seed(settings.seed, ABLATION_SEED)
    evaluator = Evaluator(engine, scorer, log, settings.prompts, settings.sampling, seed)
    return [row.model_dump() for row in ablate(run, evaluator, strengths, cuts, samples)]


MEASURES: dict[str, Callable[[Run, Engine, Pack, int], Any]] = {
    "words": _words,
    "lens": _lens,
    "probes": _probes,
    "ablations": _ablations,
}
