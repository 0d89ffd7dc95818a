"""One batch, with different steering in each row."""

from dlmengine import Engine, Request

engine = Engine.load()
steers = [{}, "sports", "business", ["positive", "formal"], {"sports": 1.0, "informal": None}]
# One seed for all rows, so that they differ by their steering alone.
requests = [Request("I think this is", steer=steer, seed=0) for steer in steers]

for sample in engine.generate(requests, length=16):
    print(f"{sample.steer}\n  {sample.text!r}")
