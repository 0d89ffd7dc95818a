"""Checkpoints in folders and on the hub, whole and damaged."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, MODELS, PAPER_MODELS, copy_checkpoint, random_pack

from dlmengine import Engine, Error
from dlmengine.errors import LoadError
from dlmengine.loading import checkpoint, device
from dlmengine.loading.backbone import dry_run
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.recipe import load_recipe, locate

IDS = [[5, 9, 30, 2]]


def load(source, **options):
    return Engine.load(source, **{"device": "cpu"} | options)


def rewritten(folder, change):
    """The tiny MDLM, with `change` applied to its tensors."""
    copy_checkpoint(DATA / "mdlm", folder)
    tensors = load_file(DATA / "mdlm" / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "tensors", "parameters"),
    [
        ("mdlm", 131, 169_627_218),
        ("sedd", 131, 169_627_218),
        ("llada", 291, 16_031_162_368 // 2),
        ("dream", 339, 15_231_233_024 // 2),
    ],
)
def test_real_shapes_give_the_published_counts(family, tensors, parameters):
    model, manifest = dry_run(load_recipe(family).config)
    assert model.device.type == "meta"
    buffers = sum(shape[0] for name, shape in manifest.shapes.items() if "inv_freq" in name)
    assert (len(manifest.shapes), manifest.parameters - buffers) == (tensors, parameters)
    assert max(load_recipe(family).fit["layers"]) < model.spec.depth


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("backbone.blocks.1.mlp.0.bias"), "blocks.1.mlp.0.bias is missing"),
        (lambda t: t.update(stray=torch.zeros(2)), "stray is not expected"),
        (
            lambda t: t.update({"backbone.blocks.2.norm1.weight": torch.zeros(31)}),
            r"blocks.2.norm1.weight is \[31\], not \[32\]",
        ),
    ],
)
def test_names_a_missing_extra_or_misshapen_tensor(tmp_path, change, message):
    with pytest.raises(LoadError, match=message):
        load(rewritten(tmp_path / "model", change))


@pytest.mark.parametrize(
    ("family", "switch", "message"),
    [
        ("llada", {"alibi": True}, "alibi is True"),
        ("llada", {"weight_tying": True}, "weight_tying"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("llada", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llada", {"mask_token_id": 96}, "special token 96"),
        ("dream", {"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ("dream", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.type is 'yarn'"),
        ("dream", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type"),
        ("dream", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llada", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_parameters"),
        ("llada", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ("dream", {"rope_theta": None}, "rope_theta is missing"),
        ("dream", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("dream", {"attention_bias": True}, "attention_bias"),
        ("roberta", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("roberta", {"add_cross_attention": True}, "add_cross_attention"),
        ("llada", {"quantization_config": {"quant_method": "gptq"}}, r"quantised \(gptq\)"),
        ("mdlm", {"quantization": {"bits": 4}}, "has quantization: .* quantised"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window"),
        ("dream", {"hidden_act": "gelu"}, "hidden_act"),
        ("sedd", {"graph": {"type": "uniform"}}, "graph.type is 'uniform'"),
        ("sedd", {"noise": {"type": "geometric"}}, "noise.type"),
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("roberta", {"num_attention_heads": 5}, "5 heads do not divide 32"),
        ("mdlm", {"cond_dim": None}, "cond_dim"),
        ("mdlm", {"model_type": "gpt2"}, "model_type is 'gpt2'.*mdlm"),
    ],
)
def test_refuses_a_config_switch_by_name(tiny, tmp_path, family, switch, message):
    with pytest.raises(LoadError, match=message):
        load(copy_checkpoint(tiny[family], tmp_path / "model", **switch))


@pytest.mark.parametrize("is_torn", [False, True])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llada", "model-00003-of-00006.safetensors"),
        ("mdlm", "model.safetensors"),
        ("mdlm", "config.json"),
    ],
)
def test_names_a_missing_or_torn_file(tmp_path, family, name, is_torn):
    path = copy_checkpoint(DATA / family, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-20]) if is_torn else path.unlink()
    with pytest.raises(LoadError, match=name):
        load(path.parent)


class Marker:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_runs_no_code_from_a_checkpoint(tmp_path):
    folder, marker = copy_checkpoint(DATA / "sedd", tmp_path / "model"), tmp_path / "ran"
    torch.save({"weight": Marker(marker)}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"pytorch_model\.bin"):
        load(folder)
    assert not marker.exists()


def test_a_model_too_large_gets_both_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    (tmp_path / "config.json").write_text(json.dumps(load_recipe("llada").config))
    with pytest.raises(LoadError, match=r"needs 32\.1 GB in float32, but cpu has 8\.0 GB free"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/pod/app", "", "memory.max", "memory.current", ""),
        ("4:memory:/pod/app", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, usage, prefix):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for group, size in (("pod", "5000"), ("pod/app", "max")):
        (at := tmp_path / folder / group).mkdir(parents=True)
        stat = f"anon 9\n{prefix}inactive_file 200\n{prefix}active_file 30\n"
        for name, text in ((limit, size), (usage, "4000"), ("memory.stat", stat)):
            (at / name).write_text(text)
    monkeypatch.setattr(device, "CGROUPS", tmp_path)
    monkeypatch.setattr(device, "OWN_CGROUPS", tmp_path / "own")
    assert device.free_memory(torch.device("cpu")) == 1230


def test_layout_and_dtype_change_neither_logits_nor_fingerprint(tiny_engine, tmp_path):
    sharded = Checkpoint(DATA / "dream")
    tensors = {name: sharded.read(name).float() for name in sharded.contents}
    (tmp_path / "config.json").write_text(json.dumps(sharded.config))
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    single, expected = load(tmp_path), tiny_engine("dream")
    assert torch.equal(single.logits(IDS), expected.logits(IDS))
    assert single.identity.matches(expected.identity)
    assert load(tmp_path, dtype="bfloat16").identity.matches(expected.identity)
    assert not tiny_engine("llada").identity.matches(expected.identity)


@pytest.mark.parametrize("family", MODELS)
def test_a_loaded_model_no_longer_depends_on_its_files(tiny, tmp_path, family):
    folder = copy_checkpoint(tiny[family], tmp_path / family)
    engine = load(folder)
    before = engine.logits(IDS)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert torch.equal(engine.logits(IDS), before)


@pytest.mark.parametrize("family", MODELS)
def test_a_bare_folder_generates_from_ids(tiny, family):
    engine = load(tiny[family])
    sample = engine.generate([5, 6, 7], length=4)[0]
    assert (engine.dtype, engine.pack, sample.text) == (torch.float32, None, None)
    assert len(sample.tokens) == 4
    with pytest.raises(Error, match="no tokenizer"):
        engine.generate("text")


def test_a_folder_loads_when_its_familys_tokenizer_cannot_be_fetched(monkeypatch, caplog):
    def offline(repo, *_):
        raise LoadError(f"Cannot read {repo}")

    monkeypatch.setattr(checkpoint, "download_first", offline)
    monkeypatch.setitem(load_recipe("mdlm").config, "vocab_size", 65)
    assert load(DATA / "mdlm").tokenizer is None
    assert "token ids only" in caplog.text and "gpt2" in caplog.text


def test_dreams_tokenizer_loads_without_its_code(tmp_path):
    folder = copy_checkpoint(DATA / "dream", tmp_path / "dream")
    vocabulary = {token: i for i, token in enumerate(["h", "i", "Ġ", "hi", "<|endoftext|>"])}
    settings = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["a.B", None]}}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\nh i\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load(folder).codec.ids("hi i") == [3, 2, 1]


def test_a_name_means_its_hub_id_unless_a_folder_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate("llada") == "GSAI-ML/LLaDA-8B-Base"
    copy_checkpoint(DATA / "mdlm", tmp_path / "llada")
    assert load("llada").model.spec.family == "mdlm"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "./nowhere"}, "no checkpoint folder at ./nowhere"),
        ({"revision": "v2"}, "is a folder, so it has no revision"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"device": "meta"}, "sees no such GPU"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"dtype": "float64"}, "Unknown dtype 'float64'"),
        ({"graphs": True}, "need a CUDA device"),
        ({"pack": "nowhere.safetensors"}, "no pack at nowhere.safetensors"),
    ],
)
def test_names_a_bad_option(options, message):
    with pytest.raises(Error, match=message):
        load(**{"source": DATA / "mdlm"} | options)


def test_a_cached_model_opens_in_silence(default_engine, capfd):
    found = Checkpoint("FacebookAI/roberta-base", default_engine.identity.revision)
    assert [path.name for path in found.files] == ["model.safetensors"]
    assert len(found.revision) == 40
    assert not capfd.readouterr().err


def test_offline_a_cached_model_opens_in_silence_and_another_is_named(default_engine):
    code = """
from dlmengine import Error
from dlmengine.loading.checkpoint import Checkpoint
print(Checkpoint("FacebookAI/roberta-base").files[0].name)
try:
    Checkpoint("nobody/nothing")
except Error as error:
    print(error)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True)
    weights, message = result.stdout.decode().splitlines()
    assert (weights, result.stderr) == ("model.safetensors", b"")
    assert "nobody/nothing" in message and "did not download" in message


@pytest.mark.checkpoints
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_the_real_checkpoint_writes_and_steers(name):
    engine = Engine.load(name)
    spec = engine.model.spec
    ids = engine.codec.encode("The capital of France is[MASK]. It lies on the Seine.", False).ids
    logits = engine.logits([ids])[0, ids.index(spec.mask_id) - spec.shift, : spec.mask_id]
    assert " Paris" in [engine.tokenizer.decode([i]) for i in logits.topk(5).indices.tolist()]

    pack = random_pack(spec.width, engine.recipe.fit["layers"])
    plain, steered = (
        engine.generate("I think", steer={"sports": a}, pack=pack, length=16, steps=16, seed=0)[0]
        for a in (0, 200)
    )
    assert plain.text.startswith("I think") and spec.mask_id not in plain.tokens
    assert steered.tokens != plain.tokens
