"""Each part of fitting, on states whose answer is known."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from block_support import whole_checkpoint
from scipy import stats
from torch import nn

from dlmengine import Engine, Pack, load_sae
from dlmengine.backbones import Backbone, Spec
from dlmengine.fit import calibration, dynamics
from dlmengine.fit.baselines import directions
from dlmengine.fit.dictionaries import measure_saes, train_saes
from dlmengine.fit.features import assemble, contrast
from dlmengine.fit.probing import best_layers, probe_accuracy
from dlmengine.fit.settings import fit_settings
from dlmengine.fit.statistics import Moments, cohens_d, significant_features
from dlmengine.layers.passes import Context
from dlmengine.loading.backbone import dry_run
from dlmengine.loading.recipe import load_recipe, recipe_names
from dlmengine.sae import SAE
from dlmengine.sae.train import Trainer, Training
from dlmengine.steering.records import ModelIdentity, Pole
from dlmengine.sweep.metrics import Gates
from dlmengine.tasks.task import as_requests, make_task


def test_merged_moments_and_cohens_d_match_numpy():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1000, 1, (500, 7)), rng.normal(1000.5, 2, (300, 7))
    merged = [
        sum((Moments.of(part) for part in torch.tensor(x).split([1, 99, len(x) - 100])), Moments())
        for x in (first, second)
    ]
    np.testing.assert_allclose(merged[0].mean, first.mean(0), rtol=1e-12)
    np.testing.assert_allclose(merged[0].variance, first.var(0, ddof=1), rtol=1e-9)
    pooled = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / 2)
    np.testing.assert_allclose(cohens_d(*merged), (first.mean(0) - second.mean(0)) / pooled, 1e-8)


def test_selection_keeps_what_scipy_finds_significant_after_bonferroni():
    rng = np.random.default_rng(1)
    first = np.maximum(rng.normal(np.linspace(-1, 1, 400), 1, (80, 400)), 0)
    second = np.maximum(rng.normal(0, 1, (80, 400)), 0)
    first[:, 0] = second[:, 0] = 0
    d = cohens_d(Moments.of(torch.tensor(first)), Moments.of(torch.tensor(second)))
    ranked = np.argsort(-np.abs(d.numpy()), kind="stable")[:300]
    p = {j: stats.mannwhitneyu(first[:, j], second[:, j]).pvalue for j in ranked}
    expected = [j for j in ranked if p[j] < 0.01 / 300]
    assert 0 < len(expected) < sum(value < 0.01 for value in p.values())
    assert significant_features(d, first, second).tolist() == expected


def test_baselines_find_the_planted_directions():
    rng = np.random.default_rng(2)
    # The classes differ along axes 0 and 1, but axis 1 is far noisier.
    first, second = rng.normal(0, [1, 10, 1], (2, 4000, 3)) + np.array([[[3, 3, 0]], [[0, 0, 0]]])
    found = directions(first, second)
    np.testing.assert_allclose(found["contrastive"], [0.5**0.5, 0.5**0.5, 0], atol=0.05)
    np.testing.assert_allclose(found["probe"], [1, 0, 0], atol=0.05)
    np.testing.assert_allclose(found["pca"], [0, 1, 0], atol=0.05)


def test_probes_tell_signal_from_noise_and_choose_an_early_window():
    rng, labels = np.random.default_rng(3), np.arange(200) % 2
    noise = rng.normal(size=(200, 5))
    assert probe_accuracy(noise, labels) < 0.62
    assert probe_accuracy(noise + 4 * labels[:, None], labels) > 0.98
    assert best_layers([[0.5, 0.6, 0.8, 0.9, 0.8, 0.7, 1, 1, 1]], 3) == [2, 3, 4]


FEATURES, WIDTH, MASK = 24, 32, 63
PLANTED = nn.functional.normalize(
    torch.randn(FEATURES, WIDTH, generator=torch.Generator().manual_seed(0))
)


@pytest.fixture(scope="module")
def planted_sae():
    generator = torch.Generator().manual_seed(0)

    def states(count):
        ids = torch.rand(count, FEATURES, generator=generator).topk(2).indices
        sizes = 1 + torch.rand(count, 2, 1, generator=generator)
        return (PLANTED[ids] * sizes).sum(1)

    trainer = Trainer(states(2000), Training(48, 2, 900, 1e-2, dead_after=20), generator)
    for _ in range(900):
        trainer.step(states(256))
    return trainer.finished(0), states(2000)


def test_training_recovers_planted_features(planted_sae):
    sae, held_out = planted_sae
    torch.testing.assert_close(sae.w_dec.norm(dim=1), torch.ones(48))
    assert (PLANTED @ sae.w_dec.T).amax(1).min() > 0.95
    error = (sae.decode(sae.encode(held_out)) - held_out).square().sum()
    assert error / (held_out - held_out.mean(0)).square().sum() < 0.1


def test_the_sparse_backward_pass_gives_the_dense_gradient():
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(64, 8, generator=generator) * 3 + 1
    trainer = Trainer(states, Training(20, 3, 10, 1e-3, dead_after=99), generator)
    w_enc, b_enc, w_dec, b_dec = dense = [
        p.detach().clone().requires_grad_() for p in trainer.parameters()
    ]
    x = states / trainer.spread
    scores = (x - b_dec) @ w_enc.T + b_enc
    kept = scores.relu() * (scores >= scores.topk(3).values[:, -1:])
    (kept @ w_dec + b_dec - x).square().mean().backward()
    w_dec.grad -= (w_dec.grad * w_dec).sum(1, keepdim=True) * w_dec
    trainer.step(states)
    for ours, plain in zip(trainer.parameters(), dense, strict=True):
        torch.testing.assert_close(ours.grad, plain.grad)


def test_the_auxiliary_loss_trains_features_that_never_fire():
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(64, 8, generator=generator)
    for dead_after, is_trained in ((99, False), (1, True)):
        trainer = Trainer(states, Training(200, 1, 10, 1e-3, dead_after), generator)
        for _ in range(4):
            trainer.step(states)
        assert bool(trainer.w_enc.grad[trainer.idle == 4].any()) == is_trained


class Planted(Backbone):
    """Token t carries feature t. Feature 0 also appears everywhere once half the masks are gone."""

    def __init__(self):
        super().__init__()
        self.spec = Spec("mdlm", WIDTH, 1, 64, 64, MASK, 62, (62,), (MASK,))
        self.embedding = torch.cat([1.5 * PLANTED, torch.zeros(64 - FEATURES, WIDTH)])
        self.blocks = [lambda x, context: context.queries.pick(x)]
        self.head = lambda x: torch.zeros(len(x), 64).index_fill(1, torch.tensor([30]), 50)
        self.emerges = False

    def embed(self, run):
        is_late = (run.shown.spread(run.ids) == MASK).float().mean(1) < 0.45
        late = run.shown.by_lane(is_late[:, None, None] * 1.5 * PLANTED[0] * self.emerges)
        return self.embedding[run.ids] + late, Context(run, run.shown)

    def finish(self, x, context):
        return x


def planted_fit(model, **changes):
    """An engine, two poles' texts of token ids, and settings."""
    engine = Engine(model, ModelIdentity(id="planted", revision=None, fingerprint=""), None)
    engine.codec.framed = lambda text, most: [int(word) for word in text.split()]
    rng = np.random.default_rng(0)
    texts = {
        pole: [" ".join(map(str, [*rng.integers(2, FEATURES, 12), *[own] * 6])) for _ in range(60)]
        for own, pole in enumerate(("a", "b"))
    }
    changes["attributes"] = {"ab": {"poles": ["a", "b"], "corpus": ""}}
    settings = fit_settings(engine.recipe, model.spec, changes, quick=True)
    return engine, texts, settings.model_copy(update={"prompts": [[]]})


def test_attention_sinks_reach_neither_an_sae_nor_a_direction(tmp_path, caplog):
    model, sink = Planted(), 40
    model.embedding[sink] = 3000 * PLANTED[5]
    engine, texts, settings = planted_fit(model, features=48, k=1, sae_steps=60, sae_batch=256)
    texts["a"] = [f"{sink} {text}" for text in texts["a"]]
    everything = texts["a"] + texts["b"]
    train_saes(engine, everything, [0], settings, tmp_path)
    saes = {0: load_sae(tmp_path / "layer_0")}
    assert saes[0].b_dec.norm() < 1  # it starts at the mean state, which sinks would make 40 long
    with caplog.at_level(logging.INFO, "dlmengine"):
        assert measure_saes(engine, saes, everything, settings)[0]["spread"] < 1.5
    assert "Attention sinks are left out" in caplog.text
    direction = contrast(engine, saes, texts, settings, tmp_path)["0.contrastive"]
    assert torch.cosine_similarity(direction, PLANTED[0] - PLANTED[1], 0) > 0.95


def test_selection_and_dynamics_recover_a_planted_feature_and_its_time(planted_sae, tmp_path):
    sae, model = planted_sae[0], Planted()
    sampling = {"sampler": "confidence", "length": 16, "steps": 16}
    engine, texts, settings = planted_fit(model, sampling=sampling, dynamics_samples=12)
    found = contrast(engine, {0: sae}, texts, settings, tmp_path)
    pack = assemble({0: sae}, {"ab": found}, {"ab": ["a", "b"]}, 1, "relu")
    rows = pack.layers[0].w_dec[pack.attributes["ab"].delta[0].argsort(descending=True)]
    assert ((rows * PLANTED[:2]).sum(1) > 0.95).all()

    model.emerges = True
    verdicts = {"a": [0.9] * 12, "b": [0.1] * 12}
    curves, poles = dynamics.measure_dynamics(engine, pack, settings, lambda texts: verdicts)
    assert poles["a"]["fractions"][0] == pytest.approx([0, 0, 1, 0], abs=1e-6)
    assert poles["a"]["warnings"] == []
    assert "Only 0 of 12" in poles["b"]["warnings"][0]
    assert curves["a.0.mean"][:, 0].diff().argmax() == 8  # the ninth reveal leaves 7 of 16


def test_growth_is_clamped_for_each_feature_before_it_is_summed():
    curves = torch.tensor([[0.0, 5], [3, 0], [3, 1]])
    assert dynamics.block_fractions(curves, 2) == [0.75, 0.25]
    assert dynamics.block_fractions(-torch.arange(3.0)[:, None], 2) is None


@pytest.mark.parametrize("family", ["roberta", "mdlm", "sedd"])
def test_a_trajectory_runs_from_the_first_canvas_to_the_sample(tiny_engine, family):
    engine = tiny_engine(family)
    call = engine.options(seed=1, keywords={"length": 8, "steps": 16})
    tasks = [make_task(call, request, i) for i, request in enumerate(as_requests(["a", "abc d"]))]
    expected = engine.generate(["a", "abc d"], seed=1, length=8, steps=16)
    found = dynamics.trajectories(engine, call, tasks, 5)
    assert [one.sample for one in found] == expected
    for one in found:
        masks = [int((canvas == engine.model.spec.mask_id).sum()) for canvas in one.canvases]
        assert (len(masks), masks[0], masks[-1]) == (5, 8, 0)
        assert masks == sorted(masks, reverse=True)


def searched(control, breaks_at, first):
    gates, curve = Gates(40, 0.8), {}
    while strength := calibration.next_strength(curve, first, gates):
        perplexity = 20 if strength < breaks_at else 99
        curve[strength] = SimpleNamespace(
            control=control(strength), perplexity=perplexity, distinct=1
        )
    return calibration.conclude(curve, gates)


@pytest.mark.parametrize("first", [1, 3, 12])
def test_calibration_finds_alpha_star_from_either_side(first):
    found, warnings = searched(lambda strength: min(strength / 10 + 0.3, 1), 100, first)
    assert found.alpha_star == pytest.approx(5)
    assert 6.7 <= found.recommended < 10
    assert warnings == []


def test_one_lucky_strength_is_not_recommended_over_a_rising_curve():
    controls = {1.0: 0.5, 1.4: 0.55, 2.0: 0.83, 2.8: 0.78, 4.0: 0.81}
    curve = {s: SimpleNamespace(control=c, perplexity=20, distinct=1) for s, c in controls.items()}
    curve[4.0].perplexity = 200
    found, warnings = calibration.conclude(curve, Gates(40, 0.5))
    assert (found.recommended, found.confidence, warnings) == (2.8, 0.78, [])


def test_calibration_stays_within_the_gates_and_says_what_it_missed():
    found, warnings = searched(lambda strength: strength / 10, 5, 2)
    assert found.recommended == 4
    assert "never reached 0.8" in warnings[0]
    assert searched(lambda strength: 0.9, 0.2, 2)[0].recommended < 0.2


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_gives_fit_settings(name):
    recipe = load_recipe(name)
    settings = fit_settings(recipe, dry_run(recipe.config)[0].spec, {}, quick=False)
    assert settings.layers == recipe.fit["layers"]
    assert (settings.features, settings.k) == (recipe.fit["features"], 32)
    assert list(settings.attributes) == ["sentiment", "topic", "style"]


@pytest.mark.parametrize("recipe", ["causal", "qwen3-bd3lm", "diffusiongemma"])
def test_a_steady_feature_grows_evenly_where_blocks_are_written_in_turn(recipe, tmp_path):
    engine = Engine.load(whole_checkpoint(recipe, tmp_path / "model"), device="cpu")
    spec = engine.model.spec
    steady = SAE(torch.zeros(2, spec.width), torch.ones(2), torch.eye(2, spec.width), PLANTED[0])
    pack = Pack.from_features({0: steady}, {"ab": {0: {0: 1.0, 1: -1.0}}})
    pack.attributes["ab"].poles[:] = [Pole(name="a"), Pole(name="b")]
    by_recipe = {"qwen3-bd3lm": {"block": 2}, "diffusiongemma": {"block": 2, "steps": 2}}
    sampling = {"length": 31, "ban_eos": True} | by_recipe.get(recipe, {})
    changes = {"attributes": {"ab": {"poles": ["a", "b"], "corpus": ""}}, "prompts": ["ab"]}
    changes |= {"sampling": sampling, "dynamics_samples": 2}
    settings = fit_settings(engine.recipe, spec, changes, quick=True)
    curves, poles = dynamics.measure_dynamics(
        engine, pack, settings, lambda texts: {"a": [1, 1], "b": [1, 1]}
    )
    assert curves["a.0.mean"][-1] == 1
    # Each quarter brings 8 places into view. A first block of 2 is in view from the start.
    places = np.array([8, 8, 8, 7 if recipe == "causal" else 5])
    assert poles["a"]["fractions"][0] == pytest.approx(places / places.sum())
