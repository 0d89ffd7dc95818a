"""The samplers against their authors' trajectories, and against their laws where chance enters."""

import itertools
import json
import math
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from support import DATA, copy_checkpoint
from torch.testing import assert_close

from dlmengine import Engine
from dlmengine.backbones.base import noise_level
from dlmengine.runtime import BatchLimits, Row
from dlmengine.samplers import POLICIES, Move, Rules, SampledTokens, analytic, tokens
from dlmengine.samplers.batch import draws_of
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.tasks.task import Task

CASES = [
    pytest.param(family, case, id=f"{family}-{case['name']}")
    for family in ("llada", "dream")
    for case in json.loads((DATA / family / "cases.json").read_text())["cases"]
]
OUR_NAMES = {
    "gen_length": "length",
    "max_new_tokens": "length",
    "block_length": "block",
    "cfg_scale": "guidance",
    "remasking": "order",
    "alg": "order",
    "alg_temp": "order_temperature",
    "confidence_eos_eot_inf": "eos_last",
    "maskgit_plus": "max_prob",
    "topk_margin": "margin",
}
SAMPLES = 3000


def policy_of(engine, ids, seed=0, rules=None, **keywords):
    sampling = engine.sampling.updated(keywords)
    rules = rules or engine.recipe.rules
    return POLICIES[sampling.sampler](ids, seed, sampling, engine.model.spec, rules)


def row_of(policy, engine):
    ids, rules = policy.canvas.tolist(), policy.rules
    return Row(Task([], False, 0, ids, policy.seed, policy.sampling, [], engine.codec, rules))


def passes(engine, ids, count, steps, **keywords):
    rows = [
        row_of(policy_of(engine, ids, seed, steps=steps, **keywords), engine)
        for seed in range(count)
    ]
    return rows, engine.runner.run(None, rows, BatchLimits(count, count * len(ids)))


def after_one_move(engine, ids, count, steps, **keywords):
    """The canvases [count, L] of as many seeds."""
    rows, run = passes(engine, ids, count, steps, **keywords)
    next(run)
    return torch.tensor(np.array([row.policy.canvas for row in rows]))


def offered(engine, ids, count, **move):
    """What as many seeds draw at the masks, in a move that need not be a first one."""
    rows, at = passes(engine, ids, count, 1)[0], np.flatnonzero(np.array(ids) == 64)
    found = []
    with engine.runner.scheduler(None, BatchLimits(count, count * len(ids))) as scheduler:
        for row in rows:
            row.move, row.advance = Move(at, at, 0, 0, len(ids), **move), found.append
            scheduler.add(row)
        scheduler.step()
    return found


def blind_moves(policy):
    """Its moves, if the first token is always drawn and SEDD's never fires."""
    moves = policy.moves()
    with suppress(StopIteration):
        move = next(moves)
        while True:
            yield move
            move = moves.send(SampledTokens(*np.zeros((2, len(move.at)), np.int64)))


def draws(engine, count, **keywords):
    at = np.arange(count)
    ask = policy_of(engine, [64, 92], **keywords), Move(at, at, 0, 0, count, 1)
    return draws_of([ask])


def assert_follows(outcomes, law):
    """Pearson's test at the 1e-4 level, with rare outcomes pooled."""
    counts, total = Counter(outcomes), len(outcomes)
    law = law if isinstance(law, dict) else dict(enumerate(law.tolist()))
    assert all(law.get(outcome, 0) > 0 for outcome in counts)
    common = [outcome for outcome, p in law.items() if p * total >= 5]
    found, expected = [counts[o] for o in common], [law[o] * total for o in common]
    assert len(common) > 1
    found.append(total - sum(found))
    expected.append(max(total - sum(expected), 0))
    distance = sum((f - e) ** 2 / max(e, 5) for f, e in zip(found, expected, strict=True))
    assert stats.chi2.sf(distance, len(common)) > 1e-4


def real_logits(engine, ids):
    """In float64, for the token at each position, with the mask barred."""
    spec = engine.model.spec
    logits = engine.logits([ids])[0].double().roll(spec.shift, 0)
    return logits.index_fill(1, torch.tensor(spec.barred_ids), -torch.inf)


def filtered(logits, temperature, top_p=None, top_k=None):
    """Dream's filters, the long way."""
    p = (logits / temperature).softmax(-1)
    above = p[..., None, :] > p[..., None]
    keep = (above * p[..., None, :]).sum(-1) <= (top_p or 2)
    keep &= above.sum(-1) < (top_k or math.inf)
    return p * keep / (p * keep).sum(-1, keepdim=True)


@pytest.mark.parametrize(("family", "case"), CASES)
def test_trajectories_match_token_for_token(tmp_path, family, case):
    expected = load_file(DATA / family / "expected.safetensors")
    prompts, real, trajectory = (
        expected[f"{case['name']}.{key}"] for key in ("prompt", "attention_mask", "trajectory")
    )
    keywords = {
        OUR_NAMES.get(name, name): OUR_NAMES.get(value, value)
        for name, value in case["settings"].items()
        if name != "eps"
    }
    folder = copy_checkpoint(DATA / family, tmp_path / family, eot_token_id=94)
    unpadded = [ids[mask.bool()] for ids, mask in zip(prompts, real, strict=True)]
    engine = Engine.load(folder, device="cpu")
    if keywords.pop("logits_eos_inf", False):  # unlike `ban_eos`, it allows the end of a turn
        keywords["logit_bias"] = {engine.model.spec.end_ids[0]: -100}
    frames = engine.stream(unpadded, **keywords)
    busy = torch.tensor(case["revealed_per_step"]) > 0
    found = [[sample.tokens for sample in frame] for frame in frames]
    assert found == trajectory[1:][busy][:, :, prompts.shape[1] :].tolist()


@pytest.mark.parametrize("step", ["step0", "step1"])
@pytest.mark.parametrize("family", ["mdlm", "sedd"])
def test_transition_laws_match_the_oracle(tiny_engine, family, step):
    engine, expected = tiny_engine(family), load_file(DATA / family / "expected.safetensors")
    ids, t, mask = expected["input_ids"], expected[f"{step}.t"], engine.model.spec.mask_id
    logits = engine.logits(ids, sigma=noise_level(t))[ids == mask]
    logits[:, mask] = -torch.inf
    reveal = (expected[f"{step}.dt"] / t).double().expand(len(logits))
    if family == "sedd":
        reveal = analytic.reveal_probability(logits, reveal)
    weights = tokens.choices(logits, draws(engine, len(logits))).weights
    law = reveal[:, None] * weights / weights.sum(1, keepdim=True)
    law[:, mask] = 1 - reveal
    assert_close(law.float(), expected[f"{step}.probs"][ids == mask], atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("key", ["step0", "step1", "denoise"])
def test_sedds_step_and_noise_removal_draw_from_the_oracles_law(tiny_engine, key):
    expected = load_file(DATA / "sedd" / "expected.safetensors")
    ids, t = expected["input_ids"][1], expected[f"{key}.t"].item()
    rate = math.inf if key == "denoise" else expected[f"{key}.dt"].item() / t
    found = offered(tiny_engine("sedd"), ids.tolist(), 1000, time=t, rate=rate)
    after = np.array([np.where(offer.scores > 0, offer.tokens, 64) for offer in found])
    for drawn, law in zip(after.T, expected[f"{key}.probs"][1][ids == 64], strict=True):
        assert_follows(drawn.tolist(), law)


def test_mdlms_noise_removal_is_the_oracles_argmax(tiny_engine):
    expected = load_file(DATA / "mdlm" / "expected.safetensors")
    for ids, best in zip(expected["input_ids"].tolist(), expected["denoise.tokens"], strict=True):
        for offer in offered(tiny_engine("mdlm"), ids, 3, time=1e-5, is_greedy=True):
            assert offer.tokens.tolist() == best[torch.tensor(ids) == 64].tolist()


def test_sedds_grid_runs_from_one_to_epsilon(tiny_engine):
    moves = list(blind_moves(policy_of(tiny_engine("sedd"), [64] * 4, steps=8)))
    grid = torch.linspace(1, 1e-5, 9, dtype=torch.float64)
    assert [move.time for move in moves] == pytest.approx(grid.tolist())
    assert [m.rate for m in moves[:-1]] == pytest.approx((1 - grid[1:] / grid[:-1]).tolist())
    assert moves[-1].rate == math.inf


@pytest.mark.parametrize(("family", "last_time"), [("mdlm", 1e-5), ("dream", 0)])
def test_ancestral_masks_survive_to_time_t_with_probability_t(tiny_engine, family, last_time):
    engine = tiny_engine(family)
    masks, steps = [engine.model.spec.mask_id] * 100_000, Counter()
    for seed in range(10):
        for move in blind_moves(policy_of(engine, masks, seed, sampler="ancestral", steps=7)):
            steps[move.step] += len(move.at)
            assert move.is_greedy == (move.step == 7) and move.clock == min(move.step, 6)
    law = dict.fromkeys(range(7), (1 - last_time) / 7) | {7: last_time}
    if family == "dream":  # its grid ends at 1e-3, and its last step takes all that is left
        law = dict.fromkeys(range(6), 0.999 / 7) | {6: 0.999 / 7 + 0.001}
    assert_follows(list(steps.elements()), law)
    assert (steps[7] > 0) == (family == "mdlm")


def test_ancestral_samples_follow_the_chain_of_conditionals(tiny_engine):
    """Two masks and two steps: together half of the time, else either one first."""
    engine, mask, prompt = tiny_engine("mdlm"), 64, [7, 21]
    settings = {"temperature": 0.8, "top_k": 4}

    def p(first, second):
        return filtered(real_logits(engine, [*prompt, first, second])[2:], **settings)

    start, law = p(mask, mask), {}
    left, right = (torch.stack([p(*(y, mask)[::s]) for y in range(mask)]) for s in (1, -1))
    for a, b in itertools.product(range(mask), repeat=2):
        orders = start[0, a] * left[a, 1, b] + start[1, b] * right[b, 0, a]
        law[a, b] = float(start[0, a] * start[1, b] / 2 + orders / 4)
    rows, run = passes(engine, [*prompt, mask, mask], SAMPLES, 2, **settings)
    list(run)
    assert_follows([tuple(row.policy.canvas[2:].tolist()) for row in rows], law)


@pytest.mark.parametrize(
    ("family", "order", "filters"),
    [
        ("llada", "low_confidence", {}),
        ("llada", "random", {}),
        ("roberta", "low_confidence", {"top_k": 5}),
        ("dream", "max_prob", {"top_p": 0.9}),
        ("dream", "entropy", {"top_k": 6, "top_p": 0.95}),
        ("dream", "margin", {}),
    ],
)
def test_the_first_reveal_follows_the_orders_law(tiny_engine, family, order, filters):
    """Of two masks, the more confident is revealed, or the left one on a tie."""
    engine = tiny_engine(family)
    mask = engine.model.spec.mask_id
    ids = [0, 21, mask, 40, mask, 2]
    logits = real_logits(engine, ids)[[2, 4]]
    p = filtered(logits, 1.5, **filters)
    confidence = {
        "low_confidence": logits.softmax(1),
        "max_prob": p,
        "entropy": (p * (p + 1e-10).log()).sum(1, keepdim=True).expand_as(p),
        "margin": -p.topk(2).values.diff().expand_as(p),
        "random": p,
    }[order]
    wins = 0.5 if order == "random" else (confidence[0, :, None] >= confidence[1]).double()
    joint = p[0, :, None] * p[1]
    law = {(y, mask): float(q) for y, q in enumerate((joint * wins).sum(1))}
    law |= {(mask, y): float(q) for y, q in enumerate((joint * (1 - wins)).sum(0))}

    settings = {"order": order, "temperature": 1.5, "rules": Rules(counts="even")} | filters
    after = after_one_move(engine, ids, SAMPLES, 100, **settings)
    assert_follows([(canvas[2], canvas[4]) for canvas in after.tolist()], law)


def test_order_temperature_draws_positions_from_a_softmax(tiny_engine):
    engine, ids = tiny_engine("dream"), [5, 92, 8, 92, 30, 92]
    confidence = real_logits(engine, ids)[1::2].softmax(1).amax(1)
    settings = {"order": "max_prob", "temperature": 0, "order_temperature": 0.3}
    revealed = after_one_move(engine, ids, SAMPLES, 4, **settings)[:, 1::2] != 92
    assert (revealed.sum(1) == 1).all()
    assert_follows(revealed.long().argmax(1).tolist(), (confidence / 0.3).softmax(0))


def test_ties_are_revealed_leftmost_first(tiny_engine):
    # Under top-k 1, every confidence is 1.
    frames = tiny_engine("dream").stream([5, 6], length=20, steps=20, top_k=1, order="max_prob")
    for [sample] in frames:
        masked = [token == 92 for token in sample.tokens]
        assert masked == sorted(masked)


@pytest.mark.parametrize("family", ["mdlm", "llada", "dream"])
def test_an_empty_canvas_is_one_tie(tiny_engine, family):
    engine = tiny_engine(family)
    for length in (5, 23, 60):
        settings = {"sampler": "confidence", "order": "entropy", "length": length, "steps": length}
        first, *_ = next(engine.stream([[], [5, 6]], **settings))
        assert first.tokens.index(engine.model.spec.mask_id) == 1


@pytest.mark.parametrize("top_p", [None, 0.05, 0.7])
@pytest.mark.parametrize("top_k", [None, 1, 5, 1000])
def test_filters_keep_what_dreams_keep(tiny_engine, top_k, top_p):
    own = draws(tiny_engine("dream"), 6, top_p=top_p)
    own.table["top_k"] = min(top_k or 200, 200)
    logits = torch.randn(6, 200, generator=torch.Generator().manual_seed(0)) * 2
    for each in (logits, logits.round(), logits.clamp(max=0)):  # with no, some and many ties
        weights, ids = tokens.choices(each, own)
        if ids is not None:
            weights = torch.zeros(6, 200, dtype=torch.float64).scatter(1, ids, weights)
        expected = filtered(each.double(), 0.7, top_p, top_k)
        assert_close(weights / weights.sum(1, keepdim=True), expected)


def test_each_position_may_have_filters_of_its_own(tiny_engine):
    own = draws(tiny_engine("dream"), 4)
    settings = [(0.5, 0.6, 3), (2, 1, 40), (1, 0.9, 96), (1, 1, 96)]
    own.table[["temperature", "top_p", "top_k"]] = settings
    logits = torch.randn(4, 96, generator=torch.Generator().manual_seed(0)) * 2
    for row, weights, each in zip(logits, tokens.choices(logits, own)[0], settings, strict=True):
        assert_close(weights / weights.sum(), filtered(row.double(), *each))


def test_tokens_too_rare_for_float32_can_be_drawn(tiny_engine):
    logits = torch.tensor([[0, math.log(1e-9), 0]]).expand(3, 3)
    luck = 0.5 + torch.tensor([-1e-9, 0, 1e-9], dtype=torch.float64)
    weights = tokens.choices(logits, draws(tiny_engine("mdlm"), 3, top_k=3)).weights
    assert tokens.inverse_cdf(weights, luck)[:, 0].tolist() == [0, 1, 2]


def test_uniforms_are_even_and_unrelated_to_their_neighbours():
    n = torch.arange(40)
    key, step = seed_key(n)[:, None, None, None], n[:, None, None]
    u = torch.cat([uniform(key, purpose, step, n[:, None]) for purpose in Purpose], -1)
    assert stats.kstest(u.flatten(), "uniform").pvalue > 1e-4
    for axis in range(4):
        pairs = (u * 8).long() * 8 + (u.roll(1, axis) * 8).long()
        assert_follows(pairs.flatten().tolist(), torch.full((64,), 1 / 64))
