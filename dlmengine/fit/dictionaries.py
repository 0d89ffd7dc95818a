"""The SAE stage: train one for each layer or take the user's, and measure on held-out text."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.fit.memory import Budget, buffer_batches
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import noised_states, tokenized, without_sinks
from dlmengine.fit.statistics import Moments
from dlmengine.io.files import reading, replacing
from dlmengine.io.progress import progress
from dlmengine.sae import SAE, load_sae
from dlmengine.sae.model import FILE_NAME
from dlmengine.sae.sinks import ordinary_tokens
from dlmengine.sae.train import Trainer, Training

CHECKPOINT = "checkpoint.pt"
SECONDS_BETWEEN_CHECKPOINTS = 60
LEAST_EXPLAINED = 0.4

logger = logging.getLogger(__name__)


def train_saes(
    engine: Engine, texts: Sequence[str], layers: list[int], settings: FitSettings, folder: Path
) -> None:
    """Train as many layers at once as memory allows. No SAE depends on which it trains beside."""
    spec, path = engine.model.spec, folder / CHECKPOINT
    together = Budget(settings, spec, layers, engine.device, engine.dtype).together()
    batches = buffer_batches(settings, spec.width, layers)
    while waiting := [n for n in layers if not (folder / f"layer_{n}" / FILE_NAME).exists()]:
        with reading(path):
            saved = torch.load(path, "cpu", weights_only=True) if path.exists() else {}
        begun = [layer for layer in waiting if layer in saved]
        # The deepest go together, since a group runs the model as far as its last layer.
        group = (begun or waiting)[-together:]
        if group != layers:
            logger.info("saes: training layers %s now, as memory allows", group)
        _train(engine, texts, group, batches, settings, folder, saved if begun else {})
    path.unlink(missing_ok=True)


def _train(
    engine: Engine,
    texts: Sequence[str],
    layers: list[int],
    batches: int,
    settings: FitSettings,
    folder: Path,
    saved: dict[Any, Any],
) -> None:
    """Each buffer has a seed of its own, so a resumed run ends as an unbroken one does."""
    steps, batch = settings.sae_steps, settings.sae_batch
    precision = torch.bfloat16 if engine.dtype == torch.bfloat16 else torch.float32
    plan = Training(
        settings.features, settings.k, steps, settings.learning_rate, settings.dead_after, precision
    )
    per_buffer = batches * settings.reuse
    start, saved_at = saved.get("step", 0), time.monotonic()
    if start:
        logger.info("saes: resuming at step %d", start)
    trainers: dict[int, Trainer] = {}
    with progress("Training SAEs", steps, "steps", start, cycle=per_buffer) as advance:
        for first in range(start, steps, per_buffer):
            generator = torch.Generator().manual_seed(settings.seed + first)
            buffer = _fill(engine, texts, layers, batches * batch, settings, first, generator)
            for layer in layers if not trainers else ():
                trainers[layer] = Trainer(buffer[layer], plan, torch.Generator().manual_seed(layer))
                if start:
                    trainers[layer].restore(saved.pop(layer))
            picks = torch.cat(
                [
                    torch.randperm(batches * batch, generator=generator)
                    for _ in range(settings.reuse)
                ]
            )
            for pick in picks.split(batch)[: steps - first]:
                for layer, trainer in trainers.items():
                    # The buffer is short by its sinks, for which its first states stand in.
                    trainer.step(buffer[layer][pick % len(buffer[layer])])
                    trainer.zero_grad()  # gradients are as large as the SAE
                advance(1)
            del buffer
            is_due = time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS
            if is_due and first + per_buffer < steps:
                state = {layer: trainer.checkpoint() for layer, trainer in trainers.items()}
                with replacing(folder / CHECKPOINT) as draft:
                    torch.save({"step": first + per_buffer} | state, draft)
                saved_at = time.monotonic()
    for layer, trainer in trainers.items():
        trainer.finished(layer).save(folder / f"layer_{layer}")


def _fill(
    engine: Engine,
    texts: Sequence[str],
    layers: list[int],
    size: int,
    settings: FitSettings,
    first_step: int,
    generator: torch.Generator,
) -> dict[int, Tensor]:
    """`size` states at each layer, less that layer's sinks, from texts drawn at random."""
    rng = random.Random(settings.seed + first_step)
    framing = len(engine.codec.opening + engine.codec.closing)
    rows: list[Tensor] = []
    tokens = 0
    while tokens < size:
        rows += tokenized(engine, [rng.choice(texts)], settings.text_tokens)
        tokens += len(rows[-1]) - framing
    width = engine.model.spec.width
    buffer = {layer: torch.empty(tokens, width, device=engine.device) for layer in layers}
    filled = dict.fromkeys(layers, 0)
    for states in noised_states(engine, rows, None, layers, generator):
        for layer, x in states.by_layer.items():
            x = x[ordinary_tokens([x])]
            buffer[layer][filled[layer] : filled[layer] + len(x)] = x
            filled[layer] += len(x)
    return {layer: x[: filled[layer]] for layer, x in buffer.items()}


def given_saes(engine: Engine, sources: Sequence[str]) -> dict[int, SAE]:
    """Open each "SOURCE", or "LAYER=SOURCE" where the file does not say its layer."""
    spec, saes = engine.model.spec, {}
    for given in sources:
        number, equals, rest = given.partition("=")
        is_placed = bool(equals) and number.isdecimal()
        sae = load_sae(rest if is_placed else given)
        layer = int(number) if is_placed else sae.layer
        if layer is None:
            raise InputError(f"{given} does not say which layer it reads: write LAYER={given}.")
        if sae.width != spec.width or layer >= spec.depth:
            raise InputError(
                f"{given} is for layer {layer} at width {sae.width}, but this model has "
                f"{spec.depth} layers of width {spec.width}."
            )
        if layer in saes:
            raise InputError(f"Two SAEs were given for layer {layer}.")
        if sae.layer not in (None, layer):
            logger.warning(
                "%s reads the output of layer %d, by its files, and is put on layer %d as asked.",
                *(rest, sae.layer, layer),
            )
        saes[layer] = replace(sae, layer=layer)
    return dict(sorted(saes.items()))


def measure_saes(
    engine: Engine, saes: dict[int, SAE], texts: Sequence[str], settings: FitSettings
) -> dict[int, dict[str, float]]:
    """Explained variance, the share of features that never fire, and the states' spread."""
    moments = {layer: Moments() for layer in saes}
    errors = dict.fromkeys(saes, 0.0)
    fired = {n: torch.zeros(sae.features, dtype=torch.bool) for n, sae in saes.items()}
    rows = tokenized(engine, texts, settings.text_tokens)
    generator = torch.Generator().manual_seed(settings.seed)
    tokens = 0
    for states in noised_states(engine, rows, None, saes, generator):
        tokens += len(states.text)
        for layer, x in without_sinks(states).by_layer.items():
            h = saes[layer].encode(x)
            errors[layer] += float((saes[layer].decode(h, x) - x).square().sum())
            fired[layer] |= (h > 0).any(0).cpu()
            del h  # before the next layer's is made
            moments[layer] += Moments.of(x)
    if sinks := tokens - moments[min(saes)].count:
        logger.info("Attention sinks are left out: %d of %d held-out tokens", sinks, tokens)
    return {
        layer: {
            "explained_variance": 1 - errors[layer] / float(m.squares.sum()),
            "dead_features": 1 - float(fired[layer].float().mean()),
            "spread": float(m.variance.sum().sqrt()),
            "tokens": m.count,
        }
        for layer, m in moments.items()
    }


def report_quality(quality: dict[str, dict[str, float]]) -> None:
    for layer, figures in quality.items():
        explained = figures["explained_variance"]
        logger.info(
            "Layer %s: the SAE explains %.0f%% of the variance, and %.0f%% of its features never "
            "fire, on %d held-out tokens",
            *(layer, 100 * explained, 100 * figures["dead_features"], figures["tokens"]),
        )
        if explained < LEAST_EXPLAINED:
            logger.warning(
                "The SAE at layer %s explains little of the states there. Is it for another layer "
                "or model, or trained too briefly?",
                layer,
            )
