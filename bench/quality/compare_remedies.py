"""Ways to steer the default model's hardest poles and combinations, without --verify.

python bench/quality/compare_remedies.py OUT [-n 30]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch

from dlmengine import Engine, Pack
from dlmengine.cli.output import print_table
from dlmengine.judges.models import Scorer
from dlmengine.sweep.metrics import summarize
from dlmengine.sweep.trials import Condition, Evaluator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the samples")
parser.add_argument("-n", type=int, default=30)
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

engine = Engine.load()
pack, blend = engine.pack, Pack.load("roberta-blend")
panel = Scorer(pack.attributes, engine.device)
sides = {p.name: (a, p, (-1) ** i) for a in pack.attributes.values() for i, p in enumerate(a.poles)}


def recommended(poles, share=1.0):
    return {pole: share * sides[pole][1].calibration["uniform"].recommended for pole in poles}


def dense(poles, apart=False):
    """The pack with each pole's contrastive vector too, less the earlier poles' if `apart`."""
    vectors = {f"dense {pole}": {} for pole in poles}
    for n in pack.layers:
        rows = torch.stack([sides[p][2] * sides[p][0].vectors["contrastive"][n] for p in poles])
        if apart:
            q, r = torch.linalg.qr(rows.T)
            rows = (q * r.diag().sign()).T
        for own, row in zip(vectors.values(), rows, strict=True):
            own[n] = row
    return pack.merge(Pack.from_vectors(vectors))


def strongest(count):
    """The pack with only each pole's `count` largest shifts a layer, at the same total length."""

    def cut(delta):
        kept = torch.zeros_like(delta)
        for ids in (delta.topk(count).indices, (-delta).topk(count).indices):
            kept[ids] = delta[ids]
        return kept * delta.norm() / kept.norm()

    cuts = {name: {n: cut(d) for n, d in a.delta.items()} for name, a in pack.attributes.items()}
    return replace(pack, attributes={n: replace(pack.attributes[n], delta=cuts[n]) for n in cuts})


def scored(chosen, steer, **sampling):
    path, prompts = arguments.out / "samples.jsonl", engine.recipe.sweep["prompts"]
    trials = Evaluator(engine, panel, path, prompts, {"cache": "dual"} | sampling, seed=7)
    return trials.run([Condition(chosen, steer)], arguments.n, "Measuring")[0]


def remedies(poles):
    def vectors(strength):
        return {f"dense {pole}": strength for pole in poles}

    yield "shipped features", scored(pack, recommended(poles))
    yield "roberta-blend", scored(blend, dict.fromkeys(poles, 1))
    if len(poles) == 1:
        return
    yield "5 features, not 20", scored(strongest(5), recommended(poles))
    yield "generated positions only", scored(pack, recommended(poles), positions="generated")
    # KL grows with the square of a strength, so k poles share one pole's KL at 1 / √k each.
    yield "a shared KL budget", scored(pack, recommended(poles, len(poles) ** -0.5))
    yield "dense vectors", scored(dense(poles), vectors(1.8))
    if len(poles) == 3:  # sentiment's and topic's are orthogonal as they are
        yield "dense, made orthogonal", scored(dense(poles, apart=True), vectors(1.8))
    yield "dense beside features", scored(dense(poles), recommended(poles, 0.5) | vectors(1))


plain = summarize(scored(pack, {}), ["positive"])
print(f"Unsteered: {plain.confidence}, perplexity {plain.perplexity:.1f}, {plain.distinct:.2f}")
for poles in (["negative", "sports"], ["positive", "sports", "formal"], ["negative"], ["informal"]):
    lines = []
    for name, samples in remedies(poles):
        found = summarize(samples, poles)
        reach = mean(min(s.confidence[pole] for pole in poles) >= 0.9 for s in samples)
        low, high = found.control_interval
        confidence = f"{found.control:.2f} ({low:.2f}–{high:.2f})"
        cost = f"{found.perplexity / plain.perplexity:.2f}"
        lines.append([name, confidence, f"{reach:.0%}", cost, f"{found.distinct:.2f}"])
    header = ["confidence", "reach 0.9", "perplexity ×", "distinct bigrams"]
    print_table([", ".join(poles), *header], lines)
