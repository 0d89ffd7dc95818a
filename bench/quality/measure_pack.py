"""Score packs at their recommended strengths, on seeds that their calibration never used.

python bench/quality/measure_pack.py OUT [--pack PACK]... [--steer POLE+POLE]... [-n 50] [--fast]
"""

import argparse
from pathlib import Path

from dlmengine import Engine, Pack
from dlmengine.cli.output import print_table
from dlmengine.judges.models import Scorer
from dlmengine.sweep.metrics import summarize
from dlmengine.sweep.trials import Condition, Evaluator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the samples")
parser.add_argument("--pack", action="append", help="default: the model's own")
parser.add_argument(
    "--steer", action="append", help="default: each pole, then one of each attribute"
)
parser.add_argument("-n", type=int, default=50)
parser.add_argument("--weights")
parser.add_argument("--fast", action="store_true")
arguments = parser.parse_args()

engine = Engine.load(weights=arguments.weights)
packs = {name: Pack.load(name) for name in arguments.pack or ()} or {"default": engine.pack}
first, prompts = next(iter(packs.values())), engine.recipe.sweep["prompts"]
steerings = [steer.split("+") for steer in arguments.steer or ()]
steerings = steerings or [*([pole] for pole in first.poles), first.poles[::2]]

arguments.out.mkdir(parents=True, exist_ok=True)
scorer, path = Scorer(first.attributes, engine.device), arguments.out / "samples.jsonl"
evaluator = Evaluator(engine, scorer, path, prompts, {"fast": arguments.fast}, seed=1)
[unsteered] = evaluator.run([Condition(first, {})], arguments.n, "Measuring")
table = []
for poles in steerings:
    plain = summarize(unsteered, poles)
    table.append(
        ["+".join(poles), "unsteered", f"{plain.control:.2f}", "", "1", f"{plain.distinct:.2f}"]
    )
    results = evaluator.run([Condition(p, poles) for p in packs.values()], arguments.n, "Measuring")
    for name, scored in zip(packs, results, strict=True):
        found = summarize(scored, poles)
        control = f"{found.control:.2f}", "{:.2f}–{:.2f}".format(*found.control_interval)
        cost = f"{found.perplexity / plain.perplexity:.2f}"
        table.append(["", name, *control, cost, f"{found.distinct:.2f}"])
print_table(["steer", "pack", "confidence", "interval", "perplexity ×", "distinct bigrams"], table)
