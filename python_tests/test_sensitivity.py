"""Theorem 1, and its measurement on a denoiser whose s and c are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlmengine import Engine, Pack
from dlmengine.backbones import Backbone, Spec
from dlmengine.fit.sensitivity import PairedRuns, measure_sensitivity
from dlmengine.layers.passes import Context
from dlmengine.sae import SAE
from dlmengine.steering import optimal
from dlmengine.steering.records import ModelIdentity, Pole, Sensitivity

LENGTH, BLOCKS = 64, 4
SAMPLING = {"length": LENGTH, "steps": 8}


class TwoCoins(Backbone):
    """A token is two fair coins, and the score is the first coin's share of heads.

    In block b, a push of α tilts their log-odds by α · useful[b] and α · wasted[b]. A block has a
    quarter of the tokens, so s = useful / 16 and c = LENGTH · (useful² + wasted²) / 16.
    """

    def __init__(self, useful, wasted):
        super().__init__()
        self.spec = Spec("mdlm", 2, 1, 6, LENGTH, 5, 4, (4,), (4, 5), is_timed=True)
        self.embedding = torch.zeros(6, 2)
        self.tilts = torch.tensor([useful, wasted]).T
        self.blocks = [lambda x, context: context.queries.pick(x)]
        self.head = lambda x: x @ torch.tensor([[0.0, 1, 0, 1, 0, 0], [0, 0, 1, 1, 0, 0]])

    def embed(self, run):
        time = -torch.expm1(-run.sigma) / 0.999
        block = ((1 - time) * BLOCKS + 0.01).long().clamp(max=BLOCKS - 1)
        return self.embedding[run.ids], Context(run, run.shown, None, [self.tilts[block][:, None]])

    def finish(self, x, context):
        return x * context.queries.by_lane(context.modulation[0])


def heads(samples):
    return [np.mean([token % 2 for token in sample.tokens]) for sample in samples]


def twins_of(useful, wasted, seed, sensitivity=None):
    identity = ModelIdentity(id="coins", revision=None, fingerprint="")
    engine = Engine(TwoCoins(useful, wasted), identity, None)
    sae = SAE(torch.zeros(1, 2), torch.zeros(1), torch.ones(1, 2), torch.zeros(2))
    pack = Pack.from_features({0: sae}, {"up": {0: {0: 1.0}}})
    pack.attributes["up"].poles[0] = Pole(name="up", sensitivity=sensitivity)
    return PairedRuns(engine, pack, [[]], SAMPLING, seed)


def test_a_sharp_peak_is_measured_and_optimal_gains_the_predicted_rho():
    useful, wasted = np.array([0.1, 1, 0.1, 0.05]), np.array([1, 0.3, 1, 1.0])
    gain, cost = useful / 16, LENGTH * (useful**2 + wasted**2) / 16
    rho = np.sqrt((gain**2 / cost).sum() * cost.sum()) / gain.sum()
    shape = useful.tolist(), wasted.tolist()
    measured, warnings = measure_sensitivity(twins_of(*shape, 0), "up", heads, 0.3, BLOCKS, 500)
    assert warnings == []
    assert (abs(measured.gain - gain) < 3 * np.array(measured.gain_error)).all()
    assert (abs(measured.cost - cost) < 3 * np.array(measured.cost_error)).all()
    estimate = optimal.advantage(measured)
    assert 1.3 < estimate.low < rho < estimate.high
    assert "The best schedule gains about" in optimal.verdict(measured)

    fresh, strength = twins_of(*shape, 1, measured), 0.2
    raised = strength * optimal.equal_cost_factor(optimal.optimal_weights(measured), measured.cost)
    plain, uniform, best = (
        fresh.run(steer, [(i, schedule) for i in range(1000)], heads)
        for steer, schedule in (
            ({}, "uniform"),
            ({"up": strength}, "uniform"),
            ({"up": raised}, "optimal"),
        )
    )
    assert best.kl.mean() == pytest.approx(uniform.kl.mean(), rel=0.05)
    ratio = (best.score - plain.score).mean() / (uniform.score - plain.score).mean()
    assert ratio == pytest.approx(estimate.value, rel=0.1)


def test_a_flat_denoiser_shows_no_gain_and_a_large_strength_is_halved():
    paired = twins_of([1.0] * BLOCKS, [1.0] * BLOCKS, 0)
    measured, _ = measure_sensitivity(paired, "up", heads, 3.2, BLOCKS, 200)
    assert measured.strength < 3.2
    assert optimal.advantage(measured).low == 1
    assert min(optimal.optimal_weights(measured)) > 0.9
    assert "none can gain more than" in optimal.verdict(measured)


def estimates(gain, cost, error):
    errors = {"gain_error": [error] * len(gain), "cost_error": [0.0] * len(gain)}
    return Sensitivity(gain=gain, cost=cost, strength=1, samples=1, sampler="ancestral", **errors)


@pytest.mark.parametrize("gain", [[1, 2, 1, 2], [3, 1, 0.2, 0.2]])
@pytest.mark.parametrize("error", [0.1, 0.5])
def test_the_interval_covers_rho_at_its_stated_rate(gain, error):
    cost, rng = [1, 2, 1, 2], np.random.default_rng(0)
    rho = 1 / optimal.cosine([1] * 4, gain, cost)
    found = [
        optimal.advantage(estimates(rng.normal(gain, error).tolist(), cost, error))
        for _ in range(200)
    ]
    assert np.mean([one.low - 1e-9 <= rho <= one.high for one in found]) >= 0.92


@given(st.lists(st.tuples(*[st.floats(0.01, 10)] * 3), min_size=1, max_size=12))
def test_equation_6_holds_and_no_schedule_beats_the_optimum(blocks):
    gain, cost, weights = np.array(blocks).T
    exact = estimates(gain.tolist(), cost.tolist(), 0.0)
    ratio, share = gain / cost, cost / cost.sum()
    variation = (share * (ratio - share @ ratio) ** 2).sum() / (share @ ratio) ** 2
    assert optimal.advantage(exact).value ** 2 == pytest.approx(1 + variation)

    def gain_at_unit_kl(alpha):
        return gain @ alpha / np.sqrt(cost @ np.square(alpha))

    best = gain_at_unit_kl(optimal.optimal_weights(exact))
    assert optimal.cosine(weights, gain, cost) == pytest.approx(gain_at_unit_kl(weights) / best)
    assert optimal.cosine(weights, gain, cost) <= 1 + 1e-12
