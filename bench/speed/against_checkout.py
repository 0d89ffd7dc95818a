"""This tree against another built checkout, such as a release, on the default model.

python bench/speed/against_checkout.py OTHER [WORK...]. The two trees take turns.
The work `ragged` runs alone, on the folder that `random_llada.checkpoint` wrote, given as --llada.
To weigh a setting, give this tree as OTHER, and --set NAME=VALUE.
"""

import argparse
import atexit
import functools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEER = ["positive", "sports", "formal"]
ROUNDS = {"batch-1": 20, "batch-16": 6, "job": 1, "ragged": 3}
JOB_ROWS = 48


def work_for_the_parent(folder, llada):
    # Only names that every release has.
    import torch

    from dlmengine import Engine, Pack
    from dlmengine.cli import app
    from dlmengine.sae import SAE

    engine = Engine.load(llada, device="cpu", weights=llada and "int8")
    if llada:
        rows = torch.randn(120, 4096, generator=torch.Generator().manual_seed(0)) / 64
        sae = SAE(rows, torch.zeros(120), rows, torch.zeros(4096))
        shifts = {
            name: {1: {j: (-1.0) ** j for j in range(n, 120, 3)}} for n, name in enumerate(STEER)
        }
        engine.pack = Pack.from_features({1: sae}, shifts)
    Engine.load = lambda *_, **__: engine  # so that a job is timed without the load
    lengths = random.Random(0)
    rows = [
        {"prompt": " ".join(["word"] * lengths.randint(8, 64)), "length": lengths.randint(8, 64)}
        for _ in range(JOB_ROWS)
    ]
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = ["generate", f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl", "--overwrite"]
    generate = functools.partial(engine.generate, steer=STEER, seed=0)
    ragged = [[20 + n] * (20 + n * 280 // 15) for n in range(16)]
    works = {
        "batch-1": lambda: generate("I think this is"),
        "batch-16": lambda: generate(["I think this is"] * 16),
        "job": lambda: app([*job, *(f"--steer={pole}" for pole in STEER)], standalone_mode=False),
        "ragged": lambda: engine.generate(
            ragged, steer=dict.fromkeys(STEER, 1), length=8, fast=True
        ),
    }
    if not llada:
        works["batch-1"]()
    print("ready", flush=True)
    for name in sys.stdin:
        started = time.perf_counter()
        works[name.strip()]()
        print(time.perf_counter() - started, flush=True)


def compare(other, works, repeat, setting, busy, llada):
    from dlmengine.bench.timing import ratio, turn_order

    workers = {
        name: subprocess.Popen(
            [sys.executable, __file__, "--worker", str(tree), f"--llada={llada}"],
            env=os.environ | {"PYTHONPATH": str(tree.resolve())} | own,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, tree, own in [
            ("ours", Path(__file__).parents[2], setting),
            ("other", other, {}),
        ]
    }
    for worker in workers.values():
        assert worker.stdout.readline() == "ready\n"
    for _ in range(busy):
        atexit.register(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
    for work in works:
        seconds = {name: [] for name in workers}
        for number in range(math.ceil(ROUNDS[work] * repeat)):
            for name in turn_order(workers, number):
                time.sleep(0.1)  # for the other's threads to stop spinning
                print(work, file=workers[name].stdin, flush=True)
                seconds[name].append(float(workers[name].stdout.readline()))
        found = ratio(seconds["other"], seconds["ours"])
        print(f"{work}: {found.median:.3f} ({found.low:.3f}–{found.high:.3f}) times as fast")
    for worker in workers.values():
        worker.communicate()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("other", type=Path)
parser.add_argument("works", nargs="*", default=list(ROUNDS)[:3], help=", ".join(ROUNDS))
parser.add_argument("--repeat", type=float, default=1, help="take this many times the rounds")
parser.add_argument("--set", metavar="NAME=VALUE", help="a variable for our side alone")
parser.add_argument("--busy", type=int, default=0, help="run beside this many busy processes")
parser.add_argument("--llada", default="")
parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
if arguments.worker:
    with tempfile.TemporaryDirectory() as scratch:
        work_for_the_parent(Path(scratch), arguments.llada or None)
else:
    setting = dict([arguments.set.split("=", 1)] if arguments.set else [])
    compare(
        arguments.other, arguments.works, arguments.repeat, setting, arguments.busy, arguments.llada
    )
