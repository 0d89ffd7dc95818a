"""How this folder was made, with the release b412296. Never run it again.

PYTHONPATH=CHECKOUT:CHECKOUT/python_tests python record.py OUT
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import support
from fit_support import write_rows

from dlmengine import Engine, Pack

out, models = Path(sys.argv[1]).resolve(), Path(tempfile.mkdtemp())
os.chdir(out)
support.write_random_checkpoint(models / "roberta", support.TINY_ROBERTA)
for family in support.PAPER_MODELS:
    support.copy_checkpoint(support.DATA / family, models / family)
for family in support.MODELS:
    support.add_tokenizer(models / family)

pack, cases = Pack.load(support.DATA / "release_1/pack.safetensors"), []
for family, settings in support.SETTINGS:
    samples = Engine.load(models / family, pack, "cpu").generate(support.mixed_requests(), **settings)
    found = [[s.tokens, s.text, s.seed] for s in samples]
    cases.append(json.dumps({"family": family, "settings": settings, "samples": found}))
Path("samples.jsonl").write_text("\n".join(cases) + "\n")


def start(*arguments, **environment):
    whole = [sys.executable, "-m", "dlmengine", *arguments, "--model", str(models / "llada")]
    return subprocess.Popen(whole, env=os.environ | environment)


Path("calm.txt").write_text("a calm sea.\nthe soft wind.\na quiet lake.\nslow rain falls.\n")
assert not start("learn", "calm", "--examples", "calm.txt", "--out", "learned.safetensors").wait()

write_rows(Path("prompts.jsonl"), [{"prompt": "ab" * n, "id": n} for n in range(1, 5)])
job = ["generate", "--input", "prompts.jsonl", "--pack", "learned.safetensors", "--steer", "calm"]
job += ["-n", "2", "--length", "6", "--steps", "3", "--output"]
Path("whole").mkdir()
for name in ("job.jsonl", "job.csv", "job.tsv", "job.parquet"):
    assert not start(*job, name).wait()
    shutil.copy(name, "whole")
    rows = Path(name if name == "job.jsonl" else f"{name}.rows.jsonl")
    rows.write_text(rows.read_text()[: len(rows.read_text()) * 7 // 16])  # it ends in a torn row
    if name != "job.jsonl":  # a table is written last
        Path(name).unlink()
        record = Path(f"{name}.job.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | {"tables": []}, indent=1))

ranks = [
    start(*job, "ranks.jsonl", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    for rank in range(2)
]
assert not any([rank.wait() for rank in ranks])
shutil.copy("ranks.jsonl", "whole")
Path("ranks.jsonl").write_text("".join(Path("ranks.jsonl").read_text().splitlines(True)[::2]))

shutil.copy(support.DATA / "release_1/run/pack.safetensors", "fitted.safetensors")
sweep = ["--methods", "uniform,adaptive", "--strengths", "2", "-n", "2", "--dtype", "bfloat16"]
assert not start("sweep", "fitted.safetensors", *sweep).wait()
Path("fitted.safetensors").unlink()
