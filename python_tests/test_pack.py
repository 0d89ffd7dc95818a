"""Packs: building, merging, saving, and what later releases must keep."""

from dataclasses import replace

import pytest
import torch
from support import DATA, POLES, dense_shift, random_pack, random_sae, whole_dictionary_edit
from torch.testing import assert_close

from dlmengine import Error, Pack, Steering, load_sae
from dlmengine.errors import InputError, LoadError
from dlmengine.io.files import read_tensors, write_tensors
from dlmengine.samplers.random import Purpose, row_seed, seed_key, uniform
from dlmengine.steering import pack as pack_module
from dlmengine.steering.records import ModelIdentity

X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(7))
SAE = random_sae()


def edited(pack, steer, layer=1, **options):
    return Steering(pack, steer, **options)(X.clone(), layer)


def one(name, shifts, sae=SAE, layer=1, gate="relu"):
    return Pack.from_features({layer: sae}, {name: {layer: shifts}}, gate)


def fitted(pack, fingerprint):
    return replace(pack, model=ModelIdentity(id="theirs", revision=None, fingerprint=fingerprint))


@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
@pytest.mark.parametrize("kind", [{}, {"k": 20}, {"threshold": torch.full((64,), 0.5)}])
def test_from_features_under_each_gate(gate, kind):
    sae, shift = random_sae(**kind), torch.zeros(64)
    shift[[3, 9, 40]] = torch.tensor([1.5, -2.0, -0.25])
    pack = one("mine", {40: -0.25, 3: 1.5, 9: -2}, sae, gate=gate)
    assert pack.poles == ["mine"]
    assert_close(edited(pack, "mine"), whole_dictionary_edit(X, sae, shift, gate))
    assert_close(edited(pack, {"mine": -2}), whole_dictionary_edit(X, sae, -2 * shift, gate))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"a": {2: {0: 1}}}, "layer 2, which was given no SAE"),
        ({"a": {1: {64: 1}}}, "from 0 to 63, not 64"),
        ({"a": {1: {-1: 1}}}, "from 0 to 63, not -1"),
        ({"a": {1: {0: float("nan")}}}, "feature 0 by nan"),
        ({"a": {1: {0: 1e300}}}, "feature 0 by 1e"),
        ({"a": {1: {0: 10**400}}}, "feature 0 by 1000"),
        ({"a": {1: {0: True}}}, "feature 0 by True"),
        ({"a": {1: {0: "1"}}}, "feature 0 by '1'"),
        ({"a": {1: {0: 1}}, "b": {1: {}}}, "'b' shifts no feature"),
        ({"a": {7: 1.0}}, "must be {layer: {feature id"),
        ({3: {1: {0: 1}}}, "name must be text"),
        ({}, "at least one attribute"),
    ],
)
def test_from_features_names_a_mistake(attributes, message):
    with pytest.raises(InputError, match=message):
        Pack.from_features({1: SAE}, attributes)


def test_merging_holds_a_shared_feature_once_and_clamps_the_sum():
    merged = one("a", {3: 1, 9: -2}).merge(one("b", {9: 1.5, 20: -1}))
    assert [feature for _, feature in merged.layers[1].features] == [3, 9, 20]
    shift = torch.zeros(64)
    shift[[3, 9, 20]] = torch.tensor([1, -0.5, -1])
    assert_close(edited(merged, {"a": 1, "b": 1}), whole_dictionary_edit(X, SAE, shift))


@pytest.mark.parametrize("gate", ["relu", "native"])
def test_merging_keeps_other_saes_and_layers_apart(gate):
    parts = [
        one(name, {3: -1, 9: 2}, random_sae(seed=seed, k=20), layer, gate)
        for name, seed, layer in (("a", 1, 1), ("b", 2, 1), ("c", 3, 0))
    ]
    merged = parts[0].merge(parts[1]).merge(parts[2])
    for part in parts:
        for layer in (0, 1):
            steer = part.poles[0]
            assert_close(edited(merged, steer, layer), edited(part, steer, layer))


def test_a_new_attribute_leaves_the_fitted_ones_as_they_were():
    old = fitted(random_pack(layers=[0, 2]), "same")
    merged = old.merge(one("mine", {3: 1}))
    assert merged.model == old.model
    for layer in (0, 1, 2):
        options = {"layer": layer, "steps": 4, "schedule": "adaptive"}
        assert_close(edited(merged, "sports", **options), edited(old, "sports", **options))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (one("b", {0: 1}, gate="linear"), "different gates: relu and linear"),
        (one("b", {0: 1}, random_sae(width=16)), "different models"),
        (fitted(one("b", {0: 1}), "other"), "different models"),
        (one("topic", {0: 1}), "attribute named 'topic'"),
        (one("sports", {0: 1}), "two poles named 'sports'"),
        (one("b", {0: 1}, random_sae(normalization="layer_norm")), "normalise"),
    ],
)
def test_refuses_a_merge_that_would_be_wrong(other, message):
    with pytest.raises(InputError, match=message):
        fitted(random_pack(), "one").merge(other)


def test_a_baseline_adds_its_vector():
    pack, vector = random_pack(), torch.eye(32)[4]
    topic = replace(pack.attributes["topic"], vectors={"probe": {1: vector}})
    pack = replace(pack, attributes=pack.attributes | {"topic": topic})
    assert_close(edited(pack.baseline("probe"), {"business": 3}), X - 3 * vector)
    with pytest.raises(InputError, match="no pca vectors"):
        pack.baseline("pca")


VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(8))


@pytest.mark.parametrize("spelled", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_from_vectors_adds_strength_times_vector(spelled):
    a, b, c = VECTORS
    pack = Pack.from_vectors({"a": {2: spelled(a), 1: spelled(b)}, "b": {1: spelled(c[None])}})
    assert_close(edited(pack, {"a": -2, "b": 0.5}), X - 2 * b + 0.5 * c)
    assert_close(edited(pack, "a", layer=2), X + a)
    assert torch.equal(edited(pack, "b", layer=2), X)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({"a": {1: [1.0, float("nan")]}}, "'a' at layer 1 holds NaN"),
        ({"a": {1: torch.tensor([1, 1e300], dtype=torch.float64)}}, "holds NaN, infinity"),
        ({"a": {1: [1, 2]}, "b": {0: [1, 2, 3]}}, "'a' at layer 1 has 2, 'b' at layer 0 has 3"),
        ({"a": {1: VECTORS}}, r"one vector, \[width\], not \[3, 32\]"),
        ({"a": {1: "text"}}, "must be a vector of numbers"),
        ({"a": {1: [10**400, 1]}}, "must be a vector of numbers"),
        ({"a": {1: [0, 0]}}, "would steer nothing"),
        ({"a": {}}, "would steer nothing"),
        ({"a": {-1: [1, 2]}}, "A layer must be from 0"),
        ({"a": VECTORS[0]}, "must be {layer: vector}"),
        ({1: VECTORS[0]}, "name must be text"),
        (VECTORS, "must be {name: {layer: vector}}"),
    ],
)
def test_from_vectors_names_a_mistake(vectors, message):
    with pytest.raises(InputError, match=message):
        Pack.from_vectors(vectors)


@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
@pytest.mark.parametrize("strength", [3, -3, -1e4])
def test_vectors_merge_with_features_and_are_never_clamped(tmp_path, gate, strength):
    random_sae(k=20).save(tmp_path)
    sae, shift = load_sae(tmp_path), torch.zeros(64)
    shift[[3, 9]] = torch.tensor([1.0, -2.0])
    features = one("mine", {3: 1, 9: -2}, sae, gate=gate)
    a, b = (Pack.from_vectors({name: {1: VECTORS[i]}}) for i, name in enumerate("ab"))
    expected = whole_dictionary_edit(X, sae, shift, gate) + strength * VECTORS[0] - VECTORS[1]
    for pack in (
        features.merge(a).merge(b),
        a.merge(b).merge(features),
        b.merge(features.merge(a)),
    ):
        pack.save(tmp_path / "pack.safetensors")
        for own in (pack, Pack.load(tmp_path)):
            assert own.gate == gate
            assert_close(edited(own, {"mine": 1, "a": strength, "b": -1}), expected)


def test_merged_baselines_keep_their_own_vectors():
    def baseline(name, vector):
        pack = one(name, {0: 1})
        attribute = replace(pack.attributes[name], vectors={"probe": {1: vector}})
        return replace(pack, attributes={name: attribute}).baseline("probe")

    merged = baseline("a", VECTORS[0]).merge(baseline("b", VECTORS[1])).merge(one("c", {0: 1}))
    assert_close(edited(merged, {"a": 2, "b": -1}), X + 2 * VECTORS[0] - VECTORS[1])


@pytest.mark.parametrize("gate", ["relu", "native"])
@pytest.mark.parametrize("normalization", ["none", "layer_norm"])
@pytest.mark.parametrize("strength", [1, 0.01, 7])
def test_a_feature_is_switched_off_or_held(tmp_path, gate, normalization, strength):
    sae = random_sae(threshold=torch.full((64,), 0.5), normalization=normalization)
    held = Pack.from_features({1: sae}, {"held": {1: {3: 0, 9: 2.5}}}, gate, hold=True)
    held.merge(one("more", {3: 5}, sae, gate=gate)).save(tmp_path / "pack.safetensors")
    before = sae.encode(X) if gate == "native" else sae.scores(X).relu()
    assert before[..., 3].any()
    after = before.clone()
    after[..., 3], after[..., 9] = 0, 2.5 * strength
    expected = X + sae.decode(after, X) - sae.decode(before, X)
    assert_close(edited(held, {"held": strength}), expected)
    assert_close(edited(Pack.load(tmp_path), {"held": strength, "more": 1}), expected)
    assert torch.equal(edited(held, {"held": 0}), X)


def test_a_held_feature_is_never_negative():
    def held(value, gate="relu"):
        return Pack.from_features({1: SAE}, {"held": {1: {3: value}}}, gate, hold=True)

    for steer, schedule in (({"held": -1}, "uniform"), ("held", [1, -1])):
        with pytest.raises(InputError, match="cannot be negative"):
            edited(held(0), steer, schedule=schedule)
    with pytest.raises(InputError, match="holds feature 3 at -1"):
        held(-1)
    with pytest.raises(InputError, match="linear gate"):
        held(1, "linear")


def test_an_sae_on_another_layer_than_its_files_name_is_reported(caplog):
    one("a", {0: 1}, replace(SAE, layer=1))
    one("a", {0: 1}, replace(SAE, layer=None))
    assert not caplog.text
    one("a", {0: 1}, replace(SAE, layer=0))
    assert "given for layer 1 reads the output of layer 0" in caplog.text


def test_round_trips_through_a_file_a_folder_and_the_hub(tmp_path, monkeypatch):
    pack, path = fitted(random_pack(), "f"), tmp_path / "new" / "pack.safetensors"
    pack.save(path)
    hub = {("owner/repo", "pack.safetensors"): path, ("owner/repo", "a/b.safetensors"): path}
    monkeypatch.setattr(pack_module, "download", lambda *name: hub[name])
    for source in (path, str(path.parent), "owner/repo", "owner/repo/a/b.safetensors"):
        again = Pack.load(source)
        assert again.model == pack.model
        assert again.attributes["style"].poles == pack.attributes["style"].poles
        assert torch.equal(edited(again, ["sports", "formal"]), edited(pack, ["sports", "formal"]))
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(Error, match="Cannot write"):
        pack.save(tmp_path)


def test_only_a_native_topk_pack_depends_on_its_sae(tmp_path):
    sae, path = random_sae(k=8), tmp_path / "pack.safetensors"
    with pytest.raises(InputError, match="save and load them"):
        one("a", {0: -1}, sae, gate="native").save(path)
    sae.save(tmp_path / "sae")
    one("a", {0: -1}, load_sae(tmp_path / "sae")).save(path)
    assert str(tmp_path).encode() not in path.read_bytes()

    one("a", {0: -1}, load_sae(tmp_path / "sae"), gate="native").save(path)
    random_sae(seed=1, k=8).save(tmp_path / "sae")
    with pytest.raises(LoadError, match="made from another SAE"):
        Steering(Pack.load(path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, m: m.update(format=3), "format version 3.*Upgrade"),
        (lambda t, m: m.clear(), "no format version"),
        (lambda t, m: m.update(gate="other"), "gate is 'other'"),
        (lambda t, m: m.update(saes={}), "an SAE that it does not list"),
        (lambda t, m: m["attributes"]["topic"]["poles"][0]["fractions"]["1"].pop(), "in length"),
        (lambda t, m: t.pop("layer.1.w_dec"), "layer.1.w_dec is missing"),
        (lambda t, m: t["layer.1.b_enc"].unsqueeze_(1), "layer.1.b_enc is missing or misshapen"),
        (lambda t, m: t["attribute.topic.0.delta"].fill_(torch.inf), "delta is not finite"),
    ],
)
def test_names_a_damaged_or_later_pack(tmp_path, damage, message):
    path = tmp_path / "mine.safetensors"
    random_pack().save(path)
    contents = read_tensors(path)
    damage(*contents)
    write_tensors(path, *contents)
    with pytest.raises(LoadError, match=f"mine.safetensors.*{message}"):
        Pack.load(path)


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_names_a_torn_pack(tmp_path, kept):
    path = tmp_path / "torn.safetensors"
    random_pack().save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LoadError, match=r"Cannot read .*torn\.safetensors"):
        Pack.load(path)


def test_a_pack_for_another_model_is_refused_by_name(tiny_engine, tmp_path):
    path, engine = tmp_path / "other.safetensors", tiny_engine("mdlm")
    for pack in (random_pack(width=16), random_pack(layers=[3]), fitted(random_pack(), "other")):
        pack.save(path)
        with pytest.raises(LoadError, match=r"other\.safetensors was made for another model"):
            engine.generate(steer="sports", pack=path)
    [sample] = engine.generate(steer="sports", pack=Pack.load(path).for_any_model(), length=2)
    assert sample.steer == {"sports": 3}


# Users keep packs, SAEs and seeds. A change that fails a test below breaks what they have kept.


def test_the_digests_that_jobs_and_sweeps_hold_stay():
    pack = Pack.load(DATA / "format_1")
    assert pack.digest() == "e7d95332f42b445564eaf4ad1d3d7e089558f62f0e357b71b8dad35ded8e14af"
    assert pack.edit_digests() == ["9ecd19290dfedb5c", "9cc053bfd51f4850"]
    dense = pack.baseline("probe")
    assert dense.digest() == "e36131296eff1b44d4f159b918a3b519b61061ae248fd7c26d2f35ac53607202"
    assert dense.edit_digests() == ["76e0ac25719b2500"]


def test_format_1_files_still_open_and_steer(tiny_engine):
    pack, sae = Pack.load(DATA / "format_1"), load_sae(DATA / "format_1")
    assert (sae.hash, sae.layer, sae.k) == ("d6a9fb2db31a0b13", 1, 8)
    assert list(pack.saes) == [sae.hash]
    assert pack.model.matches(tiny_engine("mdlm").identity)
    assert pack.poles == [*POLES["sentiment"], *POLES["topic"]]
    shift = dense_shift(pack, sae, 1, {"business": 4})
    assert_close(edited(pack, "business"), whole_dictionary_edit(X, sae, shift))
    for schedule in ("adaptive", "optimal"):
        assert not torch.equal(edited(pack, "sports", schedule=schedule), X)
    assert not torch.equal(edited(pack.baseline("probe"), "sports"), X)


@pytest.mark.parametrize(
    ("family", "fingerprint", "tokens"),
    [
        ("mdlm", "7940a28c66b535f6", [44, 36, 50, 36, 42, 46]),
        ("sedd", "c264253ae5a67b82", [61, 29, 54, 21, 61, 40]),
        ("llada", "955620f366950163", [35, 22, 85, 17, 46, 34]),
        ("dream", "069956632ae20e38", [91, 37, 1, 9, 54, 34]),
    ],
)
def test_fingerprints_and_seeded_samples_stay(tiny_engine, family, fingerprint, tokens):
    engine = tiny_engine(family)
    assert engine.identity.fingerprint == fingerprint
    assert engine.generate([5, 9], length=6, steps=6, temperature=2, seed=0)[0].tokens == tokens


def test_seeds_give_the_same_uniforms():
    def mix(x):  # SplitMix64, in Python's integers
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        return x ^ x >> 31

    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # its published first output
    assert [row_seed(0, 0), row_seed(0, 1), row_seed(1, 0)] == [
        5765275638088899,
        4311062187307671,
        4924125965896628,
    ]
    for number, purpose in enumerate((Purpose.TOKEN, Purpose.REVEAL, Purpose.ORDER), 1):
        for seed, step, position in ((0, 0, 0), (12345, 7, 3), (2**63 - 1, 65_536, 131_071)):
            key = mix((seed + 0x9E3779B97F4A7C15) % 2**64)
            bits = mix(key ^ mix(number << 56 | step << 28 | position)) >> 12
            found = uniform(seed_key(torch.tensor(seed)), purpose, step, torch.tensor(position))
            assert found.item() == (bits + 0.5) / 2**52
