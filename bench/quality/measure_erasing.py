"""What erasing a subject does to a probe for it, and to unrelated answers, on SmolLM2.

python bench/quality/measure_erasing.py TOPICS.jsonl

TOPICS has real texts of AG News with their labels. The pole is learned from examples/news.csv.
"""

import re
import sys
from itertools import islice
from pathlib import Path

import torch
from questions import FACTS
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from dlmengine import Engine, Steering
from dlmengine.io.tables import read_rows
from dlmengine.learning.files import read_examples

LAYER, EACH = 15, 60

engine = Engine.load("causal")
examples = read_examples(Path(__file__).parents[2] / "examples" / "news.csv")
pack = engine.learn("sports", examples, method="erase")

rows = [row for _, row in islice(read_rows(Path(sys.argv[1]), ["text", "label"]), 1000)]
texts = [[r["text"][:120] for r in rows if (r["label"] == "sports") == s][:EACH] for s in (0, 1)]
states = [engine.states(text, [LAYER])[LAYER][:, 1:] for side in texts for text in side]
erased = [Steering(pack, "sports")(x.clone(), LAYER) for x in states]
labels, direction = [0] * EACH + [1] * EACH, pack.layers[LAYER].w_dec[:1].T
for name, each in (("before", states), ("after", erased)):
    means = torch.cat([x.mean(1) for x in each])
    along, whole = (
        cross_val_score(LogisticRegression(max_iter=2000), x, labels).mean()
        for x in (means @ direction, means)
    )
    print(f"{name}: a probe is {along:.0%} right along the direction, and {whole:.0%} over all")

for steer in ({}, "sports"):
    samples = engine.generate(list(FACTS), steer=steer, pack=pack, temperature=0, length=32)
    pairs = zip(FACTS.values(), samples, strict=True)
    right = sum(bool(re.search(answer, sample.completion.lower())) for answer, sample in pairs)
    print(
        f"{'erased' if steer else 'unsteered'}: {right} of {len(FACTS)} unrelated answers are right"
    )
