"""Did it work? A new pole's samples and held-out examples at a few strengths, with no judge."""

import math
import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.errors import Error
from dlmengine.learning.canvases import Canvas, Predictor, canvases_of, labels_of, steering_tap
from dlmengine.learning.lessons import Lesson, example_of, write
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.runtime.rows import Row
from dlmengine.steering import Pack
from dlmengine.steering.schedule import recommended_for
from dlmengine.tasks.requests import Request

STRENGTHS, LAST_RESORTS = (0.0, 0.8, 1.0), (0.6, 0.4)
SAMPLES, CANVASES_AT_ONCE = 4, 8
CHANCE_LOOPS = 1  # so few samples may have one more than the unsteered ones by chance
# A persona's replies are a few times less likely than plain ones, and broken text far less.
MOST_PERPLEXITY = 15.0


class Trial(NamedTuple):
    strength: float
    held_out: float | None  # the likelihood of a word of the held-out examples, over unsteered
    perplexity: float  # of the samples under the unsteered model, over that of unsteered ones
    loops: int  # samples that repeat themselves, or are empty
    samples: int


def choose_strength(
    engine: EngineProtocol, vocabulary: Vocabulary, lesson: Lesson, pack: Pack, pole: str
) -> tuple[float, list[Trial]]:
    """The greatest share of the recommended strength whose text is as sound as unsteered text."""
    predictor, found = Predictor(engine.model), dict[float, tuple[float, float, int]]()
    count = SAMPLES * (2 if engine.model.spec.noise == "none" else 1)  # those are cheaper
    held_out = canvases_of(engine, lesson.held_out, random.Random(0), 4)

    def log_likelihoods(canvases: Sequence[Canvas], strength: float = 0) -> Tensor:
        taps = [steering_tap(pack, pole, strength, engine.model.device)] if strength else []
        found = []
        for at in range(0, len(canvases), CANVASES_AT_ONCE):
            some = canvases[at : at + CANVASES_AT_ONCE]
            log_p = predictor.log_probabilities(predictor.features(some, taps=taps))
            found.append(log_p.gather(1, labels_of(some, log_p.device)[:, None])[:, 0])
        return torch.cat(found)

    for strengths in STRENGTHS, LAST_RESORTS:
        requests = [
            Request(prompt, {pole: strength * recommended_for(pack, pole)}, seed=seed)
            for strength in strengths
            for seed, prompt in enumerate(islice(cycle(lesson.prompts[::-1]), count))
        ]
        rows = write(engine, requests, pack, chat=lesson.teacher is not None)
        for number, strength in enumerate(strengths):
            own = rows[number * count : (number + 1) * count]
            written = canvases_of(engine, list(map(example_of, own)), random.Random(0), 2)
            effect = 0.0
            if held_out:
                is_word = vocabulary.is_content[labels_of(held_out, engine.model.device)]
                effect = float(log_likelihoods(held_out, strength)[is_word].mean().nan_to_num())
            loops = sum(
                s.repetitive or not (s.completion or "").strip() for s in map(Row.sample, own)
            )
            found[strength] = effect, float(log_likelihoods(written).mean()), loops
        plain_effect, plain_fluency, plain_loops = found[0]
        trials = [
            Trial(
                strength,
                _ratio(effect - plain_effect) if held_out else None,
                _ratio(plain_fluency - fluency),
                loops,
                count,
            )
            for strength, (effect, fluency, loops) in sorted(found.items())
        ]
        most_loops = plain_loops + CHANCE_LOOPS
        sound = [t for t in trials[1:] if t.loops <= most_loops and t.perplexity < MOST_PERPLEXITY]
        if sound:
            return sound[-1].strength, trials
    weakest = trials[1]
    raise Error(
        f"{pole!r} breaks the model's text at every strength. At {weakest.strength} of it, "
        f"{weakest.loops} of {count} samples loop, and perplexity is {weakest.perplexity:.1f} "
        f"times the unsteered. One reads: {rows[-1].sample().completion!r:.200}. Try more varied "
        "examples."
    )


def _ratio(log_ratio: float) -> float:
    return round(math.exp(min(log_ratio, 50)), 2)
