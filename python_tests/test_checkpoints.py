"""Nothing in a checkpoint's folder that changes the maths is ignored: keys, adapters, indices."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from block_support import TINY_CAUSAL
from safetensors.torch import save_file
from support import DATA, MODELS, add_tokenizer, copy_checkpoint, write_random_checkpoint
from torch.testing import assert_close

from dlmengine import Engine, Pack
from dlmengine.backbones.families import parsed
from dlmengine.errors import InputError, LoadError
from dlmengine.loading import tensors as tensor_files
from dlmengine.loading.checkpoint import Checkpoint

IDS = [list(range(3, 63, 2))]
CLOSE = {"atol": 5e-4, "rtol": 0}


def logits(folder):
    return Engine.load(folder, device="cpu").logits(IDS)


def tensors_of(folder):
    stored = Checkpoint(folder)
    return {name: stored.read(name).float().clone() for name in stored.contents}


def saved(folder, like, tensors, **changes):
    folder.mkdir()
    config = json.loads((like / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", MODELS)
def test_keys_that_the_publisher_does_not_read_draw_nothing(tiny, tmp_path, caplog, family):
    folder = copy_checkpoint(tiny[family], tmp_path / "m", ep_size=1, micro_forward=True, off=None)
    (folder / "generation_config.json").write_text('{"output_attentions": false, "num_beams": 4}')
    assert torch.equal(logits(folder), logits(tiny[family])) and not caplog.text


def test_all_that_transformers_saves_for_roberta_is_accepted():
    assert parsed(transformers.RobertaConfig().to_dict()).spec().depth == 12


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 100},
    ],
)
def test_rope_scaling_is_applied_as_transformers_does(tmp_path, key, rope):
    """Dream is Qwen2 with no causal mask."""
    config = Checkpoint(DATA / "dream").config
    shape = {k: v for k, v in config.items() if k.endswith(("_size", "_eps", "heads", "_layers"))}
    theirs = transformers.Qwen2Config(**shape, rope_theta=50.0, rope_scaling=dict(rope))
    model = transformers.Qwen2ForCausalLM(theirs).eval()
    model.load_state_dict(tensors_of(DATA / "dream"))
    expected = model(torch.tensor(IDS), torch.zeros(1, 1, 30, 30)).logits.detach()
    folder = copy_checkpoint(DATA / "dream", tmp_path / "m", **{key: rope | {"rope_theta": 50}})
    assert_close(logits(folder), expected, **CLOSE)


def test_a_window_that_is_switched_off_is_harmless(tmp_path):
    folder = copy_checkpoint(DATA / "dream", tmp_path / "m", sliding_window=4)
    assert torch.equal(logits(folder), logits(DATA / "dream"))


def test_quantised_tensors_are_refused_though_no_config_says_so(tmp_path):
    tensors = tensors_of(DATA / "dream")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    with pytest.raises(LoadError, match=r"lm_head\.weight is quantised to torch\.float8"):
        logits(saved(tmp_path / "m", DATA / "dream", tensors))


def test_a_stored_head_that_is_said_to_be_tied_must_be(tiny, tmp_path):
    tensors = tensors_of(tiny["roberta"])
    tensors["lm_head.decoder.weight"] = tensors["roberta.embeddings.word_embeddings.weight"].clone()
    assert torch.equal(
        logits(saved(tmp_path / "same", tiny["roberta"], tensors)), logits(tiny["roberta"])
    )
    tensors["lm_head.decoder.weight"][-1] += 1
    with pytest.raises(LoadError, match=r"lm_head\.decoder\.weight differs"):
        logits(saved(tmp_path / "other", tiny["roberta"], tensors))
    with pytest.raises(LoadError, match=r"lm_head\.weight differs"):
        logits(copy_checkpoint(DATA / "dream", tmp_path / "dream", tie_word_embeddings=True))


def test_a_whole_file_wins_over_leftover_shards_and_says_so(tmp_path, caplog):
    doubled = {name: 2 * tensor for name, tensor in tensors_of(DATA / "dream").items()}
    expected = logits(whole := saved(tmp_path / "whole", DATA / "dream", doubled))
    both = copy_checkpoint(DATA / "dream", tmp_path / "both")
    shutil.copy(whole / "model.safetensors", both)
    shutil.copy(both / "model.safetensors.index.json", whole)
    assert torch.equal(logits(both), expected) and torch.equal(logits(whole), expected)
    assert caplog.text.count("not the shard index") == 2


def test_names_a_lost_index_and_a_tensor_in_two_shards(tmp_path):
    folder = copy_checkpoint(DATA / "dream", tmp_path / "m")
    first, second, *_ = sorted(folder.glob("model-*"))
    shutil.copy(first, second)
    with pytest.raises(LoadError, match="is in two shards"):
        logits(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(LoadError, match=r"has shards, but their index, .* is missing"):
        logits(folder)


def digest(folder, **options):
    return Engine.load(folder, device="cpu", **options).digest


def test_the_digest_ignores_the_folder_the_shards_and_harmless_keys(tmp_path):
    stored = Checkpoint(DATA / "dream")
    tensors = {name: stored.read(name) for name in stored.contents}
    single = saved(tmp_path / "m", DATA / "dream", tensors, use_cache=False, _name_or_path="x")
    assert (
        digest(single) == digest(DATA / "dream", dtype="bfloat16") == "9a6126d3d521e943"
    )  # jobs store it


def test_the_digest_changes_with_any_weight_setting_or_token(tmp_path):
    like, tensors = DATA / "dream", tensors_of(DATA / "dream")
    folders = [saved(tmp_path / "plain", like, tensors)]
    folders.append(saved(tmp_path / "theta", like, tensors, rope_theta=7))
    for name, template in (("text", None), ("chat", "a"), ("other", "b")):
        folders.append(add_tokenizer(saved(tmp_path / name, like, tensors), template))
    for alpha in (8, 9):
        folders.append(saved(tmp_path / f"lora{alpha}", like, tensors))
        add_adapter(folders[-1], tensors, lambda name: 2, lora_alpha=alpha)
    tensors["lm_head.weight"][-1, -1] *= 1 + 1e-6
    folders.append(saved(tmp_path / "weight", like, tensors))
    assert len(set(map(digest, folders))) == len(folders)


def test_the_digest_never_describes_files_other_than_those_loaded(tmp_path):
    tensors = tensors_of(DATA / "dream")
    folder = saved(tmp_path / "m", DATA / "dream", tensors)
    asked, unasked = Engine.load(folder, device="cpu"), Engine.load(folder, device="cpu")
    before = asked.digest
    save_file({name: -t for name, t in tensors.items()}, folder / "model.safetensors")
    assert asked.digest == before
    with pytest.raises(LoadError, match="changed after it was loaded"):
        _ = unasked.digest


def test_a_pack_tells_retrained_embeddings_apart_and_an_older_one_still_fits(tmp_path):
    tensors, identity = tensors_of(DATA / "dream"), Engine.load(DATA / "dream").identity
    pack = Pack.from_vectors({"a": {1: torch.ones(32)}})
    replace(pack, model=identity).save(path := tmp_path / "pack.safetensors")
    tensors["model.embed_tokens.weight"][50] += 1
    retrained = saved(tmp_path / "m", DATA / "dream", tensors)
    with pytest.raises(LoadError, match="made for another model"):
        Engine.load(retrained, path)
    older = replace(pack, model=identity.model_copy(update={"row_fingerprint": None}))
    assert Engine.load(DATA / "dream", older).pack is older


def test_a_header_is_not_parsed_again_for_each_tensor(monkeypatch):
    opened, real = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *a: opened.append(a[0]) or real(*a))
    logits(DATA / "mdlm")
    assert len(opened) == 2


def add_adapter(folder, tensors, scale_of, extra=None, **config):
    """Save a random adapter of rank 4 for some of `tensors`, and return them merged."""
    generator, merged, adapter = torch.Generator().manual_seed(0), dict(tensors), dict(extra or {})
    for name in [n for n in tensors if n.endswith(("q_proj.weight", "up_proj.weight"))]:
        down, up = (torch.randn(4, n, generator=generator) / 8 for n in tensors[name].shape[::-1])
        merged[name] = tensors[name] + scale_of(name) * up.T @ down
        stem = name.removesuffix("weight")
        adapter |= {f"{stem}lora_A.weight": down, f"{stem}lora_B.weight": up.T.contiguous()}
    folder.mkdir(exist_ok=True)
    stored = {f"base_model.model.{name}": tensor for name, tensor in adapter.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "velora_config": None} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged | (extra or {})


@pytest.mark.parametrize(
    ("family", "config", "scale_of"),
    [
        ("llada", {}, lambda name: 2),
        ("dream", {"use_rslora": True}, lambda name: 4),
        (
            "dream",
            {"alpha_pattern": {"1.self_attn.q_proj": 2, "proj": 99}},
            lambda name: 0.5 if "1.self_attn" in name else 2,
        ),
    ],
)
@pytest.mark.parametrize("is_alone", [False, True])
def test_lora_merges_into_the_weights_beside_it_or_its_bases(
    tmp_path, caplog, family, config, scale_of, is_alone
):
    folder = tmp_path / "m" if is_alone else copy_checkpoint(DATA / family, tmp_path / "m")
    base = str(DATA / family) if is_alone else "./elsewhere"
    whole = {"model.norm.weight": torch.full((32,), 0.5)} if family == "dream" else {}
    tensors = add_adapter(
        folder, tensors_of(DATA / family), scale_of, whole, base_model_name_or_path=base, **config
    )
    adapted, merged, plain = (
        Engine.load(at, device="cpu")
        for at in (folder, saved(tmp_path / "merged", DATA / family, tensors), DATA / family)
    )
    assert_close(adapted.logits(IDS), merged.logits(IDS), **CLOSE)
    assert not adapted.identity.matches(plain.identity) and not caplog.text


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"use_new_variant": True}, {}, "turns on use_new_variant"),
        ({}, {"model.embed_tokens.lora_embedding_A": torch.ones(4, 96)}, "no lora_B"),
        ({}, {"lm_head.lora_A.weight": torch.ones(4, 32)}, "no lora_B"),
        ({}, {"lm_head.weight": torch.ones(96, 16)}, "made for another model"),
        ({}, {"lm_head.weight": torch.ones(99, 32)}, r"embed_tokens.weight is \[96, 32\]"),
        ({"base_model_name_or_path": "./gone"}, {}, "base cannot be had.*gone.*--base"),
        ({"base_model_name_or_path": None}, {}, "names no model"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, config, extra, message):
    config = {"base_model_name_or_path": str(DATA / "dream")} | config
    add_adapter(tmp_path, tensors_of(DATA / "dream"), lambda name: 2, extra, **config)
    with pytest.raises(LoadError, match=message):
        logits(tmp_path)


@pytest.mark.parametrize("lost", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_refused(tmp_path, lost):
    folder = copy_checkpoint(DATA / "dream", tmp_path / "m")
    add_adapter(folder, tensors_of(DATA / "dream"), lambda name: 2)
    (folder / lost).unlink()
    with pytest.raises(LoadError, match=f"{lost} is missing"):
        logits(folder)


def test_a_base_that_has_moved_can_be_named(tmp_path):
    tensors = add_adapter(
        tmp_path / "m", tensors_of(DATA / "dream"), lambda name: 2, base_model_name_or_path="./gone"
    )
    engine = Engine.load(tmp_path / "m", device="cpu", base=DATA / "dream")
    again = Engine.load(engine.source, device="cpu", **engine.loading)
    assert_close(again.logits(IDS), logits(saved(tmp_path / "x", DATA / "dream", tensors)), **CLOSE)
    with pytest.raises(InputError, match="base is for adapters"):
        Engine.load(DATA / "dream", base=DATA / "dream")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("case", ["head", "embedding", "added", "tokens", "lora"])
def test_an_adapter_may_change_the_embedding_and_the_head(tmp_path, case, is_tied):
    base = write_random_checkpoint(
        tmp_path / "base", TINY_CAUSAL | {"tie_word_embeddings": is_tied}
    )
    tensors, name, config = tensors_of(base), "model.embed_tokens", {}
    table = tensors[f"{name}.weight"]
    head = tensors.get("lm_head.weight", table)
    new, other = torch.randn(2, 99, 32, generator=torch.Generator().manual_seed(0)) / 4
    if case == "head":
        extra = {"lm_head.weight": new[:96], "lm_head.modules_to_save.weight": new[:96]}
        extra["lm_head.original_module.weight"], head = head, new[:96]
    elif case == "embedding":
        config["modules_to_save"], table = ["embed_tokens"], new[:96]
        extra = {f"{name}.weight": table}
    elif case == "added":
        table, head = new, new if is_tied else other
        extra = {f"{name}.weight": table, "lm_head.weight": head}
    elif case == "tokens":
        config["trainable_token_indices"] = [5, 7]
        extra = {f"{name}.token_adapter.trainable_tokens_delta": new[:2]}
        table = table.index_copy(0, torch.tensor([5, 7]), new[:2])
        head = table if is_tied else head
    else:
        down, up = new[:96, :4].T, other[:4].T
        extra = {f"{name}.lora_embedding_A": down, f"{name}.lora_embedding_B": up}
        table = table + 2 * (up @ down).T
    extra = {key: tensor.contiguous().clone() for key, tensor in extra.items()}
    config["base_model_name_or_path"] = str(base)
    merged = add_adapter(tmp_path / "m", tensors, lambda name: 2, extra, **config)
    merged = {key: merged[key] if key not in extra else tensors[key] for key in tensors}
    merged |= {f"{name}.weight": table.clone(), "lm_head.weight": head.clone()}
    whole = saved(tmp_path / "x", base, merged, tie_word_embeddings=False, vocab_size=len(table))
    assert_close(logits(tmp_path / "m"), logits(whole), **CLOSE)
