"""Loading whole models in 8 and 4 bits."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support import MODELS, random_pack

from dlmengine import Engine, Request
from dlmengine.errors import InputError, LoadError
from dlmengine.layers.linear import Embedding, Linear
from dlmengine.layers.packed import FORMATS, Packed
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
    assert {matrix.codes.shape[2] for matrix in matrices} == {FORMATS[weights]}
    assert engine.identity.matches(tiny_engine(family).identity)
    assert engine.loading == {"weights": weights}

    held = {id(matrix): matrix for matrix in matrices}.values()
    manifest = dry_run(Checkpoint(tiny[family]).config)[1]
    floats = manifest.parameters - sum((2 * m.gated or m.rows) * m.columns for m in held)
    rounded = sum(matrix.nbytes for matrix in held)
    assert manifest.bytes(torch.float32, weights) == rounded + 4 * floats


def rounded_by_hand(source, folder, bits):
    """A float model whose checkpoint holds the rounded matrices."""
    checkpoint = Checkpoint(source)
    tensors = {name: checkpoint.read(name).float() for name in checkpoint.contents}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "position_emb" not in name and "token_type" not in name:
            tensors[name] = Packed.of([tensor], bits, CPU).expand(torch.float32).contiguous()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    return Engine.load(folder, device="cpu")


@each_model
def test_both_paths_against_floats_rounded_by_hand(tiny, tiny_engine, tmp_path, family):
    expected = {w: rounded_by_hand(tiny[family], tmp_path / w, FORMATS[w]) for w in FORMATS}
    # The kernel rounds the inputs to 8 bits too, which errs about as much as the weights do.
    eight_bits = distance(expected["int8"].logits(IDS), tiny_engine(family).logits(IDS))
    for weights, floats in expected.items():
        plain, _ = load_backbone(Checkpoint(tiny[family]), CPU, torch.float32, False, weights)
        found = Engine(plain, floats.identity, None).logits(IDS)
        assert distance(found, floats.logits(IDS)) < 1e-4
        found = Engine.load(tiny[family], device="cpu", weights=weights).logits(IDS)
        assert 0 < distance(found, floats.logits(IDS)) < 2 * eight_bits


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
        (9e9, None, r"fits with --weights int8 \(8\.5 GB\) or --weights int4 \(4\.\d GB\)\.$"),
        (8e9, "int8", r"needs 8\.5 GB in int8.* fits with --weights int4 \(4\.\d GB\)\.$"),
        (4e9, "int4", r"in int4, but cpu has 4\.0 GB free\. Even int4 needs 4\.\d GB\.$"),
        (5e9, "int4", "has no weights that can be read"),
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
