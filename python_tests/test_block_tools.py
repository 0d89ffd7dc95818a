"""learn, trace, fit, bench, jobs and graphs on each of the newer models."""

import json
from functools import cache

import pytest
from block_support import MASK, RECIPES, SMALL, whole_checkpoint
from fit_support import corpus_rows, small_settings, write_rows
from support import DATA, random_pack
from test_cli import run
from test_graphs import capture_on_tape, with_graphs

from dlmengine import Engine, Request
from dlmengine.analysis import measure
from dlmengine.bench.run import bench
from dlmengine.errors import InputError
from dlmengine.fit.pipeline import fit
from dlmengine.judges import models as judges
from dlmengine.learning.difference import kl_meter

PACK = random_pack()
# One for each sampler and each kind of noise.
KINDS = ("llada2.1", "qwen3-mdlm", "diffusiongemma", "causal")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    home = tmp_path_factory.mktemp("tools")
    return cache(lambda recipe: whole_checkpoint(recipe, home / recipe))


def loaded(folder, recipe):
    engine = Engine.load(folder, device="cpu")
    engine.sampling = engine.sampling.updated(SMALL[recipe])
    return engine


def with_others_slow(recipes):
    return [pytest.param(r, marks=() if r in recipes else pytest.mark.slow) for r in RECIPES]


@pytest.mark.parametrize("recipe", with_others_slow(["qwen3-bd3lm", "causal"]))
def test_a_learned_pole_steers(folder_of, recipe):
    engine = loaded(folder_of(recipe), recipe)
    pack = engine.learn("early", ["abc fed", "face bad", "a dead bee", "cafe"], ["zyx uv", "xy wz"])
    options = {"length": 8, "seed": 0, "ban_eos": True}
    [plain], [steered] = (
        engine.generate("so", steer={"early": strength}, pack=pack, **options)
        for strength in (0, 3)
    )
    assert steered.tokens != plain.tokens and kl_meter(engine, pack)(1) > 0.1


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_trace_follows_the_sample_that_generate_gives(folder_of, recipe):
    engine = loaded(folder_of(recipe), recipe)
    options = {"steer": "sports", "pack": PACK, "length": 5, "seed": 0, "ban_eos": True}
    trace, [sample] = engine.trace("hello", **options), engine.generate("hello", **options)
    assert trace.sample == sample and trace.activations("sports").any(1).all()
    assert len(trace.canvas) == sample.passes + 1 and "<" in trace.html()
    if recipe != "qwen3-mdlm":
        with pytest.raises(InputError, match="rewrite"):
            engine.rewrite("hello there", "sports", pack=PACK)


@pytest.mark.slow
@pytest.mark.network  # for the judge's embedder
@pytest.mark.parametrize("recipe", KINDS)
def test_a_fit_gives_a_pack_that_steers(folder_of, tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(judges, "Perplexity", lambda device: lambda texts: [9.0] * len(texts))
    engine, corpus = (
        loaded(folder_of(recipe), recipe),
        write_rows(tmp_path / "c.jsonl", corpus_rows()),
    )
    sampling = {"length": 6, "ban_eos": True}
    settings = small_settings(engine, corpus, sampling=sampling, sensitivity=True)
    fit(engine, settings, tmp_path / "run")
    options = {"pack": tmp_path / "run", "seed": 0, **sampling}
    [plain] = engine.generate("a", **options)
    for schedule in ("adaptive", "optimal"):
        [steered] = engine.generate("a", steer={"late": 50}, schedule=schedule, **options)
        assert steered.tokens != plain.tokens

    measure(tmp_path / "run", samples=2)
    has_lens = (tmp_path / "run/measures/lens.json").exists()
    assert has_lens == (recipe not in ("diffusiongemma", "causal"))
    if not has_lens:
        with pytest.raises(InputError, match="no mask token"):
            measure(tmp_path / "run", ["lens"], samples=2)


@pytest.mark.parametrize("recipe", with_others_slow(["causal"]))
def test_bench_times_the_op_against_its_hooks(folder_of, recipe):
    report = bench(length=2, steps=2, rounds=1, model=str(folder_of(recipe)), device="cpu")
    assert {"unsteered", "fused", "dictionary"} <= report["methods"].keys()
    assert report["methods"]["fused"]["forward_passes"] >= 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_job_gives_the_rows_of_generate(folder_of, tmp_path, recipe):
    prompts = [[5, 6, 7], list(range(10, 23))]
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    flags = [
        part for name, v in SMALL[recipe].items() for part in (f"--{name}".replace("_", "-"), v)
    ]
    files = "--model", folder_of(recipe), "--input", rows, "--output", tmp_path / "out.jsonl"
    found = run("generate", *files, *flags, "--length", 5, "--seed", 1, "--json").rows
    expected = loaded(folder_of(recipe), recipe).generate(prompts, length=5, seed=1)
    assert [row["tokens"] for row in found] == [sample.tokens for sample in expected]


def test_the_flags_name_a_recipe_and_a_job_remembers_it(tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": [5, 6]}])
    model = "--model", DATA / "llada2", "--mask-id", MASK
    assert "edit_threshold 0.9" in run("info", *model, "--recipe", "llada2.1").out
    job = "--input", rows, "--output", tmp_path / "out.jsonl", "--length", 2, "--block", 4
    assert run("generate", *model, "--recipe", "llada2.1", *job).status == 0
    record = json.loads((tmp_path / "out.jsonl.job.json").read_text())
    assert record["loading"] == {"recipe": "llada2.1", "mask_id": MASK}
    assert "recipe" in run("generate", *model, "--recipe", "llada2", *job).status


@pytest.mark.parametrize("recipe", ["sdar", "qwen3-bd3lm", "causal"])
def test_replayed_passes_give_the_eager_tokens(folder_of, recipe):
    engine, start = loaded(folder_of(recipe), recipe), list(range(10, 23))
    rows = [Request(start, "sports"), Request([*start, 4], "sports"), Request([7], {}, length=2)]
    options = SMALL[recipe] | {"pack": PACK, "length": 5, "seed": 0}
    static = with_graphs(engine, capture_on_tape)
    assert static.generate(rows, **options) == engine.generate(rows, **options)
    assert static.captures
