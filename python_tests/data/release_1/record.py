"""How this folder was made, with the first release. Never run it again.

PYTHONPATH=CHECKOUT:CHECKOUT/python_tests python record.py OUT
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import support
from fit_support import SMALL, corpus_rows, write_rows

from dlmengine import Engine

out, models = Path(sys.argv[1]).resolve(), Path(tempfile.mkdtemp())
out.mkdir(parents=True)
os.chdir(out)
support.write_random_checkpoint(models / "roberta", support.TINY_ROBERTA)
for family in support.PAPER_MODELS:
    support.copy_checkpoint(support.DATA / family, models / family)
for family in support.MODELS:
    support.add_tokenizer(models / family)
pack = support.random_pack()
pack.save("pack.safetensors")

cases = []
for family, settings in support.SETTINGS:
    engine = Engine.load(models / family, pack, "cpu")
    mixed = engine.generate(support.mixed_requests(), **settings)
    uniform = engine.generate(
        ["abc", "", "d[MASK*5]e"], steer=["sports", "negative"], seed=7, length=11, **settings
    )
    found = {"mixed": mixed, "uniform": uniform}
    samples = {name: [[s.tokens, s.text, s.seed] for s in each] for name, each in found.items()}
    cases.append(json.dumps({"family": family, "settings": settings, **samples}))
Path("samples.jsonl").write_text("\n".join(cases) + "\n")


def command(*arguments):
    whole = [sys.executable, "-m", "dlmengine", *arguments, "--model", str(models / "llada")]
    return subprocess.run(whole, check=True, stdout=subprocess.PIPE, text=True).stdout


write_rows(Path("letters.jsonl"), corpus_rows())
small = SMALL | {"sensitivity": True, "layers": [1]}
del small["sampling"]
lines = [f"{name} = {json.dumps(value)}" for name, value in small.items()]
Path("fit.toml").write_text("\n".join([*lines, "sampling = { length = 8, steps = 4 }", ""]))
corpus = ["--corpus", "letters.jsonl", "--poles", "early,late", "--config", "fit.toml"]
command("fit", *corpus, "--quick", "--out", "run")
command("sweep", "run", "--methods", "uniform,probe", "--strengths", "2,8", "-n", "2")

write_rows(Path("prompts.jsonl"), [{"prompt": "ab" * n, "id": n} for n in range(1, 4)])
job = ["--input", "prompts.jsonl", "--pack", "pack.safetensors", "--steer", "sports", "-n", "2"]
command("generate", *job, "--length", "6", "--steps", "3", "--output", "job.jsonl")
whole = Path("job.jsonl").read_text()
Path("job.whole.jsonl").write_text(whole)
Path("job.jsonl").write_text(whole[: len(whole) * 5 // 12])  # two rows, and a torn third
Path("bench.json").write_text(command("bench", "--length", "4", "--rounds", "1", "--json"))

for path in (Path("run/run.json"), Path("bench.json")):
    path.write_text(path.read_text().replace(f"{models}/", ""))
