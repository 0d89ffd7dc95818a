"""Race llama.cpp, or a fork of it, on a real causal model. Ours is steered, and it is not.

python bench/speed/race_real_weights.py LLAMA_BENCH FILE.gguf [--weights int8] [-- FLAGS...]

LLAMA_BENCH is its llama-bench, built for this machine, and FLAGS go to it. The file holds --model.
A pass of several tokens reads a prompt and gives the last token's logits, and a pass of one is the
mean of writing 16. Ours is all of `generate`, with the draw, which llama-bench leaves out.
"""

import argparse
import json
import statistics
import subprocess
import time

import torch
from turns import in_turn

from dlmengine import Engine
from dlmengine.bench import hooks
from dlmengine.bench.setup import steered_layers
from dlmengine.bench.timing import ratio

SIZES, WRITTEN, REPEATS = (1, 8, 32, 128), 16, 3


def theirs(arguments):
    prompts = ",".join(map(str, SIZES[1:]))
    command = [arguments.program, "-m", arguments.file, *arguments.flags, "-o", "json"]
    command += f"-p {prompts} -n {WRITTEN} -r {REPEATS} -t {torch.get_num_threads()}".split()
    printed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    return {
        test["n_prompt"] or 1: statistics.median(test["samples_ns"]) / (test["n_gen"] or 1) / 1e9
        for test in json.loads(printed[printed.index("[\n") :])
    }


def ours(engine):
    def seconds(size):
        # A new prompt each time, or its keys would be found in the cache.
        prompt, length = torch.randint(100, 10_000, [size]).tolist(), WRITTEN if size == 1 else 1
        started = time.perf_counter()
        engine.generate(prompt, steer=list(hooks.ATTRIBUTES), length=length, ban_eos=True)
        return (time.perf_counter() - started) / length

    seconds(SIZES[1])
    return {size: statistics.median(seconds(size) for _ in range(REPEATS)) for size in SIZES}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("program")
parser.add_argument("file")
parser.add_argument("flags", nargs="*")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--weights", default="int8")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_intermixed_args()

engine = Engine.load(arguments.model, device="cpu", weights=arguments.weights)
spec = engine.model.spec
engine.pack = hooks.random_pack(spec.width, steered_layers(engine.recipe, spec.depth))
turns = {"theirs": lambda _: theirs(arguments), "ours": lambda _: ours(engine)}
played = list(map(in_turn(turns), range(arguments.rounds)))
for size in SIZES:
    slow, fast = ([each[name][size] for each in played] for name in turns)
    found = ratio(slow, fast)
    print(
        f"{size} tokens: {1e3 * statistics.median(fast):.1f} ms against "
        f"{1e3 * statistics.median(slow):.1f}, {found.median:.2f} times as fast "
        f"({found.low:.2f}–{found.high:.2f})"
    )
