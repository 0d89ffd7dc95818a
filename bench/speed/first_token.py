"""The time from a new process to the first token, against `import torch` alone.

python bench/speed/first_token.py [--model M] [--weights int8]

The first load, which may download the model and fill the cache of packed weights, is apart.
"""

import argparse
import statistics
import subprocess
import sys

PROGRAM = """
from time import perf_counter
times = [perf_counter()]
import torch
times.append(perf_counter())
from dlmengine import Engine
from transformers import PreTrainedTokenizerFast
times.append(perf_counter())
engine = Engine.load({model!r}, device="cpu", weights={weights!r})
times.append(perf_counter())
next(engine.stream("I think this is"))
print(*(now - times[0] for now in [*times[1:], perf_counter()]))
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model")
parser.add_argument("--weights")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

command = [sys.executable, "-c", PROGRAM.format(**vars(arguments))]
first, *later = (
    list(map(float, subprocess.check_output(command).split())) for _ in range(arguments.rounds + 1)
)
loads = statistics.median(loaded - imported for _, imported, loaded, _ in later)
ratios = sorted(token / torch for torch, *_, token in later)
print(
    f"The load takes {first[2] - first[1]:.1f} s past the imports at first, and then {loads:.1f} s."
)
print(
    f"The first token takes {statistics.median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f}) "
    "times as long as importing torch."
)
