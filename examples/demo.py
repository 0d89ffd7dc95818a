"""One prompt and one seed: unsteered, under each attribute, and under all three."""

import textwrap
import time

from dlmengine import Engine

PROMPT, SEED = "I think this is", 0
STEERINGS = [[], ["positive"], ["sports"], ["formal"], ["positive", "sports", "formal"]]

engine = Engine.load()
engine.generate(PROMPT, steer="sports")  # a warm-up, so that the timings compare
print(f"RoBERTa-base as a masked denoiser, on {engine.device}\n")
for poles in STEERINGS:
    started = time.perf_counter()
    [sample] = engine.generate(PROMPT, steer=poles, seed=SEED)
    seconds = time.perf_counter() - started
    title = ", ".join(f"{pole}={strength:g}" for pole, strength in sample.steer.items())
    print(f"{title or 'unsteered'} ({seconds:.2f} s)")
    print(
        textwrap.fill(sample.text, 96, initial_indent="    ", subsequent_indent="    "), end="\n\n"
    )
