"""Other libraries' SAEs against those libraries' own outputs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, random_sae
from torch.testing import assert_close

from dlmengine import Error, Pack, Steering, load_sae
from dlmengine.errors import LoadError
from dlmengine.sae import formats

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
CASES = sorted(path.name for path in (DATA / "sae").iterdir())


def folder_of(case):
    """The one that holds the weights."""
    [config] = (DATA / "sae" / case).rglob("*.json")
    return config.parent


def changed(case, home, change, name=None):
    folder = shutil.copytree(folder_of(case), home / (name or folder_of(case).name))
    [path] = folder.glob("*.json")
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_encoding_decoding_and_the_native_edit_match_the_library(case, tmp_path, caplog):
    expected, sae = (
        load_file(DATA / "sae" / case / "expected.safetensors"),
        load_sae(folder_of(case)),
    )
    x = expected["x"]
    assert len(CASES) == 11
    assert not caplog.text
    assert sae.layer == (0 if case == "saelens_standard" else 1)  # that one names block 1's input
    assert_close(sae.encode(x), expected["encoded"], **TOLERANCE)
    assert_close(sae.decode(expected["encoded"], x), expected["decoded"], **TOLERANCE)

    shifts = {j: delta for j, delta in enumerate(expected["shift"].tolist()) if delta}
    pack = Pack.from_features({1: sae}, {"mine": {1: shifts}}, gate="native")
    pack.save(tmp_path / "pack.safetensors")
    for each in (pack, Pack.load(tmp_path)):
        steered = Steering(each, "mine")(x[None].clone(), layer=1)[0]
        assert_close(steered, x + expected["decoded_shifted"] - expected["decoded"], **TOLERANCE)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("saelens_topk", lambda c: c.update(architecture="gated"), "architecture is 'gated'"),
        ("saelens_topk", lambda c: c.pop("k"), "k is missing"),
        ("saelens_topk", lambda c: c.update(k=129), "only 128 features"),
        (
            "saelens_topk",
            lambda c: c.update(normalize_activations="expected_average_only_in"),
            "normalize_activations",
        ),
        (
            "saelens_topk",
            lambda c: c["metadata"].update(hook_name="blocks.1.hook_mlp_out"),
            "hook_mlp_out, which is not the residual stream",
        ),
        (
            "saelens_topk",
            lambda c: c["metadata"].update(hook_name="blocks.0.hook_resid_pre"),
            "only a block's output",
        ),
        ("saelens_jumprelu", lambda c: c.update(architecture="standard"), "tensor threshold"),
        ("sparsify_topk", lambda c: c.update(transcode=True), "transcode"),
        ("sparsify_topk", lambda c: c.update(activation="groupmax"), "groupmax"),
        (
            "dictionary_learning_topk",
            lambda c: c["trainer"].update(dict_class="GatedAutoEncoder"),
            "GatedAutoEncoder",
        ),
        ("saelens_topk", lambda c: c.update(k=2.5), "not a whole number"),
        ("saelens_topk", lambda c: c["metadata"].update(hook_head_index=0), "hook_head_index is 0"),
        ("saelens_topk", lambda c: c.update(d_sae=64), "d_sae 128, so a config with 64 is not"),
        ("sparsify_topk", lambda c: c.update(signed=True), "signed"),
        ("sparsify_topk", lambda c: c.update(d_in=16), "d_in 32, so a config with 16"),
        ("dictionary_learning_topk", lambda c: c["trainer"].update(k=4), "k 8, so a config with 4"),
        (
            "dictionary_learning_topk",
            lambda c: c["trainer"].update(submodule_name="mlp_out_layer_1"),
            "mlp_out_layer_1, not the residual stream",
        ),
    ],
)
def test_refuses_by_name_what_it_cannot_do(tmp_path, case, change, message):
    with pytest.raises(LoadError, match=message):
        load_sae(changed(case, tmp_path, change))


def test_finds_the_layer_where_a_file_keeps_it(tmp_path):
    reads_input = changed(
        "dictionary_learning_topk", tmp_path, lambda c: c["buffer"].update(io="in")
    )
    assert load_sae(reads_input).layer == 0
    assert load_sae(changed("sparsify_topk", tmp_path, dict, "layers.12")).layer == 12
    assert load_sae(changed("sparsify_topk", tmp_path, dict, "renamed")).layer is None
    with pytest.raises(LoadError, match="not the residual stream"):
        load_sae(changed("sparsify_topk", tmp_path, dict, "layers.1.mlp"))


def test_a_sparsify_seed_keeps_its_hook(tmp_path):
    assert load_sae(changed("sparsify_topk", tmp_path, dict, "layers.3/seed0")).layer == 3
    with pytest.raises(LoadError, match="not the residual stream"):
        load_sae(changed("sparsify_topk", tmp_path, dict, "layers.3.mlp/seed12"))


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("saelens_topk", None),
        ("saelens_topk", "metadata"),
        ("saelens_topk", "activation_fn_kwargs"),
        ("sparsify_topk", None),
        ("dictionary_learning_topk", None),
        ("dictionary_learning_topk", "trainer"),
        ("dictionary_learning_topk", "buffer"),
    ],
)
def test_a_key_that_the_library_does_not_read_draws_nothing(tmp_path, caplog, case, part):
    def add(config):
        (config.setdefault(part, {}) if part else config)["my_run"] = True

    assert load_sae(changed(case, tmp_path, add)).hash == load_sae(folder_of(case)).hash
    assert not caplog.text


def test_states_that_transformer_lens_centred_are_refused(tmp_path):
    def centred(is_on):
        options = {"model_from_pretrained_kwargs": {"center_writing_weights": is_on}}
        return changed(
            "saelens_topk", tmp_path / str(is_on), lambda c: c["metadata"].update(options)
        )

    assert load_sae(centred(False)).layer == 1
    with pytest.raises(LoadError, match="center_writing_weights"):
        load_sae(centred(True))


@pytest.mark.parametrize("name", ["ae_500.pt", "checkpoints/ae_500.pt"])
def test_a_named_checkpoint_is_the_one_opened_and_reopened(tmp_path, name):
    folder = changed("dictionary_learning_topk", tmp_path, dict)
    (folder / "checkpoints").mkdir()
    state = torch.load(folder / "ae.pt", weights_only=True)
    torch.save(state | {"b_dec": state["b_dec"] + 1}, folder / name)
    sae = load_sae(folder / name)
    assert torch.equal(sae.b_dec, state["b_dec"] + 1)
    assert load_sae(sae.location).hash == sae.hash != load_sae(folder / "config.json").hash


@pytest.mark.parametrize("case", ["saelens_topk", "sparsify_topk"])
def test_a_named_file_is_never_its_neighbour(tmp_path, caplog, case):
    folder, theirs = changed(case, tmp_path, dict), load_sae(folder_of(case)).hash
    [weights] = folder.glob("sae*.safetensors")
    random_sae().save(folder)
    assert load_sae(weights).hash == theirs
    assert load_sae(shutil.copy(weights, folder / "step_9.safetensors")).hash == theirs
    save_file({"sparsity": torch.zeros(128)}, folder / "sparsity.safetensors")
    (folder / "notes.txt").touch()
    for name in ("sparsity.safetensors", "notes.txt"):
        with pytest.raises(LoadError, match=f"{name} is not an SAE's weights"):
            load_sae(folder / name)
    assert not caplog.text
    assert load_sae(folder).hash == random_sae().hash
    assert f"{weights.name}. Opening the first" in caplog.text


@pytest.mark.parametrize("kind", ["BatchTopKSAE", "MatryoshkaBatchTopKSAE"])
def test_batch_topk_of_dictionary_learning_gates_on_its_threshold(tmp_path, kind):
    case = "dictionary_learning_topk"
    path = changed(case, tmp_path, lambda c: c["trainer"].update(dict_class=kind)) / "ae.pt"
    state = torch.load(path, weights_only=True)
    x = load_file(DATA / "sae" / case / "expected.safetensors")["x"]
    scores = (x - state["b_dec"]) @ state["encoder.weight"].T + state["encoder.bias"]
    h = scores * (scores > 0.7)
    decoded = h @ state["decoder.weight"].T + state["b_dec"]
    if kind != "BatchTopKSAE":
        state["W_enc"], state["W_dec"] = (
            state.pop("encoder.weight").T,
            state.pop("decoder.weight").T,
        )
        state |= {"b_enc": state.pop("encoder.bias"), "group_sizes": torch.tensor([32, 96])}
    torch.save(state | {"threshold": torch.tensor(0.7)}, path)
    sae = load_sae(path)
    assert_close(sae.encode(x), h, **TOLERANCE)
    assert_close(sae.decode(h), decoded, **TOLERANCE)
    torch.save(state | {"threshold": torch.tensor(-1.0)}, path)
    with pytest.raises(LoadError, match="before training gave it a threshold"):
        load_sae(path)


@pytest.mark.parametrize(
    ("architecture", "gate"),
    [
        ("batchtopk", {"topk_threshold": torch.tensor(0.7, dtype=torch.float64)}),
        ("jumprelu", {"log_threshold": torch.full((128,), 0.7).log()}),
    ],
)
def test_training_checkpoints_of_saelens_gate_on_their_threshold(tmp_path, architecture, gate):
    case = "saelens_topk_rescale"
    folder = changed(case, tmp_path, lambda c: c.update(architecture=architecture, k=8.5))
    own = load_file(folder_of(case) / "sae_weights.safetensors")
    save_file(own | gate, folder / "sae_weights.safetensors")
    x = load_file(folder / "expected.safetensors")["x"]
    scores = (x - own["b_dec"]) @ own["W_enc"] + own["b_enc"]
    scores *= own["W_dec"].norm(dim=1) if architecture == "batchtopk" else 1
    assert_close(load_sae(folder).encode(x), scores * (scores > 0.7), **TOLERANCE)


def test_reads_saelens_before_version_6(tmp_path):
    def as_of_old(config):
        config.update(architecture="standard", activation_fn_str="topk")
        config["activation_fn_kwargs"] = {"k": config.pop("k")}
        config["hook_name"] = config.pop("metadata")["hook_name"]

    old, new = (
        load_sae(changed("saelens_topk", tmp_path, as_of_old)),
        load_sae(folder_of("saelens_topk")),
    )
    assert (old.hash, old.layer) == (new.hash, new.layer)


def test_names_a_damaged_file_and_a_wrong_folder(tmp_path):
    path = changed("sparsify_topk", tmp_path, dict) / "sae.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["W_dec"][3, 3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(LoadError, match=r"sae\.safetensors: w_dec .* not finite"):
        load_sae(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(LoadError, match=r"Cannot read .*sae\.safetensors"):
        load_sae(path)
    with pytest.raises(LoadError, match=r"Did you mean .*layers\.1\?"):
        load_sae(tmp_path)
    with pytest.raises(LoadError, match="no SAE at"):
        load_sae(tmp_path / "nowhere")


def test_a_hub_path_fetches_one_folder(monkeypatch):
    asked = []

    def fetch(repo, patterns):
        asked.extend(f"{repo}/{pattern}" for pattern in patterns)
        return DATA / "sae" / "sparsify_topk"

    monkeypatch.setattr(formats, "download_existing", fetch)
    sae = load_sae("owner/repo/layers.1")
    assert (sae.layer, sae.location) == (1, "owner/repo/layers.1")
    assert {name.rpartition("/")[0] for name in asked} == {"owner/repo/layers.1"}
    assert load_sae("owner/repo/layers.1/sae.safetensors").hash == sae.hash
    with pytest.raises(LoadError, match=r"no SAE at owner/repo/layers\.1/ae_5\.pt"):
        load_sae("owner/repo/layers.1/ae_5.pt")


def test_our_own_format_round_trips(tmp_path):
    sae = random_sae(layer=3, threshold=torch.full((64,), 0.2), normalization="layer_norm")
    sae.save(tmp_path)
    again = load_sae(tmp_path)
    assert (again.hash, again.layer, again.normalization) == (sae.hash, 3, "layer_norm")
    with pytest.raises(Error, match=r"decode\(h, x\)"):
        again.decode(torch.zeros(64))
