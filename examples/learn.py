"""Learn a pole from eight sentences, and steer with it alone and beside a shipped one."""

from pathlib import Path

from dlmengine import Engine

engine = Engine.load()
sentences = (Path(__file__).parent / "sentences" / "cooking.txt").read_text().splitlines()
engine.pack = engine.pack.merge(engine.learn("cooking", sentences))

for steer in ({}, "cooking", ["cooking", "positive"]):
    [sample] = engine.generate("I think this is", steer=steer, seed=0)
    print(f"{steer or 'unsteered'}: {sample.text!r}")
