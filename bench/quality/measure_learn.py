"""Learn each file of examples/sentences, and score its pole with a judge that `learn` never uses.

python bench/quality/measure_learn.py [POLE...] [-n 30] [--judge-dtype bfloat16]
With -n 0 it only times `learn`.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean, median, stdev

from dlmengine import Engine
from dlmengine.cli.output import print_table
from dlmengine.judges.models import ZERO_SHOT_MODEL, Classifier, Perplexity
from dlmengine.judges.text import distinct_bigrams
from dlmengine.steering.op import DTYPES

SENTENCES = Path(__file__).parents[2] / "examples" / "sentences"
MOODS = ("angry", "fearful", "joyful", "romantic", "sad")
# POLE:OTHER takes five sentences of each, and the second five as `against`.
CASES = [*sorted(path.stem for path in SENTENCES.glob("*.txt")), "sad:joyful"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", default=CASES)
parser.add_argument("-n", type=int, default=30, help="samples for each pole")
parser.add_argument("--judge-dtype", choices=DTYPES, default="float32")
arguments = parser.parse_args()

engine = Engine.load()
packs = {}
for case in arguments.cases:
    names = case.split(":")
    sides = [(SENTENCES / f"{name}.txt").read_text().splitlines() for name in names]
    started = time.perf_counter()
    packs[case] = engine.learn(names[0], *(side[: 10 // len(sides)] for side in sides))
    seconds, kl = time.perf_counter() - started, packs[case].made[0]["kl"]
    print(f"{case}: {seconds:.1f} s, KL {kl}", flush=True)
if not arguments.n:
    raise SystemExit

openings = engine.recipe.sweep["prompts"]
prompts = [openings[i % len(openings)] for i in range(arguments.n)]
judge = Classifier(ZERO_SHOT_MODEL, engine.device, DTYPES[arguments.judge_dtype])
perplexity = Perplexity(engine.device)


def texts_and_quality(**steering):
    texts = [sample.text for sample in engine.generate(prompts, seed=1, **steering)]
    return texts, median(perplexity(texts)), fmean(map(distinct_bigrams, texts))


plain, *plain_quality = texts_and_quality()
rows = []
for case, pack in packs.items():
    [pole] = pack.poles
    label = pole if pole in MOODS else f"about {pole}"
    steered, *quality = texts_and_quality(steer=pole, pack=pack)
    before, after = (judge.entails(texts, label).tolist() for texts in (plain, steered))
    scores = f"{fmean(before):.2f}", f"{fmean(after):.2f} ± {stdev(after) / len(after) ** 0.5:.2f}"
    ratios = (f"{a / b:.2f}×" for a, b in zip(quality, plain_quality, strict=True))
    rows.append([case, *scores, *ratios])
    print(f"{case}: {steered[0]!r}", flush=True)
print_table(["pole", "unsteered", "steered", "perplexity", "distinct bigrams"], rows)
