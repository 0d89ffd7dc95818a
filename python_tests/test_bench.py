"""The benchmark's baselines do the work that they stand for. Nothing here asserts a time."""

import json
import math
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from support import DATA, MODELS, PAPER_MODELS, random_pack
from typer.testing import CliRunner

from dlmengine.backbones.base import noise_level
from dlmengine.bench import hooks, run
from dlmengine.bench.memory import peak_bytes
from dlmengine.bench.modes import mode_workloads
from dlmengine.bench.run import verdict
from dlmengine.bench.setup import load_setup
from dlmengine.bench.timing import ratio, turn_order
from dlmengine.bench.workload import HOOKS, OURS, PUBLISHED, Workload, run_interleaved
from dlmengine.cli import app
from dlmengine.errors import InputError, NumericError
from dlmengine.steering.pack import Pack

CPU, STEER = torch.device("cpu"), list(hooks.ATTRIBUTES)


@pytest.fixture(scope="module")
def setup(tiny):
    """Call with a family. Its pack's attributes overlap, and it steers the last block too."""

    def load(family):
        return replace(load_setup(str(tiny[family]), device="cpu"), pack=random_pack())

    return cache(load)


def states(dtype=torch.float32):
    return torch.randn(2, 400, 48, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("family", MODELS)
def test_hooks_write_the_tokens_that_the_engine_does(setup, family):
    own = setup(family)
    work = Workload(own, 3, length=8, steps=8)
    samples = own.engine.generate(
        [work.prompt] * 3, steer=own.steer, pack=own.pack, seed=5, length=8, steps=8
    )
    expected = [sample.tokens for sample in samples]
    for name in ("fused", "dictionary", "columns"):
        assert work.method(name).run(5).tokens == expected
    assert work.method("unsteered").run(5).tokens != expected

    linear = Workload(replace(own, pack=replace(own.pack, gate="linear")), 3, length=8, steps=8)
    assert work.method("vector").run(5).tokens == linear.method("fused").run(5).tokens
    assert not any(block._forward_hooks for block in own.engine.model.blocks)


@pytest.mark.parametrize("family", ["mdlm", "llada"])
def test_hooks_pass_the_check_in_bfloat16(family):
    work = Workload(load_setup(str(DATA / family), None, "cpu", "bfloat16"), length=8)
    for kind in HOOKS:
        (hook,) = work.hooks(kind).values()
        assert {held.dtype for held in vars(hook).values()} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["idle", "unclamped", "one attribute", "not finite"])
def test_a_wrong_hook_is_caught(fault, dtype):
    pack = hooks.random_pack(48, [0])
    vector = hooks.VectorHook(pack, STEER, 0, CPU, dtype)
    edit = {
        "idle": lambda x: x,
        "unclamped": lambda x: vector(x),
        "one attribute": hooks.ColumnsHook(pack, STEER[0], 0, CPU, dtype),
        "not finite": lambda x: x * math.nan,
    }[fault]
    with pytest.raises(NumericError, match="The wrong hook differs from the op at layer 0"):
        hooks.check_edit("wrong", edit, pack, STEER, 0, states(dtype), dtype)


@pytest.mark.parametrize("density", [0.02, 0.5, 1])
def test_random_features_are_as_stated(density):
    pack = hooks.random_pack(48, [0], density=density)
    own, shifts = pack.layers[0], hooks.shifts(pack, STEER, 0)
    assert (int((shifts > 0).sum()), int((shifts < 0).sum())) == (60, 60)
    active = (states() @ own.w_enc.T + own.b_enc > 0).float().mean()
    assert float(active) == pytest.approx(density, abs=0.005)


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("steps", [5, 12, 20])
def test_published_samplers_follow_our_trajectory(setup, family, steps):
    work = Workload(setup(family), 2, length=12, steps=steps, temperature=0.0)
    for theirs, ours in (("published", "unsteered"), ("published-dictionary", "fused")):
        result = work.method(theirs).run()
        assert result.tokens == work.method(ours).run().tokens
        assert result.passes == steps


@pytest.mark.parametrize("family", PAPER_MODELS)
def test_published_samplers_follow_our_law(setup, family):
    """A two-sample chi-square on whole samples, which also sees the order of reveals."""
    rows = 4000
    work = Workload(setup(family), rows, length=2, steps=3)
    theirs, ours = (torch.tensor(work.method(n).run().tokens) for n in ("published", "unsteered"))

    def excess(a, b):
        kinds = torch.cat([a, b]).unique(dim=0, return_inverse=True)[1]
        counts = torch.stack([k.bincount(minlength=int(kinds.max()) + 1) for k in kinds.chunk(2)])
        counts = counts[:, counts.sum(0) >= 6]
        chi_square, cells = ((counts[0] - counts[1]) ** 2 / counts.sum(0)).sum(), counts.shape[1]
        return float(chi_square - cells) / math.sqrt(2 * cells)  # in standard deviations

    for columns in ([0], [1], [0, 1]):
        assert excess(theirs[:, columns], ours[:, columns]) < 4
    # The test can tell: a slightly colder sampler fails it.
    colder = Workload(work.setup, rows, length=2, steps=3, temperature=0.55).method("unsteered")
    assert excess(theirs[:, :1], torch.tensor(colder.run().tokens)[:, :1]) > 4


def test_published_mdlm_reuses_its_last_pass(setup):
    method = Workload(setup("mdlm"), length=4, steps=200).method("published")
    # At most one after each reveal, and the first, and noise removal.
    assert 2 <= method.run().passes <= 6
    assert method.expected_passes == 5


def test_random_sedd_reveals_at_a_trained_models_rate():
    own = load_setup("sedd", device="cpu", random_weights=True, depth=1)
    ids = torch.randint(50_257, (1, 24), generator=torch.Generator().manual_seed(0))
    ids[:, ::2] = 50_257
    for engine in (own.engine, own.unpacked):
        for time in (0.1, 0.5, 1.0):
            logits = engine.logits(ids, sigma=noise_level(torch.tensor(time)))
            assert float(logits[:, ::2, :-1].exp().mean()) == pytest.approx(1, abs=0.1)


def test_a_baseline_with_other_weights_is_caught(setup):
    own = setup("mdlm")
    if own.unpacked is own.engine:
        pytest.skip("nothing is packed on this CPU, so there is one copy of the weights")
    assert not own.unpacked.model.head.onednn
    other = load_setup(str(DATA / "mdlm"), device="cpu", random_weights=True)
    with pytest.raises(NumericError, match="other logits"):
        _ = replace(own, load_unpacked=other.load_unpacked).unpacked


def test_intervals_are_the_sign_tests():
    assert ratio([2, 9, 4], [1, 3, 1]) == (3, 2, 4, 0.75)
    # Of 20 values, the 6th and the 15th bound the median.
    assert ratio(range(20, 0, -1), [1] * 20) == pytest.approx((10.5, 6, 15, 0.9586), abs=1e-4)


def test_each_method_takes_each_place_equally():
    orders = [turn_order("abc", number) for number in range(6)]
    assert len({tuple(order) for order in orders}) == 6


def test_peak_memory_counts_what_is_live_at_once():
    held = torch.zeros(100_000)

    def work():
        for _ in range(3):
            torch.zeros(1000).add_(held[:1000]).view(10, 100).double()

    assert peak_bytes(work, CPU) == 4000 + 8000


def bench(*arguments):
    result = CliRunner().invoke(app, ["bench", "--device", "cpu", "--length", "6", *arguments])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_json_holds_enough_to_run_again():
    model = ["--model", str(DATA / "llada"), "--steps", "12", "--batch-size", "2"]
    report = json.loads(bench(*model, "--rounds", "3", "--json"))
    assert (report["format"], report["seeds"]) == (1, [42, 43, 44])
    assert report["machine"]["versions"]["torch"] == torch.__version__
    methods = report["methods"]
    assert tuple(methods) == OURS + PUBLISHED
    assert [methods[name]["forward_passes"] for name in ("fused", "published")] == [6, 12]
    assert methods["dictionary"]["peak_bytes"] > methods["fused"]["peak_bytes"] > 0
    assert methods["dictionary"]["steering_bytes"] > 2 * 16_384 * 32 * 4

    hook = methods["published-vector"]
    for key, other in (("against_unsteered", "published"), ("against_fused", "fused")):
        assert hook[key] == ratio(hook["seconds"], methods[other]["seconds"])._asdict()
    assert hook["tokens_per_second"] == 12 / hook["median_seconds"]
    assert 0 < report["op"]["share"] < 1

    modes = report["modes"]
    assert tuple(modes) == ("default", "prefix", "dual", "threshold", "fast")
    assert [mode["sampling"]["cache"] for mode in modes.values()] == [
        *(None, "prefix", "dual", None, "dual")
    ]
    dual = modes["dual"]
    assert dual["speed_up"] == ratio(modes["default"]["seconds"], dual["seconds"])._asdict()
    assert dual["forward_passes"] == 6 and not modes["fast"]["sampling"]["early_stop"]

    again = run.bench(**report["arguments"])
    for part in ("arguments", "seeds", "model", "sampling", "steering"):
        assert again[part] == report[part]


def test_the_table_says_what_is_random_or_cut():
    model = ["--model", str(DATA / "sedd"), "--random-weights", "--depth", "2", "--steps", "2"]
    table = bench(*model, "--rounds", "1", "--method", "published", "--method", "fused")
    assert "sedd with random weights, cut to 2 of 3 blocks" in table
    assert "random features" in table and "rewrite" in table
    assert "columns" not in table and "mode" not in table.split("Steering:")[1].split("Memory")[0]
    assert re.fullmatch(r"Of these methods \w+ is the fastest, at .*\.", table.splitlines()[-1])


def test_a_named_mode_is_timed_against_the_default_alone():
    table = bench("--model", str(DATA / "llada"), "--rounds", "1", "--mode", "dual")
    assert re.findall(r"^\s*(default|prefix|dual|fused) ", table, re.M) == ["default", "dual"]
    assert table.splitlines()[-1].startswith("Steering adds")


def test_only_the_modes_that_a_model_has_are_timed(setup):
    work = Workload(setup("mdlm"), length=4)
    assert mode_workloads(work, ()) == {}
    with pytest.raises(InputError, match="cache belongs to the confidence sampler"):
        mode_workloads(work, ["dual"])


def test_runs_in_turn_are_the_runs_alone(setup):
    work = Workload(setup("llada"), length=8, threshold=0.05)
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    for name, result in run_interleaved(methods, 3).items():
        assert replace(result, seconds=0) == replace(methods[name].run(3), seconds=0)


@pytest.mark.parametrize(
    ("cost", "gain", "start", "end"),
    [
        ([1.01, 1.02, 1.03], [2, 3, 4], "adds 2.0% to the time", "dual, is 3.0 times as fast"),
        ([0.99, 1.02, 1.03], [0.9, 3, 4], "adds no time", "no decoding mode is clearly faster"),
    ],
)
def test_the_verdict_claims_only_what_its_intervals_show(cost, gain, start, end):
    cost, gain, same = (ratio(times, [1] * 3)._asdict() for times in (cost, gain, [1] * 3))
    modes = {"default": {"steered_pass": cost, "speed_up": same}, "dual": {"speed_up": gain}}
    sentence = verdict({"methods": {}, "modes": modes})
    assert sentence.startswith(f"Steering {start}") and end in sentence


@pytest.mark.network
def test_a_short_bench_of_the_default_model_ends_with_its_verdict():
    table = bench("--rounds", "1", "--length", "4", "--method", "fused", "--mode", "fast")
    assert "FacebookAI/roberta-base" in table and "positive, sports, formal" in table
    assert table.splitlines()[-1].startswith("Steering adds")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["fussed"]}, "Did you mean 'fused'"),
        ({"methods": ["published"]}, "roberta has no published sampler"),
        ({"modes": ["duel"]}, "Did you mean 'dual'"),
        ({"rounds": 0}, "rounds must be from 1"),
        ({"length": 0}, "length must be from 1"),
        ({"length": 500}, "limit of 128"),
        ({"depth": 2}, "needs --random-weights"),
        ({"depth": 4, "random_weights": True}, "depth must be from 1 to 3"),
        ({"model": "lada", "random_weights": True}, "Did you mean 'llada'"),
        ({"graphs": True}, "need a CUDA device"),
    ],
)
def test_bad_input_is_named(tiny, arguments, message):
    with pytest.raises(InputError, match=message):
        run.bench(**{"model": str(tiny["roberta"]), "device": "cpu"} | arguments)


VECTORS = Pack.from_vectors({"mine": {1: torch.arange(32.0) / 9 - 2}})


@pytest.mark.parametrize(
    ("pack", "hooks"),
    [
        (random_pack(), [*HOOKS, "transformers-hook"]),
        (random_pack().merge(VECTORS), [*HOOKS, "transformers-hook"]),
        (VECTORS, ["vector", "transformers-hook"]),
        (random_pack(normalization="layer_norm"), []),
    ],
)
def test_any_pack_is_timed_against_the_hooks_that_can_match_it(tiny, tmp_path, pack, hooks):
    pack.save(tmp_path / "pack")
    setup = load_setup(str(tiny["roberta"]), str(tmp_path / "pack"), "cpu")
    workload, always = Workload(setup, length=6), {"unsteered", "fused", "transformers"}
    assert not setup.has_random_pack
    assert set(workload.methods) == {*always, "transformers-attach", *hooks}
    tokens = {name: workload.method(name).run().tokens for name in workload.methods}
    assert tokens["transformers"] == tokens["unsteered"] != tokens["fused"]
    for name in tokens.keys() - always - {"vector"}:
        assert tokens[name] == tokens["fused"], name
    if "columns" not in hooks:
        with pytest.raises(InputError, match=r"columns cannot run .* These can: unsteered, fused"):
            workload.method("columns")


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([0.99, 1.01] * 3, "vector, is as fast as the op, within"),
        ([1.1] * 6, "vector, takes 1.100"),
    ],
)
def test_the_verdict_names_the_cheapest_rival(times, words):
    def method(seconds):
        return dict.fromkeys(
            ("against_unsteered", "against_fused"), ratio(seconds, [1] * 6)._asdict()
        )

    methods = {"fused": method([1] * 6), "columns": method([2] * 6), "vector": method(times)}
    assert f"The cheapest rival, {words}" in verdict({"methods": methods, "modes": {}})
