"""A pack from examples, or from an instruction."""

import logging
import random
import time
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from dlmengine import __version__
from dlmengine.errors import Error, InputError, unknown
from dlmengine.io.progress import progress
from dlmengine.learning.canvases import Predictor, canvases_of
from dlmengine.learning.check import Trial, choose_strength
from dlmengine.learning.difference import difference, eraser, scaled
from dlmengine.learning.examples import Item, check_name, contrasted, text_of
from dlmengine.learning.lessons import Lesson, chats_following, lesson_of
from dlmengine.learning.objective import Base
from dlmengine.learning.refining import check_refinable, with_vectors
from dlmengine.learning.training import STEPS_A_ROUND, Trainer, for_replies, most_rounds, pack_of
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.loading.saes import Saes, saes_by_layer
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack
from dlmengine.steering.records import Attribute

logger = logging.getLogger(__name__)

METHODS = ("train", "difference", "erase", "refine")
FEW_EXAMPLES = 4
FIRST_LAYER = 1  # llama.cpp's control vectors cannot hold layer 0
FITTED_SHARE = 0.7  # of a pole that is being refined: how much of it the text must keep
TEXTS_FOR_A_START, CHARACTERS_FOR_A_START = 64, 200
# What a round of training, and the rest of a pole's work, cost in tokens of a forward pass.
ROUND_TOKENS, OTHER_TOKENS = 5_000, 5_000


@torch.no_grad()
def learn(
    engine: EngineProtocol,
    pole: Any,
    examples: Any = None,
    against: Any = None,
    *,
    instruction: str | None = None,
    method: str | None = None,
    sae: Saes | None = None,
) -> Pack:
    """Each pole is scaled so that its recommended strength is 1."""
    method = checked_method(method, sae is not None)
    if engine.codec.tokenizer is None:
        raise InputError("learn reads text, and this checkpoint has no tokenizer.")
    if instruction is not None:
        if examples is not None:
            raise InputError("Give examples or an instruction, not both.")
        check_name(pole)
        examples = chats_following(engine, instruction)
    classes = contrasted(pole, examples, against)
    saes = None if sae is None else saes_by_layer(sae, engine.model.spec)
    for name in classes if method == "refine" else ():
        check_refinable(engine.pack, name)
    if method == "erase":
        return reduce(
            Pack.merge, (_erasing(engine, name, *sides) for name, sides in classes.items())
        )
    vocabulary = Vocabulary(engine)
    lessons = {
        name: lesson_of(engine, vocabulary, *sides, instruction) for name, sides in classes.items()
    }
    if method != "difference":
        announce(engine, list(lessons.values()))
    if method == "refine":
        return _refined(engine, vocabulary, lessons, classes)

    packs = []
    for name, lesson in lessons.items():
        own, others = classes[name]
        if method == "train":
            pack = _trained(engine, vocabulary, lesson, name)
        else:  # it trains on nothing, so it holds nothing out
            pack = difference(
                engine, name, list(map(text_of, own)), list(map(text_of, others)), saes
            )
            lesson = lesson._replace(held_out=[])
        strength, trials = choose_strength(engine, vocabulary, lesson, pack, name)
        made = record(name, method, own, others, strength, trials)
        pack = replace(scaled(pack, strength), model=engine.identity, made=[made])
        packs.append(_warned(pack, name) if len(own) < FEW_EXAMPLES else pack)
    return reduce(Pack.merge, packs)


def checked_method(method: str | None, has_sae: bool) -> str:
    if method not in (None, *METHODS):
        raise unknown("method", method, METHODS)
    if has_sae and method not in (None, "difference"):
        raise InputError("An SAE's features are selected by difference, not trained.")
    return method or ("difference" if has_sae else "train")


def record(
    pole: str,
    method: str,
    own: list[Item],
    others: list[Item],
    strength: float,
    trials: list[Trial],
) -> dict[str, Any]:
    """For the pack's `made`. It holds no text, since samples may echo the examples."""
    return {
        "by": f"dlmengine {__version__} learn",
        "pole": pole,
        "method": method,
        "examples": len(own),
        "against": len(others) or None,
        "strength": strength,
        "trials": [trial._asdict() for trial in trials],
    }


def announce(engine: EngineProtocol, lessons: list[Lesson]) -> None:
    """Say how long training will take, by the time of one pass."""
    canvases = canvases_of(engine, lessons[0].examples[:4], random.Random(0), 2)
    predictor, seconds = Predictor(engine.model), 0.0
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        float(predictor.log_probabilities(predictor.features(canvases))[0, 0])
        seconds = (time.perf_counter() - started) / sum(canvas.size for canvas in canvases)
    seconds *= sum(most_rounds(lesson) * ROUND_TOKENS + OTHER_TOKENS for lesson in lessons)
    span = (
        f"{seconds / 60:.0f} minutes"
        if seconds > 100
        else f"{max(round(seconds, -1), 10):.0f} seconds"
    )
    logger.info("Training will take about %s.", span)


def train(trainer: Trainer, pole: str, first_layer: int = FIRST_LAYER) -> torch.Tensor:
    with progress(f"Training {pole}", most_rounds(trainer.lesson) * STEPS_A_ROUND, "steps") as step:
        return trainer.train(step, first_layer).cpu()


def _trained(engine: EngineProtocol, vocabulary: Vocabulary, lesson: Lesson, pole: str) -> Pack:
    """A masked model sees few tokens of a sentence in each step, too few to find the direction.

    So there, training starts from the difference of the means.
    """
    if lesson.teacher or engine.model.spec.noise == "none":
        return pack_of(engine, pole, train(Trainer(engine, vocabulary, lesson), pole))
    own, others = (
        [text[:CHARACTERS_FOR_A_START] for text in texts[:TEXTS_FOR_A_START]]
        for texts in lesson.sentences
    )
    start = difference(engine, pole, own, others, None)
    vectors = train(Trainer(engine, vocabulary, lesson, Base(start, pole)), pole)
    for n, delta in start.attributes[pole].delta.items():
        vectors[n] += delta @ start.layers[n].w_dec
    return pack_of(engine, pole, vectors)


def _erasing(engine: EngineProtocol, pole: str, own: list[Item], others: list[Item]) -> Pack:
    """It has no strength to choose."""
    pack = eraser(engine, pole, list(map(text_of, own)), list(map(text_of, others)))
    made = record(pole, "erase", own, others, 1.0, [])
    return replace(for_replies(engine, pack, pole), model=engine.identity, made=[made])


def _refined(
    engine: EngineProtocol,
    vocabulary: Vocabulary,
    lessons: dict[str, Lesson],
    classes: dict[str, tuple[list[Item], list[Item]]],
) -> Pack:
    pack = engine.pack
    for pole, lesson in lessons.items():
        vectors = train(
            Trainer(engine, vocabulary, lesson, Base(pack, pole, FITTED_SHARE)), pole, 0
        )
        pack = with_vectors(pack, pole, vectors)
        strength, trials = choose_strength(engine, vocabulary, lesson, pack, pole)
        if strength < 1:
            raise Error(f"Refined, {pole!r} breaks the text at its recommended strength.")
        made = record(pole, "refine", *classes[pole], strength, trials)
        pack = replace(pack, made=[*pack.made, made])
    return replace(pack, model=engine.identity)


def _warned(pack: Pack, pole: str) -> Pack:
    warning = "from so few sentences it may copy their words: five to ten work better"
    logger.warning("%s: %s.", pole, warning)
    attribute: Attribute = pack.attributes[pole]
    poles = [attribute.poles[0].model_copy(update={"warnings": [warning]})]
    return replace(pack, attributes={pole: replace(attribute, poles=poles)})
