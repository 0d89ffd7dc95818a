"""Erase a subject from the model's states, rather than steering away from it."""

from pathlib import Path

from dlmengine import Engine

engine = Engine.load()
sentences = (Path(__file__).parent / "sentences" / "cooking.txt").read_text().splitlines()
pack = engine.learn("cooking", sentences, method="erase")

for steer in ({}, "cooking"):
    [sample] = engine.generate(
        "She went to the kitchen to", steer=steer, pack=pack, seed=0, length=12
    )
    print(f"{'erased' if steer else 'unsteered'}: {sample.text!r}")
