"""Telling a checkpoint's recipe and special tokens, and asking where its files do not say."""

import json

import pytest
from block_support import MASK, TINY_CAUSAL, oracle_engine, whole_checkpoint
from support import CHAT_TEMPLATE, DATA, add_tokenizer, copy_checkpoint, write_random_checkpoint

from dlmengine import Engine, Error
from dlmengine.backbones.families import parsed
from dlmengine.loading.opening import check_graphs, open_checkpoint
from dlmengine.loading.recipe import load_recipe, recipe_names

SNAPSHOT = f"models--inclusionAI--LLaDA2.1-flash/snapshots/{'3f' * 20}"


def opened(folder, like, files=None, changes=None, **options):
    """The spec of a folder with a recipe's real config, less what the published ones lack."""
    config = {
        k: v for k, v in load_recipe(like).config.items() if "mask" not in k and k[:3] != "dlm"
    }
    folder.mkdir(parents=True)
    for name, data in ({"config.json": config | (changes or {})} | (files or {})).items():
        (folder / name).write_text(json.dumps(data))
    return parsed(open_checkpoint(folder, **options)[0].config).spec()


@pytest.mark.parametrize("name", recipe_names())
def test_each_recipes_own_hub_name_finds_it(tmp_path, name):
    recipe = load_recipe(name)
    changes = {"mask_token_id": recipe.spec.mask_id} if name in ("llada", "dream") else {}
    assert opened(tmp_path / recipe.model, name, changes=changes) == recipe.spec
    assert recipe.spec.family == name


def test_names_in_the_hubs_cache_and_sdars_block_size(tmp_path):
    assert opened(tmp_path / SNAPSHOT, "llada2").family == "llada2.1"
    assert opened(tmp_path / "SDAR-4B-Chat-b16", "sdar").block == 16
    folder = copy_checkpoint(DATA / "sdar", tmp_path / "m", block_size=8)
    assert Engine.load(folder, device="cpu", mask_id=MASK).sampling.block == 8


def test_the_tokenizer_gives_the_mask_and_the_end_of_a_turn(tmp_path):
    added = [{"content": "<|mask|>", "id": 7}, {"content": "<|role_end|>", "id": 8}]
    spec = opened(
        tmp_path / "a", "llada2", {"tokenizer.json": {"added_tokens": added}}, recipe="llada2"
    )
    assert (spec.mask_id, spec.end_ids) == (7, (156892, 8))
    files = {"added_tokens.json": {"<MASK>": 151670, "<|MASK|>": 151669, "<|im_end|>": 151645}}
    spec = opened(tmp_path / "b", "sdar", files, block_size=8)
    assert spec.block == 8
    assert (spec.mask_id, spec.end_ids) == (151669, (151643, 151645))
    assert opened(tmp_path / "c", "sdar", files, mask_id=5, block_size=4).mask_id == 5


@pytest.mark.parametrize(
    ("name", "like", "changes", "options", "message"),
    [
        ("mine", "llada2", {}, {"mask_id": 5}, "Give recipe=.*'llada2' or 'llada2.1'"),
        ("mine", "qwen3-mdlm", {}, {"mask_id": 5}, "'qwen3-bd3lm' or 'qwen3-mdlm'"),
        ("mine", "sdar", {}, {}, "Give mask_id=.*151669"),
        ("SDAR-cut", "sdar", {"vocab_size": 151700}, {}, "Give mask_id="),
        ("mine", "sdar", {}, {"recipe": "llada2"}, "takes the recipe 'sdar', not 'llada2'"),
        ("mine", "sdar", {}, {"recipe": "sdr"}, "Unknown recipe 'sdr'. Did you mean 'sdar'"),
        ("mine", "sdar", {}, {"mask_id": -1}, "mask_id must be from 0"),
        ("sdar-wiki-b16", "sdar", {}, {"mask_id": 5}, "Give block_size="),
        ("mine", "causal", {}, {"block_size": 4}, "block_size is for SDAR"),
        ("sdar", "sdar", {}, {"mask_id": 151936}, "151936 is not in the vocabulary"),
        ("mine", "causal", {}, {"mask_id": 5}, "no mask token that mask_id could set"),
        ("LLaDA2.2-mini", "llada2", {}, {}, "is LLaDA 2.2"),
        ("LLaDA2.1-mine", "llada2", {"expert_capacity": 48}, {}, "is LLaDA 2.2"),
        ("mine", "llada", {"num_experts": 64}, {}, "is LLaDA-MoE"),
        ("mine", "sdar", {"model_type": "sdar_moe"}, {}, "is SDAR's MoE"),
        ("llada2", "llada2", {"n_group": 7}, {}, "num_experts does not fit n_group"),
        ("llada2", "llada2", {"score_function": "softmax"}, {}, "score_function"),
        ("mine", "causal", {"rope_scaling": {"rope_type": "yarn"}}, {}, "yarn"),
        ("mine", "causal", {"mlp_bias": True}, {}, "mlp_bias"),
    ],
)
def test_what_cannot_be_told_or_run_is_named(tmp_path, name, like, changes, options, message):
    with pytest.raises(Error, match=message):
        opened(tmp_path / name, like, changes=changes, **options)


def test_the_options_are_recorded_and_graphs_refuse_experts():
    engine = Engine.load(DATA / "llada2", device="cpu", recipe="llada2.1", mask_id=MASK)
    assert engine.loading == {"recipe": "llada2.1", "mask_id": MASK}
    check_graphs(load_recipe("sdar").config, True)
    with pytest.raises(Error, match="mixture of experts"):
        check_graphs(load_recipe("llada2").config, True)


def test_dllm_chats_without_thinking(tmp_path):
    folder = whole_checkpoint("qwen3-bd3lm", tmp_path / "Qwen3-0.6B-diffusion-bd3lm-v0.1")
    template = "{{ messages[0].content }}{% if enable_thinking is false %}x{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    engine = Engine.load(folder, device="cpu")
    assert engine.sampling.chat and engine.codec.encode("a", True).ids == engine.codec.ids("ax")


def test_gemma_reads_the_config_that_transformers_saves_and_its_sampler(tmp_path):
    folder = copy_checkpoint(DATA / "diffusiongemma", tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    own = {"head_dim": text.pop("global_head_dim")}
    own["num_key_value_heads"] = text.pop("num_global_key_value_heads")
    text["per_layer_config"] = {"2": own}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"max_denoising_steps": 7, "t_min": 0.2, "sampler_config": {"entropy_bound": 3}}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    engine = Engine.load(folder, device="cpu")
    assert (engine.sampling.steps, engine.sampling.block) == (7, 8)
    rules = engine.recipe.rules
    assert (rules.coldest, rules.hottest, rules.entropy_bound) == (0.2, 0.8, 3)


def with_template(folder, family="llada", template=CHAT_TEMPLATE, **config):
    if family in ("llada", "dream"):
        return add_tokenizer(copy_checkpoint(DATA / family, folder, **config), template, None)
    config = TINY_CAUSAL | {"model_type": family} | config
    return add_tokenizer(write_random_checkpoint(folder, config), template, None)


@pytest.mark.parametrize(
    ("name", "files", "is_chat"),
    [
        ("LLaDA-8B-Instruct", {}, True),
        ("LLaDA-8B-Base", {}, False),
        ("llada-instruct", {"template": None}, False),
        ("mine", {"dlmengine_prompt_format": "chat"}, True),
        ("mine", {"family": "llama"}, True),
        ("mine", {"family": "qwen3", "template": CHAT_TEMPLATE + "<|91|>"}, True),
        ("Qwen2.5-0.5B", {"family": "qwen2", "template": CHAT_TEMPLATE + "<|91|>"}, False),
    ],
)
def test_chat_is_decided_by_the_files_or_a_published_name(tmp_path, caplog, name, files, is_chat):
    engine = Engine.load(with_template(tmp_path / name, **files), device="cpu")
    found, wanted = (engine.generate("a", length=4, seed=0, **k) for k in ({}, {"chat": is_chat}))
    assert engine.sampling.chat is is_chat and found == wanted and not caplog.text


def test_otherwise_a_text_prompt_asks(tmp_path):
    folder, ask = with_template(tmp_path / "llada-wiki-it"), {"length": 4, "seed": 0}
    engine = Engine.load(folder, device="cpu")
    with pytest.raises(Error, match=r"llada-wiki-it has a chat template.*--prompt-format"):
        engine.generate("a", **ask)
    assert len(engine.generate([[5], "a[MASK]", [{"role": "user", "content": "a"}]], **ask)) == 3
    for kind in ("chat", "plain"):
        told = Engine.load(folder, device="cpu", prompt_format=kind)
        assert told.generate("a", **ask) == engine.generate("a", chat=kind == "chat", **ask)
    with pytest.raises(Error, match="Unknown prompt format 'caht'"):
        Engine.load(folder, prompt_format="caht")


def test_chat_checkpoints_get_their_authors_settings(tmp_path):
    llada = Engine.load(with_template(tmp_path / "LLaDA-1.5")).sampling
    assert (llada.length, llada.block, llada.temperature) == (128, 32, 0)
    dream = Engine.load(with_template(tmp_path / "Dream-v0-Instruct-7B", "dream")).sampling
    assert (dream.temperature, dream.top_p, dream.order) == (0.2, 0.95, "entropy")


@pytest.mark.parametrize(
    ("name", "length"), [("llada", 70), ("dream", 70), ("qwen3-mdlm", 140), ("qwen3-bd3lm", 140)]
)
def test_steps_follow_the_length(tiny_engine, name, length):
    engine = oracle_engine(name) if "qwen" in name else tiny_engine(name)
    assert engine.sampling.steps is None
    assert engine.generate([5, 9], length=length, seed=0, ban_eos=True)[0].passes == length


def test_the_tokenizers_end_token_ends_a_row(tmp_path):
    folder, ask = with_template(tmp_path, "qwen3", None), {"length": 6, "temperature": 0}
    engine = Engine.load(folder, device="cpu")
    end = engine.generate([5], **ask)[0].tokens[2]
    settings = {"eos_token": engine.tokenizer.convert_ids_to_tokens(end)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    engine = Engine.load(folder, device="cpu")
    [sample] = engine.generate([5], **ask)
    assert engine.model.spec.end_ids == (91, end)
    assert sample.finish_reason == "stop" and sample.passes <= 3
