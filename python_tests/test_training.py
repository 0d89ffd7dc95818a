"""Gradients through the engine's own forward passes, and what training does with them."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from block_support import RECIPES, whole_checkpoint
from support import MODELS, plain_hooks
from torch.testing import assert_close

from dlmengine import Engine
from dlmengine.layers.linear import Linear
from dlmengine.layers.packed import Packed, interleaved
from dlmengine.layers.product import plain_product
from dlmengine.learning import training
from dlmengine.learning.canvases import (
    Example,
    Predictor,
    as_the_teacher_sees,
    canvas_of,
    canvases_of,
    labels_of,
)
from dlmengine.learning.lessons import lesson_of
from dlmengine.learning.vocabulary import Vocabulary

CPU = torch.device("cpu")
EXAMPLES = [Example([5, 6, 7], [8, 9, 10, 11, 12, 13]), Example([5], [20, 21, 22, 23, 24])]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def loss_of(engine, canvases, vectors):
    predictor = Predictor(engine.model)
    log_p = predictor.log_probabilities(predictor.features(canvases, vectors))
    return F.nll_loss(log_p, labels_of(canvases, log_p.device))


def gradient(engine, canvases):
    vectors = (noise(engine.model.spec.depth, 32) / 10).requires_grad_()
    return torch.autograd.grad(loss_of(engine, canvases, vectors.to(engine.device)), vectors)[0]


@pytest.mark.parametrize("bits", [32, 8, 5])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_packed_products_gradient_is_that_of_its_weights(monkeypatch, bits, is_gated):
    monkeypatch.setattr("dlmengine.layers.linear.EXPANDED_FOR_GRADIENT", 1)  # a panel at a time
    matrix, bias = noise(70, 100) / 10, None if is_gated else noise(70)
    parts = interleaved(*matrix.chunk(2)) if is_gated else [matrix]
    weight = replace(Packed.of(parts, bits, gains=noise(100).abs() + 1), gated=35 * is_gated)
    # One channel a token rotates into equal sizes, which the kernel's rounding leaves as they are.
    x = (torch.eye(100)[::17] * noise(6, 1) * 10).view(2, 3, 100).requires_grad_()
    found, wanted = (
        torch.autograd.grad(y.square().sum(), x)[0]
        for y in (Linear(weight, bias, True, "none")(x), plain_product(x, weight, bias, "none"))
    )
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_repacked_tensors_gradient_is_that_of_the_plain_one():
    matrix, x = noise(70, 100), noise(2, 3, 100).requires_grad_()
    [found] = torch.autograd.grad(Linear(matrix, None, True)(x).sum(), x)
    assert_close(found, matrix.sum(0).expand_as(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "causal"])
def test_the_gradient_equals_that_of_transformers_with_hooks(tiny, tmp_path, family):
    from transformers import AutoModelForCausalLM, RobertaForMaskedLM

    folder = tiny[family] if family == "roberta" else whole_checkpoint(family, tmp_path / family)
    kind = RobertaForMaskedLM if family == "roberta" else AutoModelForCausalLM
    theirs, engine = kind.from_pretrained(folder).float().eval(), Engine.load(folder, device="cpu")
    blocks = theirs.roberta.encoder.layer if family == "roberta" else theirs.model.layers
    canvases = [canvas_of(engine, example, random.Random(1)) for example in EXAMPLES]
    vectors, logits = (noise(len(blocks), 32) / 10).requires_grad_(), []
    for canvas in canvases:
        is_steered = (torch.arange(len(canvas.ids)) >= canvas.start)[:, None]
        edits = {n: lambda x, v=v, at=is_steered: x + at * v for n, v in enumerate(vectors)}
        with plain_hooks(blocks, edits):
            logits.append(theirs(torch.from_numpy(canvas.ids)[None]).logits[0, canvas.read])
    barred = torch.tensor(engine.model.spec.barred_ids, dtype=torch.int64)
    loss = F.cross_entropy(torch.cat(logits).index_fill(1, barred, -1e9), labels_of(canvases, CPU))
    wanted = torch.autograd.grad(loss, vectors)[0]
    assert wanted.abs().amax(1).min() > 1e-3
    assert_close(gradient(engine, canvases), wanted, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("weights", "least"), [("int8", 0.99), ("int4", 0.8)])
def test_rounded_weights_give_about_the_same_gradient(tiny, weights, least):
    plain, rounded = (Engine.load(tiny["llada"], device="cpu", weights=w) for w in (None, weights))
    canvases = canvases_of(plain, EXAMPLES, random.Random(0), 4)
    found, wanted = (gradient(engine, canvases).flatten() for engine in (rounded, plain))
    assert F.cosine_similarity(found, wanted, 0) > least


def test_a_canvas_is_what_the_sampler_shows(tiny_engine):
    engine, rng = tiny_engine("roberta"), random.Random(0)
    example, mask = Example([0, 5], list(range(10, 40))), engine.model.spec.mask_id
    for canvas in canvases_of(engine, [example], rng, 50):
        text, hidden = np.array(example.prompt + example.target), np.flatnonzero(canvas.ids == mask)
        assert hidden.tolist() == canvas.read.tolist() and canvas.ids[-1] == 2
        assert hidden[-1] - hidden[0] < engine.sampling.block + engine.sampling.lookahead
        filled = canvas.ids[:-1].copy()
        filled[hidden] = canvas.labels
        assert filled.tolist() == text[: len(filled)].tolist()


@pytest.mark.parametrize("family", ["causal", "qwen3-mdlm"])
def test_a_teachers_canvas_predicts_the_same_tokens_after_its_own_prompt(tmp_path, family):
    engine = Engine.load(whole_checkpoint(family, tmp_path / family), device="cpu")
    (prompt, target, _), teacher = EXAMPLES[0], [30, 31, 32, 33, 34, 5, 6, 7]
    own, direct = (
        canvas_of(engine, Example(p, target, teacher), random.Random(0)) for p in (prompt, teacher)
    )
    taught, predictor = as_the_teacher_sees(own, engine.model.spec, 4), Predictor(engine.model)
    assert_close(predictor.features([taught]), predictor.features([direct]), atol=1e-4, rtol=0)
    assert not torch.allclose(predictor.features([taught]), predictor.features([own]), atol=0.01)


@pytest.mark.parametrize("family", [*MODELS, *RECIPES])
def test_training_lowers_the_examples_loss(tiny_engine, tmp_path, monkeypatch, family):
    monkeypatch.setattr("dlmengine.learning.lessons.DRAFT_TOKENS", 4)
    monkeypatch.setattr(training, "STEPS_A_ROUND", 3)
    if family in MODELS:
        engine = tiny_engine(family)
    else:
        engine = Engine.load(whole_checkpoint(family, tmp_path / family), device="cpu")
    vocabulary = Vocabulary(engine)
    lesson = lesson_of(engine, vocabulary, ["zz zzz z", "zzzz zz.", "z z zz", "zzz, z"], [])
    vectors = training.Trainer(engine, vocabulary, lesson).train(lambda steps: None)
    canvases = canvases_of(engine, lesson.examples, random.Random(0), 4)
    assert loss_of(engine, canvases, vectors) < loss_of(engine, canvases, vectors * 0) - 0.2


def test_training_stops_once_the_held_out_loss_does(tiny_engine, monkeypatch):
    monkeypatch.setattr("dlmengine.learning.lessons.DRAFT_TOKENS", 4)
    monkeypatch.setattr(training, "STEPS_A_ROUND", 1)
    engine, steps = tiny_engine("llada"), []
    vocabulary = Vocabulary(engine)
    lesson = lesson_of(engine, vocabulary, [f"z{n}" for n in range(90)], [])
    for rate in (training.LEARNING_RATE, 0):
        monkeypatch.setattr(training, "LEARNING_RATE", rate)
        steps.append([])
        with torch.no_grad():
            training.Trainer(engine, vocabulary, lesson).train(steps[-1].append)
    assert training.most_rounds(lesson) >= len(steps[0]) > len(steps[1]) == training.LEAST_ROUNDS
