"""What each decoding mode does to the text, with a pole of every attribute steered.

python bench/quality/measure_fast.py OUT [-n 400] [--seed 1] [MODE...]; a MODE is JSON keywords
"""

import argparse
import json
from pathlib import Path

import numpy as np

from dlmengine import Engine
from dlmengine.cli.output import print_table
from dlmengine.judges.models import Scorer
from dlmengine.sweep.metrics import interval, summarize
from dlmengine.sweep.trials import Condition, Evaluator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the samples")
parser.add_argument("modes", nargs="*", type=json.loads, default=[{"fast": True}])
parser.add_argument("-n", type=int, default=400)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--steer", nargs="+", default=["positive", "sports", "formal"])
arguments = parser.parse_intermixed_args()

engine = Engine.load()
panel, prompts = Scorer(engine.pack.attributes, engine.device), engine.recipe.sweep["prompts"]
arguments.out.mkdir(parents=True, exist_ok=True)


def scored(mode):
    trials = Evaluator(
        engine, panel, arguments.out / "samples.jsonl", prompts, mode, arguments.seed
    )
    return trials.run([Condition(engine.pack, arguments.steer)], arguments.n, json.dumps(mode))[0]


def change(samples, pole):
    """In confidence, between samples of the same prompt and seed."""
    pairs = zip(samples, default, strict=True)
    changes = np.array([ours.confidence[pole] - plain.confidence[pole] for ours, plain in pairs])
    return "{:+.3f} ({:+.2f}, {:+.2f})".format(
        changes.mean(), *interval(changes, lambda c: c.mean(1))
    )


default = scored({})
plain = summarize(default, arguments.steer)
confidences = [f"{plain.confidence[pole]:.3f}" for pole in arguments.steer]
rows = [["default", *confidences, f"{plain.perplexity:.1f}", f"{plain.distinct:.2f}"]]
for mode in arguments.modes:
    samples = scored(mode)
    found = summarize(samples, arguments.steer)
    changes = [change(samples, pole) for pole in arguments.steer]
    perplexity = f"{found.perplexity / plain.perplexity:.2f}×"
    rows.append([json.dumps(mode), *changes, perplexity, f"{found.distinct:.2f}"])
print_table(["mode", *arguments.steer, "perplexity", "distinct bigrams"], rows)
