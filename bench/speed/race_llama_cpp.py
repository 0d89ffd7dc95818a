"""Race llama.cpp on the same random LLaDA and threads. Ours is steered, and it is not.

python bench/speed/race_llama_cpp.py PROGRAMS FOLDER [--depth 4] [--rounds 3] [--weights int8]

PROGRAMS holds llama-diffusion-cli and llama-quantize, built for this machine. The weights are
written to FOLDER once, which needs `pip install gguf` and, at depth 4, 11 GB.

Build them with GGML_NATIVE=ON: some packaged builds have no AVX kernels. Built by GCC 12 on a CPU
with AMX, llama.cpp dies of an illegal instruction until `_tile_loadconfig` in its amx/mmq.cpp is
replaced by the `ldtilecfg` instruction itself. The published race has that one change.
"""

import argparse
import re
import statistics
import subprocess
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import random_llada
import torch
from turns import in_turn

from dlmengine import Engine
from dlmengine.bench import hooks
from dlmengine.bench.setup import steered_layers
from dlmengine.bench.timing import ratio
from dlmengine.tasks.inputs import whole_pass

RIVALS = {"int8": "Q8_0", "int4": "Q4_0"}
STEER = list(hooks.ATTRIBUTES)
CANVAS, LENGTH, BLOCK, STEPS = 128, 64, 32, 16
STAMP = re.compile(r"(\d+)\.(\d+)\.(\d+)\.\d+ I \s*(?:diffusion step|total time):")


def prompt(length):
    return [random_llada.WORDS[i % len(random_llada.WORDS)] for i in range(length)]


def their_step(program, file, length, block, steps):
    """The mean seconds of a step, from its log. The first, which pages the weights in, is left
    out, and so is the idle pass that it spends on each block's worth of prompt."""
    threads, blocks = torch.get_num_threads(), -(-length // block)
    command = [program, "-m", file, "-p", "".join(f"[{n}]" for n in prompt(CANVAS - length))]
    command += f"""
        --offline --log-prefix --log-timestamps -ngl 0 -t {threads} -tb {threads}
        -c {CANVAS} -b {CANVAS} -ub {CANVAS} --seed 0 --temp 1 --top-k 0 --top-p 1
        --diffusion-algorithm 4 --diffusion-block-length {block}
        --diffusion-steps {steps // blocks * (CANVAS // block)}""".split()
    log, stamps = b"", []
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        while len(stamps) <= steps and (more := child.stderr.read1()):
            log += more
            stamps = STAMP.findall(log.decode(errors="replace"))
        child.kill()
    times = [60 * int(minutes) + float(f"{s}.{ms}") for minutes, s, ms in stamps]
    assert len(times) > steps, log[-2000:]
    return statistics.mean(b - a for a, b in pairwise(times[1 : steps + 1]))


def timed(work, times=1):
    started = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - started) / times


def race(engine, theirs, whole_samples):
    """Each method's turn, and the pairs to compare."""
    model = engine.model
    layers = steered_layers(engine.recipe, model.spec.depth)
    engine.pack = hooks.random_pack(model.spec.width, layers)
    edits = {n: hooks.op_edit(engine.pack, STEER, n, engine.device) for n in layers}
    run = whole_pass(engine.model, engine.codec, [prompt(CANVAS)], None, None)
    run = run._replace(taps=[lambda x, layer, _: layer in edits and edits[layer](x)])
    every_logit = torch.inference_mode()(lambda: model.head(model(run)))
    settings = {"length": LENGTH, "block": BLOCK, "steps": STEPS, "temperature": 1, "seed": 0}
    sample = partial(engine.generate, prompt(CANVAS - LENGTH), steer=STEER, **settings)

    every_logit()
    # With four masks its draws cost next to nothing, which leaves the network.
    turns = {
        "their pass": lambda _: theirs(4, CANVAS, 4),
        "pass, every logit": lambda _: timed(every_logit, 3),
    }
    pairs = [("their pass", "pass, every logit")]
    if whole_samples:
        turns["their sample"] = lambda _: STEPS * theirs(LENGTH, BLOCK, STEPS)
        turns["sample"] = lambda _: timed(sample)
        turns["sample, dual cache"] = lambda _: timed(partial(sample, cache="dual"))
        pairs += [("their sample", "sample"), ("their sample", "sample, dual cache")]
    return turns, pairs


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("programs", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--depth", type=int, default=4)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--weights", choices=RIVALS, default="int8")
parser.add_argument("--pass-only", action="store_true", help="leave out the whole samples")
arguments = parser.parse_args()

source = random_llada.checkpoint(arguments.folder, arguments.depth)
file = random_llada.gguf_file(source, arguments.programs, RIVALS[arguments.weights])
turns, pairs = race(
    Engine.load(source, device="cpu", weights=arguments.weights),
    partial(their_step, arguments.programs / "llama-diffusion-cli", file),
    not arguments.pass_only,
)
played = list(map(in_turn(turns), range(arguments.rounds)))
print(f"{arguments.weights} against {file.stem}, threads: {torch.get_num_threads()}")
for rival, own in pairs:
    slow, fast = ([each[name] for each in played] for name in (rival, own))
    found = ratio(slow, fast)
    print(
        f"{own}: {statistics.median(fast):.3f} s against {statistics.median(slow):.3f}, "
        f"{found.median:.2f} times as fast ({found.low:.2f}–{found.high:.2f})"
    )
