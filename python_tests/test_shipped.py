"""The shipped pack on the real model: each pole moves the text its own way."""

from statistics import mean

import pytest

from dlmengine import Request
from dlmengine.judges.models import Panel

pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.mark.parametrize("attribute", ["sentiment", "topic", "style"])
def test_each_pole_is_judged_as_itself_and_not_as_its_opposite(default_engine, attribute):
    pack = default_engine.pack
    poles = [pole.name for pole in pack.attributes[attribute].poles]
    prompts = ["I think this is", "The experience was", "It was", "Today"]
    requests = [Request(p, pole, seed=i) for pole in poles for i, p in enumerate(prompts)]
    texts = [sample.text for sample in default_engine.generate(requests, length=12, fast=True)]
    found = Panel(pack.attributes, default_engine.device).judges[attribute](texts)
    own, other = slice(len(prompts)), slice(len(prompts), None)
    for pole, (steered, opposite) in zip(poles, [(own, other), (other, own)], strict=True):
        assert mean(found[pole][steered]) > mean(found[pole][opposite]) + 0.25, pole
