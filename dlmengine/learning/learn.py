"""A pack from a few sentences."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlmengine import __version__
from dlmengine.errors import InputError, NumericError
from dlmengine.io.progress import progress
from dlmengine.learning.shifts import States, directions, features
from dlmengine.learning.strength import choose_strength
from dlmengine.learning.texts import neutral, noised, sentences, tokenized
from dlmengine.loading.saes import Saes, saes_by_layer
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.sae import SAE
from dlmengine.sae.sinks import ordinary_tokens
from dlmengine.steering import Pack
from dlmengine.steering.records import Attribute, Pole

logger = logging.getLogger(__name__)

RATES = (0.0, 0.25, 0.5)  # of hidden tokens: generation sees them all
FEW_EXAMPLES = 4


@torch.no_grad()
def learn(
    engine: EngineProtocol,
    pole: str | None,
    examples: Any,
    against: Any,
    sae: Saes | None = None,
    *,
    instruction: str | None = None,
    method: str | None = None,
) -> Pack:
    """The pack is scaled so that the recommended strength is 1."""
    check_name(pole)
    assert pole is not None
    if instruction is not None or method not in (None, "difference"):
        raise InputError("learn takes the difference of the means of sentences.")
    wanted, others = contrasted(examples, against)
    if engine.codec.tokenizer is None:
        raise InputError("learn reads text, and this checkpoint has no tokenizer.")
    saes = None if sae is None else saes_by_layer(sae, engine.model.spec)
    pack = _unscaled(engine, pole, wanted, others, saes)
    strength = choose_strength(engine, pack)
    warnings = []
    if len(wanted) < FEW_EXAMPLES:
        warnings.append("from so few sentences it may copy their words: five to ten work better")
    if strength.repeats:
        warnings.append("its text repeats itself even when weakened: try more varied sentences")
    for warning in warnings:
        logger.warning("%s: %s.", pole, warning)

    made = {
        "by": f"dlmengine {__version__} learn",
        "pole": pole,
        "examples": len(wanted),
        "against": len(others) or None,
        "kl": round(strength.kl, 3),
    }
    delta = {n: strength.factor * shifts for n, shifts in pack.attributes[pole].delta.items()}
    attribute = Attribute([Pole(name=pole, warnings=warnings)], delta)
    return replace(pack, attributes={pole: attribute}, model=engine.identity, made=[made])


def check_name(pole: object) -> None:
    if not isinstance(pole, str) or not pole or pole != pole.strip() or not pole.isprintable():
        raise InputError(f"A pole's name is text, with no space at either end, not {pole!r:.80}.")
    if set(pole) & set(",;="):
        raise InputError(f"--steer could not name {pole!r:.80}: leave out commas, ; and =.")


def contrasted(examples: object, against: object) -> tuple[list[str], list[str]]:
    """The second is empty if the neutral sentences are to stand in."""
    wanted = sentences("examples", examples)
    others = [] if against is None else sentences("against", against)
    if set(wanted) == set(others):
        raise InputError("examples and against are the same sentences, so nothing parts them.")
    return wanted, others


def _unscaled(
    engine: EngineProtocol,
    pole: str,
    wanted: list[str],
    others: list[str],
    saes: dict[int, SAE] | None,
) -> Pack:
    model, parts = (
        engine.model,
        [neutral(engine), tokenized(engine, wanted), tokenized(engine, others)],
    )
    first, last = (int(share * model.spec.depth) for share in engine.recipe.learned_depths)
    layers = list(saes or range(first, last + 1))
    with progress("Reading", sum(map(len, parts)), "sentences") as advance:
        plain = list(_states(engine, parts[0], layers, advance))
        examples = _states(engine, parts[1], layers, advance)
        against = _states(engine, parts[2], layers, advance) if others else plain
        if not saes:
            return Pack.from_vectors({pole: directions(examples, against, plain)})
        placed = {n: sae.to(model.device) for n, sae in saes.items()}
        return Pack.from_features(saes, {pole: features(examples, against, placed)})


def _states(
    engine: EngineProtocol,
    rows: Sequence[Tensor],
    layers: Sequence[int],
    advance: Callable[[int], None],
) -> Iterator[States]:
    """Of the texts' own tokens, hidden or not, but for attention sinks."""
    rates, shown = RATES[:1] if engine.model.spec.noise == "none" else RATES, 0
    for run, own, _ in noised(engine, rows, rates):
        states = {n: x[own].float() for n, x in engine.model.states(run, layers).items()}
        if not all(x.isfinite().all() for x in states.values()):
            raise NumericError(f"The model's states are not finite in {engine.model.dtype}.")
        kept = ordinary_tokens(states.values())
        advance((shown + len(own)) // len(rates) - shown // len(rates))
        shown += len(own)
        yield {n: x[kept] for n, x in states.items()}
