"""LLaDA-8B at its full size, with random weights: peak memory from load to last token, and speed.

python bench/speed/full_size.py FOLDER [--weights int8] [--steps 64]

The first run only writes the checkpoint to FOLDER, 16 GB. Linux only.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import random_llada

from dlmengine import Engine
from dlmengine.bench import hooks
from dlmengine.layers.packed import FORMATS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--weights", choices=FORMATS, default="int8")
parser.add_argument("--steps", type=int, default=64)
arguments = parser.parse_args()

is_new = not arguments.folder.exists()
source = random_llada.checkpoint(arguments.folder, 32)
if is_new:
    sys.exit("The checkpoint is written. Run this again, so that writing does not count as memory.")

started = time.perf_counter()
engine = Engine.load(source, device="cpu", weights=arguments.weights)
engine.pack = hooks.random_pack(engine.model.spec.width, engine.recipe.fit["layers"])
loaded = time.perf_counter()
settings = {"length": 64, "block": 32, "steps": arguments.steps, "cache": "dual", "seed": 0}
[sample] = engine.generate(list(random_llada.WORDS), steer=list(hooks.ATTRIBUTES), **settings)
speed = len(sample.tokens) / (time.perf_counter() - loaded)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(
    f"{arguments.weights}: loaded in {loaded - started:.0f} s; {len(sample.tokens)} tokens in "
    f"{sample.passes} passes, {speed:.2f} a second; peak {peak / 1e9:.2f} GB"
)
