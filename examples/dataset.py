"""From six sentences a class to a verified data set: python examples/dataset.py [ROWS_A_CLASS]"""

import csv
import json
import sys
from pathlib import Path

from dlmengine import Engine, Request

ABOUT = {"world": "world politics", "sports": "sports", "business": "business"}
ABOUT["technology"] = "science and technology"
count = int(sys.argv[1]) if sys.argv[1:] else 40

examples = {}
with (Path(__file__).parent / "news.csv").open(newline="") as file:
    for row in csv.DictReader(file):
        examples.setdefault(row["label"], []).append(row["text"])

engine = Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct")
engine.pack = engine.learn(examples=examples)
requests = [Request("Write one sentence of news.", label) for label in examples] * count
judges = {label: f"zero-shot:about {subject}" for label, subject in ABOUT.items()}
samples = engine.generate(requests, length=48, seed=0, verify=0.8, judge=judges)

kept = {
    sample.completion: request.steer
    for request, sample in zip(requests, samples, strict=True)
    if sample.verified and not sample.repetitive and sample.finish_reason == "stop"
}
rows = (json.dumps({"text": text, "label": label}) + "\n" for text, label in kept.items())
Path("news.jsonl").write_text("".join(rows))
print(f"Kept {len(kept)} of {len(samples)} rows in news.jsonl.")
