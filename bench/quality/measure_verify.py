"""Run jobs with and without --verify, and score them with a judge that the loop never saw.

python bench/quality/measure_verify.py OUT [-n 10] [--job NAME]... [flags for `dlmengine generate`]

A rerun keeps the jobs that are whole and the texts that are scored.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, mean, median

import torch

from dlmengine import Pack
from dlmengine.cli.output import print_table
from dlmengine.io.log import Log
from dlmengine.judges.models import ZERO_SHOT_MODEL, Classifier, Perplexity
from dlmengine.judges.poles import PoleJudges
from dlmengine.judges.text import distinct_bigrams
from dlmengine.loading.recipe import load_recipe

LEAST = 0.9
JOBS = {
    "hardest": ["negative, sports"],
    "crossed": [f"{a}, {b}" for a in ("positive", "negative") for b in ("sports", "business")],
    "three": ["positive, sports, formal"],
}
LABELS = {"sports": "about sports", "business": "about business"}  # the others are their names

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("-n", type=int, default=10, help="rows for each of the ten prompts")
parser.add_argument("--job", choices=JOBS, action="append", help="default: hardest")
arguments, flags = parser.parse_known_args()
arguments.out.mkdir(parents=True, exist_ok=True)
log = Log(arguments.out / "measures.jsonl")


def job(name, steerings, *own):
    """Its rows, and its process's CPU seconds, start-up included."""
    source, output = arguments.out / f"{name}.in.jsonl", arguments.out / f"{name}.jsonl"
    prompts = load_recipe("roberta").sweep["prompts"]
    asked = [{"prompt": p, "steer": steer, "label": steer} for steer in steerings for p in prompts]
    source.write_text("".join(json.dumps(row) + "\n" for row in asked))
    own = ["-n", str(arguments.n), "--seed", "2027", *own, *flags]
    key = " ".join([name, *own])
    if key not in log.records:
        command = [sys.executable, "-m", "dlmengine", "generate", *own, "--overwrite"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "--input", source, "--output", output], check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        log.append([{"key": key, "value": sum(after[:2]) - sum(before[:2])}])
    return list(map(json.loads, output.read_text().splitlines())), log.records[key]["value"]


def measured(name, texts, measure):
    missing = sorted({text for text in texts if f"{name}: {text}" not in log.records})
    for start in range(0, len(missing), 128):
        part = missing[start : start + 128]
        pairs = zip(part, measure(part), strict=True)
        log.append([{"key": f"{name}: {text}", "value": float(value)} for text, value in pairs])
    return [log.records[f"{name}: {text}"]["value"] for text in texts]


def own_scores(rows):
    """The pack's judges, outside the timed job if that did not ask them."""
    poles = list(rows[0]["steer"])
    if rows[0]["scores"]:
        return {pole: [row["scores"][pole] for row in rows] for pole in poles}
    jury.load(poles)
    texts = [row["text"] for row in rows]
    return {
        p: measured(p, texts, lambda part, p=p: [s[p] for s in jury(part, [[p]] * len(part))])
        for p in poles
    }


def line(name, rows):
    texts, own = [row["text"] for row in rows], own_scores(rows)
    passes = [min(scores) >= LEAST for scores in zip(*own.values(), strict=True)]
    agrees = {
        pole: [
            score > 0.5
            for score in measured(
                f"other {pole}", texts, lambda part, p=pole: other.entails(part, LABELS.get(p, p))
            )
        ]
        for pole in own
    }
    right = [all(each) for each in zip(*agrees.values(), strict=True)]
    among_passes = [is_right for is_right, passed in zip(right, passes, strict=True) if passed]
    return [
        name,
        f"{mean(passes):.0%}",
        f"{mean(right):.0%} ({', '.join(f'{mean(each):.0%}' for each in agrees.values())})",
        f"{mean(among_passes):.0%}" if among_passes else "",
        f"{geometric_mean(map(mean, own.values())):.2f}",
        f"{median(measured('gpt2', texts, perplexity)) / plain_perplexity:.2f}",
        f"{mean(map(distinct_bigrams, texts)):.2f}",
        f"{mean(row['tries'] for row in rows):.2f}",
    ]


runs = {
    (name, kind): job(f"{name}-{kind}", JOBS[name], *own)
    for name in arguments.job or ["hardest"]
    for kind, own in (("verified", ["--verify", str(LEAST)]), ("unverified", []))
}
plain = [row["text"] for row in job("unsteered", [""])[0]]

cpu = torch.device("cpu")
jury = PoleJudges(Pack.load(load_recipe("roberta").shipped_pack), None, cpu)
perplexity, other = Perplexity(cpu), Classifier(ZERO_SHOT_MODEL, cpu, torch.float32)
plain_perplexity = median(measured("gpt2", plain, perplexity))
print(f"Unsteered: perplexity {plain_perplexity:.1f}, {mean(map(distinct_bigrams, plain)):.2f}")
header = ["reach 0.9", "other agrees (by pole)", "of those at 0.9", "confidence", "perplexity ×"]
for (name, kind), (rows, seconds) in runs.items():
    print(f"\n{name}, {kind}: {seconds:.0f} s, {seconds / runs[name, 'unverified'][1]:.2f}×")
    lines = [line(s, [row for row in rows if row["meta"]["label"] == s]) for s in JOBS[name]]
    print_table(["steer", *header, "distinct bigrams", "tries"], lines)
