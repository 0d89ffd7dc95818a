"""Did it work? A new pole's samples and held-out examples at a few strengths, with no judge."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dlmengine.errors import Error
from dlmengine.learning.canvases import Canvas, Predictor, canvases_of, labels_of, steering_tap
from dlmengine.learning.lessons import Lesson, example_of, write
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack
from dlmengine.steering.schedule import recommended_for
from dlmengine.tasks.requests import Request

STRENGTHS, LAST_RESORTS = (0.0, 0.7, 1.0), (0.5, 0.35)
SAMPLES = 4
# A persona's replies are a few times less likely than plain ones, and broken text far less.
MOST_PERPLEXITY = 15.0


class Trial(NamedTuple):
    strength: float
    held_out: float | None  # the likelihood of a word of the held-out examples, over unsteered
    perplexity: float  # of the samples under the unsteered model, over that of unsteered ones
    loops: int  # samples that repeat themselves
    samples: int


def choose_strength(
    engine: EngineProtocol, vocabulary: Vocabulary, lesson: Lesson, pack: Pack, pole: str
) -> tuple[float, list[Trial]]:
    """The greatest share of the recommended strength whose text is as sound as unsteered text."""
    predictor, found = Predictor(engine.model), dict[float, tuple[float, float, int]]()
    held_out = canvases_of(engine, lesson.held_out, random.Random(0), 4)

    def log_likelihoods(canvases: Sequence[Canvas], strength: float = 0) -> Tensor:
        taps = [steering_tap(pack, pole, strength, engine.model.device)] if strength else []
        log_p = predictor.log_probabilities(predictor.features(canvases, taps=taps))
        return log_p.gather(1, labels_of(canvases, log_p.device)[:, None])[:, 0]

    for strengths in STRENGTHS, LAST_RESORTS:
        requests = [
            Request(prompt, {pole: strength * recommended_for(pack, pole)}, seed=seed)
            for strength in strengths
            for seed, prompt in enumerate(lesson.prompts[-SAMPLES:])
        ]
        rows = write(engine, requests, pack, chat=lesson.is_chat)
        for number, strength in enumerate(strengths):
            own = rows[number * SAMPLES : (number + 1) * SAMPLES]
            written = canvases_of(engine, list(map(example_of, own)), random.Random(0), 2)
            effect = 0.0
            if held_out:
                is_word = vocabulary.is_content[labels_of(held_out, engine.model.device)]
                effect = float(log_likelihoods(held_out, strength)[is_word].mean().nan_to_num())
            loops = sum(row.sample().repetitive for row in own)
            found[strength] = effect, float(log_likelihoods(written).mean()), loops
        plain_effect, plain_fluency, plain_loops = found[0]
        trials = [
            Trial(
                strength,
                _ratio(effect - plain_effect) if held_out else None,
                _ratio(plain_fluency - fluency),
                loops,
                SAMPLES,
            )
            for strength, (effect, fluency, loops) in sorted(found.items())
        ]
        sound = [t for t in trials[1:] if t.loops <= plain_loops and t.perplexity < MOST_PERPLEXITY]
        if sound:
            return sound[-1].strength, trials
    weakest = trials[1]
    raise Error(
        f"{pole!r} breaks the model's text at every strength. At {weakest.strength} of it, "
        f"{weakest.loops} of {SAMPLES} samples loop, and perplexity is {weakest.perplexity:.1f} "
        f"times the unsteered. One reads: {rows[-1].sample().completion!r:.200}. Try more varied "
        "examples."
    )


def _ratio(log_ratio: float) -> float:
    return round(math.exp(min(log_ratio, 50)), 2)
