"""How hard a learned pole should push, found with no judge."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.engine.core import Core
from dlmengine.engine.learn_neutral import NEUTRAL
from dlmengine.engine.learn_texts import neutral, noised
from dlmengine.engine.requests import Request
from dlmengine.judges.text import distinct_bigrams
from dlmengine.layers.passes import Tokens
from dlmengine.progress import progress
from dlmengine.steering import Pack, Steering

SENTENCES, HIDDEN = 12, 0.4
MOST_SEARCHES, TOLERANCE, LONGEST_STRIDE = 8, 0.05, 4.0

SAMPLES, LENGTH = 6, 28
LEAST_DISTINCT = 0.88  # of the unsteered samples' distinct bigrams
RETREAT, MOST_RETREATS = 0.85, 3


class Strength(NamedTuple):
    factor: float
    kl: float
    repeats: bool  # whether the samples still repeat themselves at it


def choose_strength(core: Core, pack: Pack) -> Strength:
    """The strength that causes the recipe's KL, less whatever it takes to stop the text looping."""
    kl_at = _kl_meter(core, pack)
    factor = 3 / len(pack.layers)
    for _ in range(MOST_SEARCHES):
        ratio = core.recipe.learned_kl / max(kl_at(factor), 1e-12)
        if abs(math.log(ratio)) < TOLERANCE:
            break
        # KL grows with the square of a small edit, and somewhat faster after that.
        factor *= min(max(ratio**0.42, 1 / LONGEST_STRIDE), LONGEST_STRIDE)

    plain, repeats = None, False
    for retreat in range(MOST_RETREATS + 1):
        factor *= RETREAT if retreat else 1
        distinct = _distinct(core, pack, factor)
        if plain is None and distinct < LEAST_DISTINCT:  # above that, no baseline can matter
            plain = _distinct(core, pack, 0)
        if not (repeats := distinct < LEAST_DISTINCT * (plain or 0)):
            break
    return Strength(factor, kl_at(factor), repeats)


def _kl_meter(core: Core, pack: Pack) -> Callable[[float], float]:
    """The mean KL of the steered predictions from the plain ones, by strength."""
    model, steering = core.model, Steering(pack).to(core.model.device)
    batches = list(noised(core, neutral(core)[:SENTENCES], [HIDDEN]))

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


def _distinct(core: Core, pack: Pack, strength: float) -> float:
    call = core.call({pack.poles[0]: strength}, seed=0, pack=pack, keywords={"length": LENGTH})
    prompts = [t if call.sampling.chat else " ".join(t.split()[:2]) for t in NEUTRAL[-SAMPLES:]]
    tasks = [call.task(Request(prompt), i) for i, prompt in enumerate(prompts)]
    rows, scores = list(map(core.start, tasks)), list[float]()
    passes = sum(row.policy.expected_passes for row in rows)
    with progress("Checking for repetition", passes, "passes") as advance:
        for ran in core.passes(pack, rows, core.room_for(tasks)):
            advance(len(ran))
            for row in ran:
                row.check()
            scores += [distinct_bigrams(r.sample().completion or "") for r in ran if r.is_done]
    return fmean(scores)
