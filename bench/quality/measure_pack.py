"""Score a pack at its recommended strengths, on seeds that its calibration never used.

python bench/quality/measure_pack.py OUT [--pack PACK] [-n 50]
"""

import argparse
from pathlib import Path

from dlmengine import Engine
from dlmengine.cli.output import print_table
from dlmengine.judges.models import Scorer
from dlmengine.sweep.metrics import summarize
from dlmengine.sweep.trials import Condition, Evaluator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the samples")
parser.add_argument("--pack")
parser.add_argument("-n", type=int, default=50)
arguments = parser.parse_args()

engine = Engine.load(pack=arguments.pack)
pack, prompts = engine.pack, engine.recipe.sweep["prompts"]
steerings = [[], *([pole] for pole in pack.poles)]
if len(pack.attributes) > 1:
    steerings.append(pack.poles[::2])
    # Shifts add up, so several poles read better at less than their own strengths.
    firsts = [attribute.poles[0] for attribute in pack.attributes.values()]
    steerings.append({p.name: round(0.7 * p.calibration["uniform"].recommended, 1) for p in firsts})

arguments.out.mkdir(parents=True, exist_ok=True)
panel = Scorer(pack.attributes, engine.device)
trials = Evaluator(engine, panel, arguments.out / "samples.jsonl", prompts, {}, seed=1)
results = trials.run([Condition(pack, poles) for poles in steerings], arguments.n, "Measuring")
plain, *_ = summaries = [summarize(scored, pack.poles[:1]) for scored in results]
print_table(
    ["steer", *pack.poles, "perplexity", "distinct bigrams"],
    [
        [
            str(poles or "unsteered"),
            *(f"{found.confidence[pole]:.2f}" for pole in pack.poles),
            f"{found.perplexity:.1f} ({found.perplexity / plain.perplexity:.2f}×)",
            f"{found.distinct:.2f} ({found.distinct / plain.distinct:.2f}×)",
        ]
        for poles, found in zip(steerings, summaries, strict=True)
    ],
)
