"""Schedules of your own: weights that are stretched over the denoising steps."""

from dlmengine import Engine, Request

engine = Engine.load()
schedules = {
    "throughout": "uniform",
    "fading out": [1.0, 0.67, 0.33, 0.0],
    "second half only": [0, 1],
    "topic first, then mood": {"sports": [1, 0], "positive": [0, 1]},
}
requests = [Request("Today", schedule=schedule, seed=0) for schedule in schedules.values()]
samples = engine.generate(requests, steer=["sports", "positive"], length=16)

for name, sample in zip(schedules, samples, strict=True):
    print(f"{name}\n  {sample.text!r}")
