"""Turn two opinions around, and show which words changed."""

from dlmengine import Engine, Request

requests = [
    Request("It is a clunky tablet at an absurd price.", steer="positive"),
    Request("My new glasses fit perfectly and look great.", steer="negative"),
]
for sample in Engine.load().rewrite(requests, seed=0):
    print(sample.text, [(edit["old"], edit["new"]) for edit in sample.edits])
