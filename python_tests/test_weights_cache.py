"""The cache of packed weights."""

import os
import shutil

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from support import DATA, copy_checkpoint

from dlmengine import Engine
from dlmengine.layers.product import SERVES_FLOATS
from dlmengine.loading import cache
from dlmengine.loading.stored import StoredWeights

HEADER = cache.HEADER_BYTES
IDS = torch.arange(5, 53).view(2, 24)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "LEAST_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def load(monkeypatch):
    """Returns the logits and the identity, and whether the weights were packed anew."""
    calls, identity = [], StoredWeights.identity
    monkeypatch.setattr(StoredWeights, "identity", lambda self: calls.append(1) or identity(self))

    def loaded(source, weights="int8"):
        calls.clear()
        engine = Engine.load(source, device="cpu", weights=weights)
        return (engine.logits(IDS).tolist(), engine.identity), bool(calls)

    return loaded


@pytest.mark.parametrize("family", ["mdlm", "dream", "diffusiongemma"])
def test_a_second_load_maps_the_same_weights(folder, load, family):
    first = {
        weights: load(DATA / family, weights)
        for weights in ["int8", "int4"] + [None] * SERVES_FLOATS
    }
    for weights, (model, is_new) in first.items():
        assert is_new
        assert load(DATA / family, weights) == (model, False)


def test_a_file_follows_its_checkpoint_even_under_the_old_date(folder, load, tmp_path):
    source = copy_checkpoint(DATA / "mdlm", tmp_path / "mdlm")
    (before, _), path = load(source), source / "model.safetensors"
    dates, tensors = path.stat(), {name: t.clone() for name, t in load_file(path).items()}
    tensors["backbone.output_layer.linear.weight"][-2] += 1
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    after, is_new = load(source)
    assert is_new and after[0] != before[0]
    [kept] = folder.glob("*.packed")
    shutil.rmtree(source)
    load(DATA / "dream")
    assert not kept.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-64],
        lambda data: b"[]".ljust(HEADER) + data[HEADER:],
        lambda data: data.replace(b'"format": 1', b'"format": 2', 1),
        lambda data: data[:HEADER] + bytes(len(data) - HEADER),
        lambda data: data[:HEADER] + data[HEADER + 64 :] + bytes(64),
    ],
)
def test_a_damaged_file_is_made_again_and_a_crash_swept_up(folder, load, damage):
    model, _ = load(DATA / "mdlm")
    [path] = folder.glob("*.packed")
    whole, left = path.read_bytes(), folder / f".{path.name}.123.partial"
    path.unlink()
    path.write_bytes(damage(whole))
    left.touch()
    assert load(DATA / "mdlm") == (model, True)
    assert path.read_bytes() == whole
    assert not left.exists()


def test_a_load_does_not_wait_for_another_process_and_survives_clearing(folder, load):
    folder.mkdir()
    with FileLock(folder / ".lock"):
        model, _ = load(DATA / "mdlm")
    assert not list(folder.glob("*.packed"))
    load(DATA / "mdlm")
    mapped = Engine.load(DATA / "mdlm", device="cpu", weights="int8")
    next(folder.glob("*.packed")).unlink()
    assert mapped.logits(IDS).tolist() == model[0]


def test_a_folder_that_cannot_be_written_warns_and_off_writes_nothing(
    folder, load, monkeypatch, caplog
):
    folder.touch()
    load(DATA / "mdlm")
    assert "were not cached" in caplog.text and cache.VARIABLE in caplog.text
    monkeypatch.setenv(cache.VARIABLE, "off")
    assert cache.cache_folder() is None
    assert load(DATA / "mdlm")[1]
