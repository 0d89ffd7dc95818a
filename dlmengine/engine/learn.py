"""A pack from a few sentences: what their states have that other sentences' lack."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine import __version__
from dlmengine.engine.core import Core
from dlmengine.engine.learn_neutral import NEUTRAL
from dlmengine.engine.learn_strength import choose_strength
from dlmengine.engine.learn_texts import noised, sentences, tokenized
from dlmengine.engine.saes import Saes, saes_by_layer
from dlmengine.errors import InputError, NumericError
from dlmengine.progress import progress
from dlmengine.sae import SAE
from dlmengine.sae.sinks import ordinary_tokens
from dlmengine.steering import Pack
from dlmengine.steering.records import Pole

logger = logging.getLogger(__name__)

RATES = (0.0, 0.25, 0.5)  # of hidden tokens: generation sees them all
FEW_EXAMPLES = 4
FEATURES_PER_LAYER = 50


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


@torch.no_grad()
def learn(
    core: Core, pole: str, examples: Iterable[str], against: Iterable[str] | None, sae: Saes | None
) -> Pack:
    """The pack is scaled so that the recommended strength is 1."""
    check_name(pole)
    wanted, others = contrasted(examples, against)
    if core.codec.tokenizer is None:
        raise InputError("learn reads text, and this checkpoint has no tokenizer.")
    rows = [tokenized(core, texts) for texts in (wanted, others)]
    saes = {} if sae is None else saes_by_layer(sae, core.model.spec)
    layers = list(saes) or layers_of(core)
    placed = {n: each.to(core.model.device) for n, each in saes.items()}
    with progress("Reading", len(wanted) + len(others), "sentences") as advance:
        first, second = (_moments(core, part, layers, placed, advance) for part in rows)

    def pack_at(scale: float) -> Pack:
        shifts = {n: scale * (first[n].mean - second[n].mean) for n in layers}
        if not saes:
            return Pack.from_vectors({pole: shifts})
        chosen = {n: _telling(first[n], second[n]) for n in layers}
        return Pack.from_features(
            saes, {pole: {n: {j: float(shifts[n][j]) for j in chosen[n]} for n in layers}}
        )

    strength = choose_strength(core, pack_at(1))
    warnings = []
    if len(wanted) < FEW_EXAMPLES:
        warnings.append("from so few sentences it may copy their words: five to ten work better")
    if strength.repeats:
        warnings.append("its text repeats itself even when weakened: try more varied sentences")
    for warning in warnings:
        logger.warning("%s: %s.", pole, warning)

    pack = pack_at(strength.factor)
    made = {
        "by": f"dlmengine {__version__} learn",
        "pole": pole,
        "examples": len(wanted),
        "against": None if against is None else len(others),
        "kl": round(strength.kl, 3),
    }
    attribute = replace(pack.attributes[pole], poles=[Pole(name=pole, warnings=warnings)])
    return replace(pack, attributes={pole: attribute}, model=core.identity, made=[made])


def check_name(pole: object) -> None:
    if not isinstance(pole, str) or not pole or pole != pole.strip() or not pole.isprintable():
        raise InputError(f"A pole's name is text, with no space at either end, not {pole!r:.80}.")
    if set(pole) & set(",;="):
        raise InputError(f"--steer could not name {pole!r:.80}: leave out commas, ; and =.")


def contrasted(examples: object, against: object) -> tuple[list[str], list[str]]:
    wanted = sentences("examples", examples)
    others = list(NEUTRAL) if against is None else sentences("against", against)
    if set(wanted) == set(others):
        raise InputError("examples and against are the same sentences, so nothing parts them.")
    return wanted, others


def layers_of(core: Core) -> list[int]:
    """The recipe's, moved to the same share of the depth in a larger or smaller model."""
    ratio = core.model.spec.depth / core.recipe.spec.depth
    return sorted({int(layer * ratio) for layer in core.recipe.fit["layers"]})


def _moments(
    core: Core,
    rows: Sequence[Tensor],
    layers: Sequence[int],
    saes: Mapping[int, SAE],
    advance: Callable[[int], None],
) -> dict[int, Moments]:
    """Over all tokens: of the states or, given SAEs, of their features' ReLU activations."""
    rates = RATES[:1] if core.model.spec.noise == "none" else RATES
    sums: dict[int, Tensor] = {}
    count = shown = 0
    for run, own, _ in noised(core, rows, rates):
        states = {n: x[own].float() for n, x in core.model.states(run, layers).items()}
        if not all(x.isfinite().all() for x in states.values()):
            raise NumericError(f"The model's states are not finite in {core.model.dtype}.")
        kept = ordinary_tokens(states.values())
        for n, x in states.items():
            values = (saes[n].scores(x[kept]).relu() if saes else x[kept]).double()
            sums[n] = torch.stack([values.sum(0), values.square().sum(0)]).cpu() + sums.get(n, 0)
        advance((shown + len(own)) // len(rates) - shown // len(rates))
        count, shown = count + int(kept.sum()), shown + len(own)
    return {n: Moments(a / count, b / count - (a / count) ** 2) for n, (a, b) in sums.items()}


def _telling(first: Moments, second: Moments) -> list[int]:
    """The features with the largest Cohen's d."""
    spread = ((first.variance + second.variance) / 2).clamp(min=1e-12).sqrt()
    sizes, ids = ((first.mean - second.mean).abs() / spread).sort(descending=True, stable=True)
    return list(ids[sizes > 0][:FEATURES_PER_LAYER].tolist())
