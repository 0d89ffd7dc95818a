"""The shipped packs on the real model: each pole moves the text its own way."""

from statistics import mean

import pytest
import torch
from support import POLES

from dlmengine import Pack, Request
from dlmengine.judges.poles import PoleJudges


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("poles", POLES.values(), ids=POLES)
@pytest.mark.parametrize("name", [None, "roberta-sae", "roberta-blend"])
def test_each_pole_is_judged_as_itself_and_not_as_its_opposite(default_engine, name, poles):
    pack = Pack.load(name) if name else default_engine.pack
    prompts = ["I think this is", "The experience was", "It was", "Today"]
    requests = [Request(p, pole, seed=i) for pole in poles for i, p in enumerate(prompts)]
    samples = default_engine.generate(requests, pack=pack, length=12, cache="dual")
    jury = PoleJudges(pack, None, torch.device("cpu"))
    jury.load(poles)
    scores = jury([sample.text for sample in samples], [poles] * len(samples))
    halves = scores[: len(prompts)], scores[len(prompts) :]
    for pole, (own, opposite) in zip(poles, (halves, halves[::-1]), strict=True):
        assert mean(s[pole] for s in own) > mean(s[pole] for s in opposite) + 0.25, pole


def test_a_file_comes_before_the_shipped_pack_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Pack.load("roberta-blend").poles == [pole for pair in POLES.values() for pole in pair]
    Pack.from_vectors({"mine": {0: [1.0, 0.0]}}).save("roberta-blend")
    assert Pack.load("roberta-blend").poles == ["mine"]


def test_the_default_pack_keeps_the_features_strengths_and_schedules():
    trained, fitted = Pack.load("roberta"), Pack.load("roberta-sae")
    for name, attribute in fitted.attributes.items():
        for old, new in zip(attribute.poles, trained.attributes[name].poles, strict=True):
            assert (new.name, new.calibration) == (old.name, old.calibration)
            assert old.fractions.items() < new.fractions.items()
