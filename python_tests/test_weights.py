"""Loading whole models in 8 and 4 bits."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import MODELS, random_pack

from dlmengine import Engine, Request
from dlmengine.errors import InputError, LoadError
from dlmengine.layers.linear import Embedding, Linear
from dlmengine.layers.packed import FORMATS
from dlmengine.layers.product import activated
from dlmengine.loading.backbone import dry_run, load_backbone
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.recipe import load_recipe

CPU = torch.device("cpu")
IDS = torch.arange(5, 53).view(2, 24)
each_format = pytest.mark.parametrize("weights", FORMATS)
each_model = pytest.mark.parametrize("family", MODELS)


def distance(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@each_model
@each_format
def test_every_matrix_is_rounded_and_counted(tiny, tiny_engine, family, weights):
    engine = Engine.load(tiny[family], device="cpu", weights=weights)
    modules = list(engine.model.modules())
    matrices = [m.weight for m in modules if isinstance(m, Linear)]
    matrices += [m.table for m in modules if isinstance(m, Embedding)]
    assert {matrix.bits for matrix in matrices} == {FORMATS[weights]}
    assert engine.identity.matches(tiny_engine(family).identity)
    assert engine.loading == {"weights": weights}

    held = {id(matrix): matrix for matrix in matrices}.values()
    manifest = dry_run(Checkpoint(tiny[family]).config)[1]
    floats = manifest.parameters - sum((2 * m.gated or m.rows) * m.columns for m in held)
    rounded = sum(matrix.nbytes for matrix in held)
    assert manifest.bytes(torch.float32, weights) == rounded + 4 * floats


def in_floats(model):
    """The same rounded matrices, expanded, and multiplied by `F.linear`."""

    def expanded(x, weight, bias, gelu):
        return activated(F.linear(x, weight.expand(x.dtype), bias), gelu, weight.gated)

    for module in model.modules():
        if isinstance(module, Linear):
            module.product = expanded
    return model


@each_model
@each_format
def test_both_paths_against_their_weights_in_floats(tiny, tiny_engine, family, weights):
    exact = tiny_engine(family)

    def logits(tuned, change=lambda model: model):
        model, identity = load_backbone(
            Checkpoint(tiny[family]), CPU, torch.float32, tuned, weights
        )
        return Engine(change(model), identity, None).logits(IDS)

    assert distance(logits(False), logits(False, in_floats)) < 1e-4
    # The kernel rounds the inputs to 8 bits too, which errs about as much as such weights do.
    floats = logits(True, in_floats)
    eight_bits = distance(floats, exact.logits(IDS)) / {"int8": 1, "int4": 6}[weights]
    assert 0 < distance(logits(True), floats) < 2 * eight_bits < 0.2


@pytest.mark.network
@pytest.mark.parametrize(("weights", "most"), [("int8", 0.004), ("int4", 0.08)])
def test_the_default_model_predicts_as_in_floats(default_engine, weights, most):
    text = "The train left late, so we walked along the river and talked about the game all night."
    ids = torch.tensor(default_engine.tokenizer(text).input_ids).repeat(4, 1)
    is_hidden = torch.arange(ids.shape[1]) % 4 == torch.arange(4)[:, None]
    is_hidden[:, [0, -1]] = False
    ids[is_hidden] = default_engine.model.spec.mask_id
    expected, found = (
        engine.logits(ids)[is_hidden].log_softmax(1)
        for engine in (default_engine, Engine.load(device="cpu", weights=weights))
    )
    assert F.kl_div(found, expected, log_target=True, reduction="batchmean") < most


@each_model
def test_the_states_may_be_bfloat16(tiny, tiny_engine, family):
    expected = tiny_engine(family).logits(IDS)
    halves, eights, both = (
        Engine.load(tiny[family], device="cpu", dtype=dtype, weights=weights).logits(IDS)
        for dtype, weights in [("bfloat16", None), ("float32", "int8"), ("bfloat16", "int8")]
    )
    assert both.dtype == torch.bfloat16
    assert distance(both, expected) < distance(halves, expected) + distance(eights, expected)


@pytest.mark.parametrize("family", ["roberta", "dream"])
@each_format
def test_steered_rows_are_the_same_alone_and_together(tiny, family, weights):
    engine = Engine.load(tiny[family], device="cpu", weights=weights)
    engine.pack = random_pack()
    rows = [
        Request(list(range(5, 5 + n)), steer={pole: 3}, seed=n, length=6 + n)
        for n, pole in enumerate(engine.pack.poles, 1)
    ]
    assert engine.generate(rows) == engine.generate(rows, batch_size=1)


@pytest.mark.parametrize(
    ("free", "weights", "message"),
    [
        (20e9, None, r"32\.1 GB in float32.* fits with --dtype bfloat16 \(16\.0 GB\) or --weights"),
        (9e9, None, r"fits with --weights int8 \(8\.0 GB\) or --weights int4 \(5\.0 GB\)\.$"),
        (8e9, "int8", r"needs 8\.0 GB in int8.* fits with --weights int4 \(5\.0 GB\)\.$"),
        (4e9, "int4", r"in int4, but cpu has 4\.0 GB free\. Even int4 needs 5\.0 GB\.$"),
        (5.1e9, "int4", "has no weights that can be read"),
    ],
)
def test_a_model_too_large_is_told_what_fits(tmp_path, monkeypatch, free, weights, message):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    (tmp_path / "config.json").write_text(json.dumps(load_recipe("llada").config))
    with pytest.raises(LoadError, match=message):
        Engine.load(tmp_path, device="cpu", weights=weights)


@each_format
def test_only_four_bits_warn_of_a_small_model(tiny, caplog, weights):
    Engine.load(tiny["llada"], device="cpu", weights=weights)
    assert ("Prefer int8" in caplog.text) == (weights == "int4")


@pytest.mark.parametrize("weights", ["INT8", "q4_0", 8, ["int8"], ""])
def test_an_unknown_format_is_refused_before_any_download(weights):
    with pytest.raises(InputError, match="Choose from: int8, int4"):
        Engine.load("/no/such/model", weights=weights)
