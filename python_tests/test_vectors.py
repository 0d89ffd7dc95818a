"""Vectors out of a pack, llama.cpp's control vectors, and erasing a direction."""

import gguf
import pytest
import torch
import torch.nn.functional as F
from support import random_pack, random_saes
from torch.testing import assert_close

from dlmengine import Pack, Steering
from dlmengine.errors import InputError, LoadError

V, W, MEAN, X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
STATES = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1))


def steered(pack, steer, layer=1):
    return Steering(pack, steer)(STATES.clone(), layer)


def test_a_poles_vectors_are_what_strength_one_adds():
    raised = Pack.from_features(random_saes(), {"up": {1: {3: 2.0, 5: 0.5}}})
    merged = raised.merge(Pack.from_vectors({"mine": {1: V, 2: W}}))
    for pack, pole in ((merged, "up"), (merged, "mine"), (random_pack(gate="linear"), "negative")):
        assert_close(steered(pack, {pole: 1}), STATES + pack.vectors(pole)[1])
    assert list(merged.vectors("mine")) == [1, 2]
    with pytest.raises(InputError, match="under a clamp"):
        random_pack().vectors("sports")


def test_a_control_vector_keeps_its_pole_and_is_laid_out_for_llama_cpp(tmp_path):
    Pack.from_vectors({"mine": {1: V, 12: W}}).save(path := tmp_path / "file.GGUF")
    assert_close(Pack.load(path).vectors("mine"), {1: V, 12: W}, atol=0, rtol=0)
    file = gguf.GGUFReader(path)
    assert file.fields["general.architecture"].contents() == "controlvector"
    assert [tensor.name for tensor in file.tensors] == ["direction.1", "direction.12"]


@pytest.mark.parametrize(
    ("architecture", "name", "message"),
    [
        ("controlvector", "direction.2", None),
        ("controlvector", "direction.0", "'direction.0' is not a float32 direction.N"),
        ("llama", "direction.2", "is no control vector"),
    ],
)
def test_another_programs_file_opens_under_its_stem(tmp_path, architecture, name, message):
    writer = gguf.GGUFWriter(path := tmp_path / "happy.gguf", architecture)
    writer.add_string("controlvector.model_hint", "mistral")
    writer.add_uint32("controlvector.layer_count", 1)
    writer.add_tensor(name, V.numpy())
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    if message is None:
        assert_close(steered(Pack.load(path), "happy", 2), STATES + V)
        return
    with pytest.raises(LoadError, match=message):
        Pack.load(path)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (Pack.from_vectors({"mine": {0: V, 1: W}}), "layer 0"),
        (Pack.from_vectors({"mine": {1: V}}, erase=True), "under a clamp"),
        (Pack.from_vectors({"a": {1: V}, "b": {1: W}}), "holds one pole"),
    ],
)
def test_what_a_control_vector_cannot_hold_is_named(tmp_path, pack, message):
    with pytest.raises(InputError, match=message):
        pack.save(tmp_path / "pack.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mean", [None, {1: MEAN}])
@pytest.mark.parametrize("strength", [0.1, 1, 5])
def test_erasing_projects_a_direction_out(tmp_path, mean, strength):
    erasing = Pack.from_vectors({"other": {1: W}, "gone": {1: 3 * V}}, erase=True, mean=mean)
    erasing.merge(Pack.from_vectors({"added": {1: X}})).save(tmp_path / "pack.safetensors")
    pack, unit = Pack.load(tmp_path), F.normalize(V, dim=0)
    along = (STATES - (MEAN if mean else 0)) @ unit
    assert_close(steered(pack, {"gone": strength}), STATES - along[..., None] * unit)
    assert_close(steered(pack, {"added": -1}), STATES - X)


def test_a_learned_eraser_leaves_both_sides_alike_along_its_direction(tiny_engine):
    engine, sides = tiny_engine("roberta"), (["zz zzz z", "zzzz zz."], ["ab abba", "a baa b."])
    pack = engine.learn("zed", *sides, method="erase")
    first, second = (engine.states(side[0], [1])[1] for side in sides)
    direction = pack.layers[1].w_dec[0]
    assert (first @ direction).mean() > (second @ direction).mean() + 0.5
    erased = Steering(pack, "zed")(torch.cat([first, second], 1).cpu(), 1) @ direction
    assert erased.std() < 1e-5
