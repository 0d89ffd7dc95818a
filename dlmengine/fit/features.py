"""The selection stage: which features tell an attribute's poles apart, and the pack they make."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.fit.baselines import directions
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import noised_states, text_means, tokenized, without_sinks
from dlmengine.fit.statistics import Moments, cohens_d, significant_features
from dlmengine.fit.words import promotes_any
from dlmengine.io.progress import progress
from dlmengine.layers.linear import Linear
from dlmengine.sae import SAE
from dlmengine.sae.model import normalize
from dlmengine.steering.pack import BASELINES, Pack
from dlmengine.steering.records import Gate, Pole

MASK_RATES = (0.3, 0.5, 0.7)

logger = logging.getLogger(__name__)

# One attribute's figures, as "{layer}.{name}": `delta` and `cohens_d` [F], `cohens_d_by_rate`
# [rates, F], `significant` (ids by falling |d|), and each baseline's vector [d].
Contrast = dict[str, Tensor]


def contrast(
    engine: Engine,
    saes: dict[int, SAE],
    texts: Mapping[str, Sequence[str]],
    settings: FitSettings,
    scratch: Path,
) -> Contrast:
    """Compare two poles' equally many texts, by ReLU activations at three mask rates."""
    count, width = len(next(iter(texts.values()))), engine.model.spec.width
    encoders = {n: Linear(sae.w_enc, sae.b_enc, tuned=True) for n, sae in saes.items()}
    moments = {n: [[Moments() for _ in MASK_RATES] for _ in texts] for n in saes}
    pooled = {n: torch.zeros(2, count, width) for n in saes}
    generator = torch.Generator().manual_seed(settings.seed)
    title = f"Comparing {' with '.join(texts)}"
    with (
        ExitStack() as files,
        progress(title, 2 * count * len(MASK_RATES), "texts") as advance,
    ):
        # On disk: at the paper's sizes, every text's mean of every feature is gigabytes.
        means = {
            n: np.memmap(
                files.enter_context(tempfile.TemporaryFile(dir=scratch)),
                np.float32,
                "w+",
                shape=(2, count, sae.features),
            )
            for n, sae in saes.items()
        }
        for side, part in enumerate(texts.values()):
            rows = tokenized(engine, part, settings.text_tokens)
            for level, rate in enumerate(MASK_RATES):
                for states in map(
                    without_sinks, noised_states(engine, rows, rate, saes, generator)
                ):
                    for n, x in states.by_layer.items():
                        h = encoders[n](normalize(x, saes[n].normalization)[0]).relu_()
                        moments[n][side][level] += Moments.of(h)
                        which, mean = (t.cpu() for t in text_means(states.text, h))
                        means[n][side, which.numpy()] += mean.numpy()
                        pooled[n][side, which] += text_means(states.text, x)[1].cpu()
                    advance(len(which))

        found: Contrast = {}
        for n, (first, second) in moments.items():
            totals = sum(first, Moments()), sum(second, Moments())
            d = cohens_d(*totals)
            found[f"{n}.delta"] = (totals[0].mean - totals[1].mean).float()  # Eq. 17
            found[f"{n}.cohens_d"] = d.float()
            found[f"{n}.cohens_d_by_rate"] = torch.stack(list(map(cohens_d, first, second))).float()
            ids = significant_features(d, *means[n])
            if settings.avoid_words and len(ids):
                avoided = promotes_any(engine, saes[n].w_dec[ids], settings.avoid_words)
                logger.info("Layer %d: %d features promote an avoided word", n, avoided.sum())
                ids = ids[~avoided]
            found[f"{n}.significant"] = ids
            for kind, vector in directions(*pooled[n].numpy()).items():
                found[f"{n}.{kind}"] = torch.from_numpy(vector).float()
    return found


def strongest(found: Contrast, layer: int, per_pole: int) -> list[int]:
    ids = found[f"{layer}.significant"]
    is_first = found[f"{layer}.cohens_d"][ids] > 0
    return ids[is_first][:per_pole].tolist() + ids[~is_first][:per_pole].tolist()


def assemble(
    saes: dict[int, SAE],
    contrasts: Mapping[str, Contrast],
    poles: Mapping[str, Sequence[str]],
    per_pole: int,
    gate: Gate,
) -> Pack:
    """A pack of each attribute's strongest features and its baselines, not yet calibrated."""
    shifts = {
        name: {
            n: {j: float(found[f"{n}.delta"][j]) for j in strongest(found, n, per_pole)}
            for n in saes
        }
        for name, found in contrasts.items()
    }
    for name, by_layer in shifts.items():
        if not any(by_layer.values()):
            raise InputError(
                f"No feature tells {' from '.join(poles[name])} at p < 0.01. Try more texts, or "
                "other layers."
            )
    pack = Pack.from_features(saes, shifts, gate)
    attributes = {}
    for name, attribute in pack.attributes.items():
        found = contrasts[name]
        attributes[name] = replace(
            attribute,
            poles=[Pole(name=pole) for pole in poles[name]],
            cohens_d={
                n: found[f"{n}.cohens_d"][[j for _, j in pack.layers[n].features]] * (delta != 0)
                for n, delta in attribute.delta.items()
            },
            vectors={kind: {n: found[f"{n}.{kind}"] for n in pack.layers} for kind in BASELINES},
        )
    return replace(pack, attributes=attributes)
