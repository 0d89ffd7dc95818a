"""The SAE stage: train one for each layer or take the user's, and measure on held-out text."""

import logging
import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.files import reading, replacing
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import noised_states, tokenized
from dlmengine.fit.statistics import Moments
from dlmengine.progress import progress
from dlmengine.sae import SAE, load_sae
from dlmengine.sae.train import Trainer, Training

# States are shuffled within a buffer, since one text's tokens are much alike.
BUFFER_BATCHES = 64
BUFFER_BYTES = 1 << 30
SECONDS_BETWEEN_CHECKPOINTS = 60
LEAST_EXPLAINED = 0.4

logger = logging.getLogger(__name__)


def train_saes(
    engine: Engine, texts: Sequence[str], layers: list[int], settings: FitSettings, folder: Path
) -> None:
    """Each buffer has a seed of its own, so a resumed run ends as an unbroken one does."""
    steps, batch = settings.sae_steps, settings.sae_batch
    precision = torch.bfloat16 if engine.dtype == torch.bfloat16 else torch.float32
    plan = Training(
        settings.features, settings.k, steps, settings.learning_rate, settings.dead_after, precision
    )
    fitting = BUFFER_BYTES // (4 * engine.core.model.spec.width * len(layers) * batch)
    batches = max(min(BUFFER_BATCHES, fitting, steps // settings.reuse), 1)
    per_buffer = batches * settings.reuse

    path = folder / "checkpoint.pt"
    with reading(path):
        saved = torch.load(path, "cpu", weights_only=True) if path.exists() else {}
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
                    trainer.step(buffer[layer][pick])
                advance(1)
            del buffer
            is_due = time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS
            if is_due and first + per_buffer < steps:
                state = {layer: trainer.checkpoint() for layer, trainer in trainers.items()}
                with replacing(path) as draft:
                    torch.save({"step": first + per_buffer} | state, draft)
                saved_at = time.monotonic()
    for layer, trainer in trainers.items():
        trainer.finished(layer).save(folder / f"layer_{layer}")
    path.unlink(missing_ok=True)


def _fill(
    engine: Engine,
    texts: Sequence[str],
    layers: list[int],
    size: int,
    settings: FitSettings,
    first_step: int,
    generator: torch.Generator,
) -> dict[int, Tensor]:
    """`size` states at each layer, from texts drawn at random."""
    rng = random.Random(settings.seed + first_step)
    framing = len(engine.core.codec.opening + engine.core.codec.closing)
    rows: list[Tensor] = []
    tokens = 0
    while tokens < size:
        rows += tokenized(engine, [rng.choice(texts)], settings.text_tokens)
        tokens += len(rows[-1]) - framing
    width = engine.core.model.spec.width
    buffer = {layer: torch.empty(tokens, width, device=engine.device) for layer in layers}
    filled = 0
    for states in noised_states(engine, rows, None, layers, generator):
        for layer, x in states.by_layer.items():
            buffer[layer][filled : filled + len(x)] = x
        filled += len(states.text)
    return buffer


def given_saes(engine: Engine, sources: Sequence[str]) -> dict[int, SAE]:
    """Open each "SOURCE", or "LAYER=SOURCE" where the file does not say its layer."""
    spec, saes = engine.core.model.spec, {}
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
        saes[layer] = sae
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
    for states in noised_states(engine, rows, None, saes, generator):
        for layer, x in states.by_layer.items():
            h = saes[layer].encode(x)
            errors[layer] += float((saes[layer].decode(h, x) - x).square().sum())
            fired[layer] |= (h > 0).any(0).cpu()
            moments[layer] += Moments.of(x)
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
