"""What fewer bits cost, against float32.

python bench/quality/measure_weights.py logits TEXTS.jsonl [--model M] [--texts 96]
python bench/quality/measure_weights.py poles FOLDER [-n 200] [--pole POLE]...

`logits` masks 10 to 90% of the first 64 tokens of each `text`, and a causal model predicts them
all. `poles` steers with the shipped pack from the same seeds in both formats, and keeps its
samples in FOLDER.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from dlmengine import Engine
from dlmengine.cli.output import print_table
from dlmengine.io.tables import read_rows
from dlmengine.judges.models import Scorer
from dlmengine.layers.packed import FORMATS
from dlmengine.sweep.trials import Condition, Evaluator

TOKENS = 64


def with_error(values):
    return f"{np.mean(values):.4f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.4f}"


def logits(floats, arguments):
    encoded = (
        floats.tokenizer(row["text"]).input_ids for _, row in read_rows(arguments.path, ["text"])
    )
    long_enough = (ids[: TOKENS - 1] + ids[-1:] for ids in encoded if len(ids) >= TOKENS)
    ids = torch.tensor(list(islice(long_enough, arguments.texts)))
    noise = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0))
    masked = noise < torch.linspace(0.1, 0.9, len(ids))[:, None]
    masked[:, [0, -1]] = False
    if floats.model.spec.has_mask:
        ids[masked] = floats.model.spec.mask_id
    else:
        masked[:] = True

    def predictions(engine):
        parts = zip(ids.split(8), masked.split(8), strict=True)
        return torch.cat([engine.logits(x)[at].log_softmax(1) for x, at in parts])

    expected, rows = predictions(floats), []
    for name in FORMATS:
        found = predictions(Engine.load(arguments.model, device=floats.device, weights=name))
        divergence = (expected.exp() * (expected - found)).sum(1).cpu().numpy()
        same = (expected.argmax(1) == found.argmax(1)).float().mean()
        rows.append([name, str(len(found)), with_error(divergence), f"{same:.3f}"])
    print_table(["weights", "predictions", "KL, nats", "same top token"], rows)


def poles(floats, arguments):
    pack, prompts = floats.pack, floats.recipe.sweep["prompts"]
    chosen, panel = arguments.pole or pack.poles, Scorer(pack.attributes, floats.device)
    arguments.path.mkdir(parents=True, exist_ok=True)

    def confidences(engine, name):
        trials = Evaluator(engine, panel, arguments.path / f"{name}.jsonl", prompts, {}, seed=1)
        scored = trials.run([Condition(pack, [pole]) for pole in chosen], arguments.n, name)
        own = zip(chosen, scored, strict=True)
        return np.array([[sample.confidence[pole] for sample in each] for pole, each in own])

    before = confidences(floats, "float32")
    after = confidences(Engine.load(device=floats.device, weights="int8"), "int8")
    rows = zip(chosen, before, after, strict=True)
    print_table(
        ["pole", "float32", "int8", "change"],
        [[pole, f"{a.mean():.3f}", f"{b.mean():.3f}", with_error(b - a)] for pole, a, b in rows],
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("measure", choices=["logits", "poles"])
parser.add_argument("path", type=Path)
parser.add_argument("-n", type=int, default=200)
parser.add_argument("--pole", action="append")
parser.add_argument("--model")
parser.add_argument("--texts", type=int, default=96)
arguments = parser.parse_args()
{"logits": logits, "poles": poles}[arguments.measure](
    Engine.load(arguments.model, dtype="float32"), arguments
)
