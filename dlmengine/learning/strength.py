"""How hard a learned pole should push, found with no judge."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.io.progress import progress
from dlmengine.judges.text import distinct_bigrams
from dlmengine.layers.passes import Tokens
from dlmengine.learning.texts import NEUTRAL, neutral, noised
from dlmengine.runtime import Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack, Steering
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

SENTENCES, HIDDEN = 12, 0.4
MOST_SEARCHES, TOLERANCE, LONGEST_STRIDE = 8, 0.05, 4.0

SAMPLES, LENGTH = 6, 28
LEAST_DISTINCT = 0.88  # of the unsteered samples' distinct bigrams
RETREAT, MOST_RETREATS = 0.85, 3


class Strength(NamedTuple):
    factor: float
    kl: float
    repeats: bool  # whether the samples still repeat themselves at it


def choose_strength(engine: EngineProtocol, pack: Pack) -> Strength:
    """The strength that causes the recipe's KL, less whatever it takes to stop the text looping."""
    kl_at = _kl_meter(engine, pack)
    factor = 3 / len(pack.layers)
    for _ in range(MOST_SEARCHES):
        ratio = engine.recipe.learned_kl / max(kl_at(factor), 1e-12)
        if abs(math.log(ratio)) < TOLERANCE:
            break
        # KL grows with the square of a small edit, and somewhat faster after that.
        factor *= min(max(ratio**0.42, 1 / LONGEST_STRIDE), LONGEST_STRIDE)

    plain, repeats = None, False
    for retreat in range(MOST_RETREATS + 1):
        factor *= RETREAT if retreat else 1
        distinct = _distinct(engine, pack, factor)
        if plain is None and distinct < LEAST_DISTINCT:  # above that, no baseline can matter
            plain = _distinct(engine, pack, 0)
        if not (repeats := distinct < LEAST_DISTINCT * (plain or 0)):
            break
    return Strength(factor, kl_at(factor), repeats)


def _kl_meter(engine: EngineProtocol, pack: Pack) -> Callable[[float], float]:
    """The mean KL of the steered predictions from the plain ones, by strength."""
    model, steering = engine.model, Steering(pack).to(engine.model.device)
    batches = list(noised(engine, neutral(engine)[:SENTENCES], [HIDDEN]))

    def edit(x: Tensor, layer: int, tokens: Tokens) -> None:
        steering(x, layer)

    def log_probabilities(strength: float) -> Tensor:
        steering.update({pack.poles[0]: strength})
        features = [
            model(run._replace(taps=[edit]))[hidden.roll(-model.spec.shift, 1)]
            for run, _, hidden in batches
        ]
        logits = model.head(torch.cat(features)).float()
        logits[:, list(model.spec.barred_ids)] = -1e9
        return logits.log_softmax(1)

    plain = log_probabilities(0)

    def kl_at(strength: float) -> float:
        steered = log_probabilities(strength)
        # An edit that overflows is far too strong.
        return float((steered.exp() * (steered - plain)).sum(1).mean().nan_to_num(1e9))

    return kl_at


def _distinct(engine: EngineProtocol, pack: Pack, strength: float) -> float:
    options = engine.options(
        {pack.poles[0]: strength}, seed=0, pack=pack, keywords={"length": LENGTH}
    )
    prompts = [t if options.sampling.chat else " ".join(t.split()[:2]) for t in NEUTRAL[-SAMPLES:]]
    tasks = [make_task(options, Request(prompt), i) for i, prompt in enumerate(prompts)]
    rows, scores = list(map(Row, tasks)), list[float]()
    passes = sum(row.policy.expected_passes for row in rows)
    with progress("Checking for repetition", passes, "passes") as advance:
        for ran in engine.runner.run(pack, rows, engine.runner.limits_for(tasks)):
            advance(len(ran))
            for row in ran:
                row.check()
            scores += [distinct_bigrams(r.sample().completion or "") for r in ran if r.is_done]
    return fmean(scores)
