"""The stages of `dlmengine fit`, in order."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import dlmengine
from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.fit import dictionaries, estimate, probing
from dlmengine.fit.calibration import calibrate
from dlmengine.fit.corpus import AttributeTexts, content_hash, read_corpus
from dlmengine.fit.dynamics import measure_dynamics
from dlmengine.fit.features import Contrast, assemble, contrast
from dlmengine.fit.memory import Budget
from dlmengine.fit.run import Run
from dlmengine.fit.sensitivity import PairedRuns, measure_sensitivity
from dlmengine.fit.settings import FitSettings, default_layers, likely_layers
from dlmengine.io.files import read_json, read_tensors, write_json, write_tensors
from dlmengine.io.hashing import digest
from dlmengine.io.log import locked
from dlmengine.judges.models import EMBEDDER, Embedder, Judge, Scorer, train_head
from dlmengine.sae import SAE, load_sae
from dlmengine.samplers.random import row_seed
from dlmengine.steering import Pack
from dlmengine.steering.records import JudgeSpec, Pole
from dlmengine.sweep.trials import Evaluator
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

logger = logging.getLogger(__name__)

TRAINING = ("features", "k", "sae_steps", "sae_batch", "learning_rate", "dead_after", "reuse")
GENERATING = ("sampling", "prompts", "seed")
WITH_SINKS = "counted attention sinks, if this model has any"


def fit(engine: Engine, settings: FitSettings, out: Path) -> Pack:
    """Write out/pack.safetensors, redoing only the stages whose inputs have changed."""
    if engine.tokenizer is None:
        raise InputError("Fitting reads text, and this checkpoint has no tokenizer.")
    options = engine.options(keywords=settings.sampling)
    for prompt in settings.prompts:
        make_task(options, Request(prompt), 0)
    given = dictionaries.given_saes(engine, settings.saes)
    spec = engine.model.spec
    layers = list(given) or likely_layers(engine.recipe, spec, settings)
    Budget(settings, spec, layers, engine.device, engine.dtype).check()

    with locked(out):
        run = Run.start(out, engine, settings)
        _corpus_stage(run, engine)
        _announce(run, engine, layers)
        judges = _judge_stages(run, engine)
        saes = _sae_stages(run, engine, given)
        contrasts = {name: _feature_stage(run, engine, saes, name) for name in settings.attributes}
        poles = {name: attribute.poles for name, attribute in settings.attributes.items()}
        pack = assemble(saes, contrasts, poles, settings.features_per_pole, settings.gate)
        del saes  # generation needs their room
        judged = {name: replace(a, **judges[name]) for name, a in pack.attributes.items()}
        pack = replace(pack, attributes=judged, model=engine.identity, name=str(run.pack_path))

        scorer = Scorer(pack.attributes, engine.device)
        pack = _dynamics_stage(run, engine, pack, scorer)
        pack = _calibration_stage(run, engine, pack, scorer)
        if settings.sensitivity:
            pack = _sensitivity_stages(run, engine, pack, scorer)
        pack = replace(pack, made=[_provenance(run)])
        # A stage like the others, so that a refit loses no earlier pack.
        inputs = [pack.made, run.needed("calibration").name]
        run.stage("pack", inputs, lambda at: pack.save(at / run.pack_path.name), runs_model=False)
        pack.save(run.pack_path)
    return pack


def probe_stage(run: Run, engine: Engine) -> dict[str, list[float]]:
    """Each attribute's probing accuracy by layer."""

    def work(folder: Path) -> None:
        accuracy = {
            name: probing.accuracy_by_layer(engine, texts.fitting, run.settings)
            for name, texts in run.corpus().attributes.items()
        }
        write_json(folder / "accuracy.json", accuracy)

    folder = run.stage("probes", run.needed("corpus").name, work, WITH_SINKS)
    return read_json(folder / "accuracy.json")


def _corpus_stage(run: Run, engine: Engine) -> None:
    settings = run.settings
    inputs = settings.subset("encoding", "seed", "general_texts", "text_tokens", "texts_per_pole")
    inputs["general"] = [content_hash(source) for source in settings.general]
    inputs["attributes"] = [
        [name, a.model_dump(mode="json", exclude={"corpus", "confident"}), content_hash(a.corpus)]
        for name, a in settings.attributes.items()
    ]

    def work(folder: Path) -> None:
        write_json(folder / "texts.json", read_corpus(settings, engine.device).model_dump())

    is_limited = any(attribute.most_rows for attribute in settings.attributes.values())
    formerly = "took most_rows from the head of a file" if is_limited else None
    run.stage("corpus", inputs, work, formerly, runs_model=False)


def _announce(run: Run, engine: Engine, layers: list[int]) -> None:
    seconds, disk = estimate.forecast(engine, run.settings, run.corpus(), layers)
    duration = f"{seconds / 3600:.1f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minutes"
    logger.info("From the start, this takes roughly %s and %.1f GB of disk", duration, disk / 1e9)
    if run.result("quality") is None:
        estimate.check_disk(run.folder, disk)


def _judge_stages(run: Run, engine: Engine) -> dict[str, dict[str, Any]]:
    """Each attribute's `judge` and `judge_head`. Early, in case a model is missing."""
    found: dict[str, dict[str, Any]] = {}
    for name, texts in run.corpus().attributes.items():
        spec, head = run.settings.attributes[name].judge, None
        if spec is None:

            def work(folder: Path, texts: AttributeTexts = texts) -> None:
                parts = list(texts.judging.values())
                embeddings = Embedder(EMBEDDER, engine.device)([t for part in parts for t in part])
                head, accuracy = train_head(embeddings, [i for i, p in enumerate(parts) for _ in p])
                write_tensors(folder / "head.safetensors", {"head": head}, {"accuracy": accuracy})

            stage = run.stage_name("judge", name)
            folder = run.stage(stage, digest(texts.judging), work, runs_model=False)
            tensors, figures = read_tensors(folder / "head.safetensors")
            labels = {pole: pole for pole in texts.fitting}
            spec = JudgeSpec(model=EMBEDDER, labels=labels, classes=list(texts.judging))
            head = tensors["head"]
            logger.info("The judge of %s is %.0f%% accurate", name, 100 * figures["accuracy"])
        judge = Judge(spec, head, engine.device)
        judge.load()
        run.check_judges(judge.digests)
        found[name] = {"judge": spec, "judge_head": head}
    return found


def _sae_stages(run: Run, engine: Engine, given: dict[int, SAE]) -> dict[int, SAE]:
    settings, corpus = run.settings, run.needed("corpus").name
    saes = given
    if not given:
        if settings.layers == "auto":
            count = len(default_layers(engine.recipe, engine.model.spec))
            layers = probing.best_layers(list(probe_stage(run, engine).values()), count)
            logger.info("The probes chose layers %s", layers)
        else:
            layers = sorted(set(settings.layers))

        def train(folder: Path) -> None:
            dictionaries.train_saes(engine, run.corpus().training, layers, settings, folder)

        folder = run.stage("saes", [corpus, layers, settings.subset(*TRAINING)], train, WITH_SINKS)
        saes = {layer: load_sae(folder / f"layer_{layer}") for layer in layers}
    inputs = [corpus, {layer: sae.hash for layer, sae in saes.items()}]
    saes = {layer: sae.to(engine.device) for layer, sae in saes.items()}

    def measure(folder: Path) -> None:
        figures = dictionaries.measure_saes(engine, saes, run.corpus().held_out, settings)
        located = {
            n: f | {"location": given[n].location if given else None} for n, f in figures.items()
        }
        write_json(folder / "quality.json", located)

    folder = run.stage("quality", inputs, measure, WITH_SINKS)
    dictionaries.report_quality(read_json(folder / "quality.json"))
    return saes


def _feature_stage(run: Run, engine: Engine, saes: dict[int, SAE], name: str) -> Contrast:
    def work(folder: Path) -> None:
        texts = run.corpus().attributes[name].fitting
        found = contrast(engine, saes, texts, run.settings, folder)
        write_tensors(folder / "contrast.safetensors", found, {"attribute": name})

    inputs = [run.needed("quality").name, name, run.settings.avoid_words]
    run.stage(run.stage_name("features", name), inputs, work, WITH_SINKS)
    return run.contrast(name)


def _dynamics_stage(run: Run, engine: Engine, pack: Pack, scorer: Scorer) -> Pack:
    settings = run.settings
    inputs = settings.subset(*GENERATING, "features_per_pole", "dynamics_samples", "blocks")
    inputs["after"] = [run.needed(run.stage_name("features", a)).name for a in settings.attributes]
    inputs["confident"] = [attribute.confident for attribute in settings.attributes.values()]

    def work(folder: Path) -> None:
        curves, poles = measure_dynamics(engine, pack, settings, scorer.confidence)
        write_tensors(folder / "curves.safetensors", curves, poles)

    poles = read_tensors(run.stage("dynamics", inputs, work) / "curves.safetensors")[1]
    sampler = engine.options(keywords=settings.sampling).sampling.sampler
    return with_poles(pack, {pole: found | {"sampler": sampler} for pole, found in poles.items()})


def _calibration_stage(run: Run, engine: Engine, pack: Pack, scorer: Scorer) -> Pack:
    settings = run.settings
    inputs = settings.subset("gate", "measured_poles", "calibration_samples")
    inputs["after"] = run.needed("dynamics").name
    quality = read_json(run.needed("quality") / "quality.json")
    spread = sum(quality[str(layer)]["spread"] for layer in pack.layers)

    def work(folder: Path) -> None:
        seed = row_seed(settings.seed, 2)
        log = folder / "samples.jsonl"
        evaluator = Evaluator(engine, scorer, log, settings.prompts, settings.sampling, seed)
        poles = settings.measured_poles or pack.poles
        found = calibrate(evaluator, pack, poles, spread, settings.calibration_samples)
        write_json(folder / "poles.json", found)

    return with_poles(pack, read_json(run.stage("calibration", inputs, work) / "poles.json"))


def _sensitivity_stages(run: Run, engine: Engine, pack: Pack, scorer: Scorer) -> Pack:
    settings = run.settings
    paired = PairedRuns(
        engine, pack, settings.prompts, settings.sampling, row_seed(settings.seed, 3)
    )
    found = {}
    for name in settings.measured_poles or pack.poles:

        def work(folder: Path, name: str = name) -> None:
            attribute, side = pack.find(name)
            judge = scorer.judges[attribute]
            measured, warnings = measure_sensitivity(
                paired,
                name,
                lambda samples: judge([sample.text or "" for sample in samples])[name],
                pack.attributes[attribute].poles[side].calibration["uniform"].alpha_star,
                settings.blocks,
                settings.sensitivity_samples,
            )
            result = {"sensitivity": measured.model_dump(), "warnings": warnings}
            write_json(folder / "pole.json", result)

        inputs = [run.needed("calibration").name, name, settings.sensitivity_samples]
        stage = f"sensitivity{pack.poles.index(name) + 1}"
        found[name] = read_json(run.stage(stage, inputs, work) / "pole.json")
    return with_poles(pack, found)


def with_poles(pack: Pack, found: Mapping[str, Mapping[str, Any]]) -> Pack:
    """The pack with a stage's findings on each pole. Their warnings are said, and kept."""

    def updated(pole: Pole) -> Pole:
        new = {k: v for k, v in found.get(pole.name, {}).items() if k in Pole.model_fields}
        for warning in new.get("warnings", ()):
            logger.warning("%s: %s", pole.name, warning)
        new["warnings"] = pole.warnings + new.get("warnings", [])
        return Pole.model_validate(pole.model_dump() | new)

    attributes = {
        n: replace(a, poles=list(map(updated, a.poles))) for n, a in pack.attributes.items()
    }
    return replace(pack, attributes=attributes)


def _provenance(run: Run) -> dict[str, Any]:
    """How the pack was made. It is shared, so local files are known by their names alone."""
    settings = run.settings.model_dump(mode="json", exclude_none=True)

    def bare(source: str) -> str:
        return source if source.startswith("hf://") else Path(source).name

    for attribute in settings["attributes"].values():
        attribute["corpus"] = bare(attribute["corpus"])
    for listed in ("general", "saes"):
        settings[listed] = [bare(source) for source in settings[listed]]
    quality = read_json(run.needed("quality") / "quality.json")
    return {
        "dlmengine": dlmengine.__version__,
        "dtype": ", ".join(sorted(run.precisions)),
        "settings": settings,
        "explained_variance": {n: round(f["explained_variance"], 3) for n, f in quality.items()},
    }
