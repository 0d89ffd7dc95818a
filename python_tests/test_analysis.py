"""Each measure on a constructed case whose answer is known."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MODELS, WIDTH, random_pack, random_saes

from dlmengine import Error, Pack, Request, Steering, analysis
from dlmengine.backbones.base import noise_level
from dlmengine.fit.dynamics import Trajectory, trajectories
from dlmengine.sae import SAE
from dlmengine.tasks.task import make_task


def pack_of(rows, **shifts):
    """A pack on layer 0 of an SAE with these decoder rows."""
    rows = torch.tensor(rows, dtype=torch.float32)
    sae = SAE(rows, torch.zeros(len(rows)), rows, torch.zeros(rows.shape[1]))
    return Pack.from_features({0: sae}, {name: {0: own} for name, own in shifts.items()})


def test_emergence_is_movement_either_way():
    rising = np.array([[1, 3], [2, 4], [5, 7], [4, 6]])
    for activations in (rising, 9 - rising):
        assert analysis.emergence(activations).tolist() == [0, 0.25, 1, 0.75]
    assert analysis.emergence(np.ones((3, 2))).tolist() == [0, 0, 0]


def test_commitment_is_the_first_crossing_between_looks():
    curve = [0, 0.8, 0.2, 0.6, 1]
    times = [analysis.commitment_time(curve, share) for share in (0, 0.4, 0.8, 0.9, 1)]
    assert times == pytest.approx([0, 1 / 8, 1 / 4, 15 / 16, 1])
    assert math.isnan(analysis.commitment_time([0, 0, 0], 0.5))


def test_one_features_fall_does_not_cancel_anothers_growth():
    curves = torch.tensor([[0.0, 5], [9, 9], [3, 0], [9, 9], [3, 1]])
    assert analysis.block_fractions(curves, 2) == [0.75, 0.25]
    assert analysis.block_fractions(torch.ones(5, 2), 2) is None


def test_masked_share():
    shares = analysis.masked_share([[2, np.nan], [3, 1], [1, 4], [0, 0]])
    np.testing.assert_array_equal(shares, [np.nan, 0.75, 0.2, np.nan])


def test_effect_sizes_ignore_sign():
    assert analysis.cumulative_effect([0.5, -2, 0, 1], top=3).tolist() == [2, 3, 3.5]
    assert analysis.effective_dimension([0.3, -0.3, 0.3, 0]) == pytest.approx(3)
    assert analysis.effective_dimension([3, 4]) == pytest.approx(49 / 25)
    assert analysis.effective_dimension([0, 0]) == 0
    by_level = [[1, -2, 0], [3, -2, 0]]
    assert analysis.effect_by_noise(by_level) == pytest.approx([1, 5 / 3])
    assert analysis.noise_variation(by_level).tolist() == [0.5, 0, 0]


def test_cosines_and_the_bound_in_a_plane():
    np.testing.assert_allclose(
        analysis.decoder_cosines([[2, 0], [0, 0]], [[3, 4], [-1, 0]]), [[0.6, -1], [0, 0]]
    )
    assert analysis.interference_bound([[2, 0]], [[3, 4]]) == pytest.approx(0.6)
    # σ_max(G12) = 1, σ_min(G11) = 1 and σ_min(G22) = 2.
    assert analysis.interference_bound([[1, 0, 0], [0, 1, 0]], [[1, 0, 1]]) == pytest.approx(
        0.5**0.5
    )
    assert analysis.interference_bound([[1, 0], [2, 0]], [[0, 1]]) == math.inf


def test_coupling_with_and_without_a_shared_feature():
    rows = [[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]]
    pack = pack_of(rows, a={0: 1, 2: 1}, b={1: -1, 2: 1}, c={2: 5})
    assert analysis.feature_overlap(pack, 0).tolist() == [[2, 1, 1], [1, 2, 1], [1, 1, 1]]
    ab, ac, _ = analysis.couplings(pack)
    assert ab[:4] == (0, "a", "b", 1)
    assert (ab.realised, ab.disjoint, ab.bound) == pytest.approx((0.2, 0.6, 0.6))
    assert ac.realised == pytest.approx(0.5**0.5)
    assert math.isnan(ac.disjoint) and math.isnan(ac.bound)


@given(
    seed=st.integers(0, 10_000),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    width=st.sampled_from([8, 32, 256]),
    strengths=st.tuples(*[st.sampled_from([-8, -1, 0.5, 3])] * 2),
)
def test_proposition_1_holds_for_the_clamped_edits(seed, sizes, width, strengths):
    rng, saes = np.random.default_rng(seed), random_saes(width, [0], 12, seed)
    ids = {"a": range(sizes[0]), "b": range(6, 6 + sizes[1])}
    shifts = {name: {0: {j: rng.normal() for j in own}} for name, own in ids.items()}
    pack = Pack.from_features(saes, shifts)
    (pair,) = analysis.couplings(pack)
    assert pair.disjoint <= pair.bound + 1e-12

    x = torch.from_numpy(rng.normal(size=(1, 16, width))).float()
    a, b = (
        (Steering(pack, steer={name: alpha}, steps=1)(x.clone(), layer=0) - x)[0].double()
        for name, alpha in zip("ab", strengths, strict=True)
    )
    # Without dividing by the lengths, as the clamp may leave no edit. The slack is x's rounding.
    first, second = a.norm(dim=1), b.norm(dim=1)
    slack = 1e-5 * (first + second)
    assert ((a * b).sum(1).abs() <= pair.bound * first * second + slack).all()


def test_alignment_finds_each_features_best_match():
    first = pack_of([[1, 0, 0], [0, 1, 0]], topic={0: 1, 1: 1}, own={0: 1})
    second = pack_of([[0, 3, 4], [2, 0, 0], [0, 1, 0]], topic={0: 1, 1: -1}, other={2: 1})
    ((name, layers, mean, best),) = analysis.feature_alignment(first, second)
    assert (name, layers) == ("topic", (0, 0))
    assert (mean, best) == pytest.approx((0.8, 1))
    with pytest.raises(Error, match="one width"):
        analysis.feature_alignment(first, random_pack(layers=[0]))
    with pytest.raises(Error, match="same name"):
        analysis.feature_alignment(first, pack_of([[1, 0, 0]], other={0: 1}))


def test_layer_windows():
    assert analysis.layer_windows([4]) == [[4]]
    assert analysis.layer_windows([5, 6, 7]) == [[5], [6], [7], [5, 6], [6, 7], [5, 6, 7]]
    assert len(analysis.layer_windows(range(12))) == 12 + 7 + 1


@pytest.mark.parametrize("family", MODELS)
def test_words_are_read_through_all_that_precedes_the_unembedding(tiny_engine, family, monkeypatch):
    engine = tiny_engine(family)
    head, ids = engine.model.head, engine.codec.ids("qz")
    with torch.no_grad():
        rows = (head(torch.eye(WIDTH)) - head(torch.zeros(1, WIDTH))).T[ids]
    if family in ("llada", "dream"):  # only a norm comes first, as the paper assumes
        assert analysis.promoted_words(engine, rows, 1) == [["q"], ["z"]]
    monkeypatch.setattr(engine.model, "finish", lambda x, context: x.flip(-1))
    assert analysis.promoted_words(engine, rows.flip(-1), 1) == [["q"], ["z"]]


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("family", MODELS)
def test_the_lens_is_the_prediction_of_the_model_cut_off_there(tiny_engine, family, layer):
    engine = tiny_engine(family)
    spec = engine.model.spec
    start = torch.tensor(engine.codec.framed("abcdefghij", 12))
    start[3:7] = spec.mask_id
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(engine.model._modules, "blocks", engine.model.blocks[: layer + 1])
        logits = engine.logits(start[None], sigma=noise_level(torch.tensor(0.7)))[0]
    logits[:, list(spec.barred_ids)] = -torch.inf
    end = start.clone()
    end[3:7] = logits.argmax(1)[3 - spec.shift : 7 - spec.shift]
    spoiled = end.clone()
    spoiled[4] = logits[4 - spec.shift].topk(2).indices[1]

    runs = [Trajectory(None, [start, last], [0.7, 0]) for last in (end, spoiled)]
    agreement = analysis.logit_lens(engine, runs)
    assert agreement.shape == (spec.depth, 2)
    assert agreement[layer, 0] == 7 / 8
    assert np.isnan(agreement[:, 1]).all()


def test_the_lens_follows_a_canvas_that_grows(tiny_engine):
    """Greedy blocks of one token, with no lookahead, reveal what the last layer names."""
    engine = tiny_engine("roberta")
    sampling = {"length": 4, "block": 1, "lookahead": 0, "temperature": 0.0}
    call = engine.options(seed=0, keywords=sampling)
    tasks = [make_task(call, Request(prompt), 0) for prompt in ("a", "longer")]
    agreement = analysis.logit_lens(engine, trajectories(engine, call, tasks, 5))
    assert agreement[-1, :4].tolist() == [1, 1, 1, 1]


def test_probes_read_a_real_difference_and_no_other(tiny_engine):
    rng, settings = np.random.default_rng(0), SimpleNamespace(text_tokens=96, seed=0)

    def accuracy(*alphabets):
        texts = {
            str(side): ["".join(rng.choice(list(letters), 96)) for _ in range(60)]
            for side, letters in enumerate(alphabets)
        }
        return analysis.accuracy_by_layer(tiny_engine("roberta"), texts, settings)

    assert accuracy("ab", "yz") == [1, 1, 1]
    # Chance, within three standard errors for 120 texts.
    assert accuracy("ab", "ab") == pytest.approx([0.5] * 3, abs=3 * 0.5 / 120**0.5)
