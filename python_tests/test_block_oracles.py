"""LLaDA 2, SDAR, dllm's Qwen3 and DiffusionGemma against their authors' code."""

import json
from dataclasses import replace

import pytest
import torch
from block_support import MASK, ORACLES, cases_of, oracle_engine
from safetensors.torch import load_file
from support import DATA, LAYERS
from torch.testing import assert_close

from dlmengine import Request
from dlmengine.backbones.families import parsed
from dlmengine.loading.backbone import dry_run
from dlmengine.loading.recipe import load_recipe
from dlmengine.runtime import Row
from dlmengine.samplers import Canvas
from dlmengine.tasks.task import make_task

CLOSE = {"atol": 5e-4, "rtol": 0}


def oracle(folder):
    return load_file(DATA / folder / "expected.safetensors")


def each_case(*folders):
    cases = [pytest.param(f, c, id=f"{f}-{c['name']}") for f in folders for c in cases_of(f)]
    return pytest.mark.parametrize(("folder", "case"), cases)


def canvases(engine, prompt, rules, **keywords):
    """The row, and its canvas at the start and after each pass."""
    task = make_task(engine.options(keywords=keywords | {"temperature": 0}), Request(prompt), 0)
    row = Row(replace(task, rules=engine.recipe.rules.model_copy(update=rules)))
    seen = [row.policy.canvas.tolist()]
    seen += [
        row.policy.canvas.tolist()
        for _ in engine.runner.run(None, [row], engine.runner.limits_for([task]))
    ]
    return row, seen


@pytest.mark.parametrize(
    ("folder", "block"), [("llada2", 8), ("sdar", None), ("qwen3-mdlm", None), ("qwen3-bd3lm", 8)]
)
def test_logits_and_residuals(folder, block):
    engine, expected = oracle_engine(folder), oracle(folder)
    ids = expected["input_ids"]
    assert_close(engine.logits(ids, block=block), expected["logits"], **CLOSE)
    states = engine.states(ids, LAYERS, block=block)
    assert_close(states, {n: expected[f"resid.{n}"] for n in LAYERS}, **CLOSE)


@pytest.mark.parametrize("layer", [1, 2])
def test_llada2s_routing(layer):
    engine, expected, routes = oracle_engine("llada2"), oracle("llada2"), []
    experts = engine.model.blocks[layer].mlp.experts
    with experts.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1])):
        engine.logits(expected["input_ids"], block=8)
    [(chosen, weights)] = routes
    chosen, order = chosen.sort(1)
    assert chosen.tolist() == expected[f"experts.{layer}"].flatten(0, -2).tolist()
    wanted = expected[f"expert_weights.{layer}"].flatten(0, -2)
    assert_close(weights.gather(1, order), wanted, **CLOSE)


def test_gemmas_encoder_decoder_and_self_conditioning():
    engine, expected = oracle_engine("diffusiongemma"), oracle("diffusiongemma")
    ids = torch.cat([expected["input_ids"], expected["canvas_ids"]], 1)
    past, model = expected["input_ids"].shape[1], engine.model
    assert_close(engine.logits(ids)[:, past:], expected["logits"], **CLOSE)
    for n, states in engine.states(ids, LAYERS).items():
        assert_close(states[:, :past], expected[f"encoder.resid.{n}"], **CLOSE)
        assert_close(states[:, past:], expected[f"resid.{n}"], **CLOSE)

    feedback = torch.zeros(*ids.shape, model.spec.width, device=model.device)
    feedback[:, past:] = model.feedback(expected["self_conditioning_logits"])
    logits = model.head(model(model.whole(ids)._replace(feedback=feedback)))
    assert_close(logits[:, past:], expected["logits_self_conditioned"], **CLOSE)


def our_settings(folder, case):
    """The recipe, the keywords and the rules that stand for upstream's settings."""
    given = case["settings"]
    if folder.startswith("qwen3"):
        names = {"length": "max_new_tokens", "block": "block_size", "guidance": "cfg_scale"}
        return folder, {"steps": given["steps"]} | {k: given[v] for k, v in names.items()}, {}
    keywords = {"length": given["gen_length"], "block": given["block_length"]}
    if folder == "sdar":
        rule = {
            "low_confidence_static": {"threshold": None},
            "low_confidence_dynamic": {"threshold": given["confidence_threshold"]},
            "sequential": {"order": "sequential"},
        }[given["remasking_strategy"]]
        steps = {"steps": given["denoising_steps"], "top_k": given["top_k"] or None}
        return folder, keywords | rule | steps, {}
    keywords |= {"threshold": given["threshold"], "early_stop": given["eos_early_stop"]}
    if case["sampler"] == "llada2.0":
        return "llada2", keywords | {"steps": given["steps"]}, {}
    keywords["steps"] = given["block_length"] // given["num_to_transfer"]
    keywords["edit_threshold"] = given["editing_threshold"]
    return "llada2.1", keywords, {"reviews": given["max_post_steps"]}


@pytest.mark.parametrize("cache", ["prefix", None])
@each_case(*ORACLES[:4])
def test_every_pass_of_every_case(folder, case, cache):
    recipe, keywords, rules = our_settings(folder, case)
    engine, prompt = oracle_engine(recipe), case["prompt"]
    keywords["cache"] = None if folder == "qwen3-mdlm" else cache
    row, seen = canvases(engine, prompt, rules, **keywords)
    expected = oracle(folder)[f"{case['name']}.trajectory"][:, 0].tolist()
    assert row.passes == case["forward_passes"]
    assert seen[:-1] == [(c + [MASK] * 99)[: len(seen[0])] for c in expected[:-1]]

    # After a stop, upstream leaves masks or cuts, and we repeat the end token.
    ends, output = engine.model.spec.end_ids, case["output"][: keywords["length"]]
    count = next((i + 1 for i, token in enumerate(output) if token in ends), len(output))
    sample = row.sample()
    assert sample.tokens[:count] == output[:count] and len(sample.tokens) == keywords["length"]
    assert sample.finish_reason == ("stop" if output[count - 1] in ends else "length")
    assert MASK not in sample.tokens


@pytest.mark.parametrize("cache", ["prefix", None])
@each_case("diffusiongemma")
def test_every_pass_of_gemmas_cases(folder, case, cache, monkeypatch):
    given, name, expected, inputs = case["settings"], case["name"], oracle(folder), []
    noise, shown = expected[f"{name}.noise"].flatten(0, -2).numpy(), Canvas.shown
    monkeypatch.setattr(Canvas, "noise", lambda self, number, at: noise[number].copy())
    monkeypatch.setattr(
        Canvas, "shown", lambda self, move: inputs.append(self.draft.tolist()) or shown(self, move)
    )
    names = {"hottest": "t_max", "coldest": "t_min", "entropy_bound": "entropy_bound"}
    names |= {"stable_steps": "stability_threshold", "settled_entropy": "confidence_threshold"}
    length, steps = given["max_new_tokens"], given["max_denoising_steps"]
    rules = {ours: given[theirs] for ours, theirs in names.items()}
    row, _ = canvases(
        oracle_engine(folder), case["prompt"], rules, length=length, steps=steps, cache=cache
    )
    assert inputs == expected[f"{name}.canvas"].flatten(0, -2).tolist()
    output = case["output"][:length]
    count = output.index(5) + 1 if name == "eos" else length
    assert row.sample().tokens[:count] == output[:count] and row.passes == case["forward_passes"]


@pytest.mark.parametrize("folder", ORACLES)
def test_the_authors_configs_are_accepted(folder):
    engine = oracle_engine(folder)
    for path in (DATA / folder).rglob("config.json"):
        config = json.loads(path.read_text()) | {"dlmengine_recipe": folder, "mask_token_id": MASK}
        assert parsed(config).spec().family == folder
    assert engine.model.spec.family == folder


@pytest.mark.parametrize(
    ("name", "tensors", "listed"),
    [
        pytest.param(
            "llada2",
            14_813,
            {
                "model.word_embeddings.weight": (157184, 2048),
                "model.layers.0.attention.query_key_value.weight": (3072, 2048),
                "model.layers.0.mlp.up_proj.weight": (5120, 2048),
                "model.layers.19.mlp.gate.expert_bias": (256,),
                "model.layers.19.mlp.experts.255.down_proj.weight": (2048, 512),
            },
            marks=pytest.mark.slow,
        ),
        (
            "sdar",
            3 + 28 * 11,
            {
                "lm_head.weight": (151936, 2048),
                "model.layers.27.self_attn.k_proj.weight": (1024, 2048),
                "model.layers.27.self_attn.q_norm.weight": (128,),
            },
        ),
    ],
)
def test_the_real_configs_give_the_listed_tensors(name, tensors, listed):
    recipe = load_recipe(name)
    config = json.loads((DATA / name / "full-size" / "config.json").read_text())
    assert all(config.setdefault(key, value) == value for key, value in recipe.config.items())
    model, manifest = dry_run(config)
    assert model.device.type == "meta" and len(manifest.shapes) == tensors
    assert listed.items() <= manifest.shapes.items()
    assert name == "sdar" or round(2 * manifest.parameters / 1e9, 1) == 32.5
