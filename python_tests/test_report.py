"""`dlmengine report` on a fit of a tiny model, with stand-ins for the judges."""

import base64
import csv
import json
import random
import shutil
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from dlmengine import Engine, Error, Pack, Request, analysis
from dlmengine.analysis.report import page, strength
from dlmengine.analysis.report.results import Results
from dlmengine.cli import main
from dlmengine.fit import pipeline
from dlmengine.fit.run import Run
from dlmengine.fit.settings import fit_settings
from dlmengine.io.log import locked
from dlmengine.judges.models import Judge, Scorer
from dlmengine.steering.records import Sensitivity
from dlmengine.sweep.run import sweep, sweep_settings

# Each pole's texts are made of its letters. The names would be mathematics, markup, missing from
# matplotlib's font, and left out of a legend.
LETTERS = {
    "$5 or $\\x": "abcdefghijklm",
    "<script>&": "nopqrstuvwxyz",
    "体育": "0123456789",
    "_спорт": "αβγδεζηθικλμνξοπρστυφχψω",
}
POLES = list(LETTERS)
ATTRIBUTES = {"<b>price": POLES[:2], "topic": POLES[2:]}
NEEDING_THE_MODEL = {
    "words": "words",
    "lens": "lens",
    "probes": "probes",
    "windows": "ablations",
    "counts": "ablations",
}


def count_letters(judge, texts):
    first, second = judge.spec.labels
    counts = np.array(
        [[sum(map(t.count, LETTERS[p])) + 0.5 for p in (first, second)] for t in texts]
    )
    share = counts[:, 0] / counts.sum(1)
    return {first: share.tolist(), second: (1 - share).tolist()}


@pytest.fixture(scope="module")
def finished(tiny_engine, tmp_path_factory):
    """A run with every stage, a sweep and every measure."""
    home, rng = tmp_path_factory.mktemp("report"), random.Random(0)
    attributes = {}
    for i, (name, poles) in enumerate(ATTRIBUTES.items()):
        with (home / f"{i}.csv").open("w", encoding="utf-8", newline="") as file:
            rows = [("".join(rng.choices(LETTERS[p], k=12)), p) for p in poles for _ in range(60)]
            csv.writer(file).writerows([("text", "label"), *rows])
        judge = {"model": "letters", "labels": dict(zip(poles, poles, strict=True))}
        attributes[name] = {"poles": poles, "corpus": str(home / f"{i}.csv"), "judge": judge}
    generating = {"prompts": ["(", ":"], "sampling": {"length": 8}}
    sizes = {"features": 64, "sae_steps": 20, "sae_batch": 128, "features_per_pole": 3}
    samples = {f"{stage}_samples": 6 for stage in ("dynamics", "calibration", "sensitivity")}
    changes = {"attributes": attributes, "layers": [0, 1], "sensitivity": True}
    changes |= {"measured_poles": [POLES[0], POLES[3]], **generating, **sizes, **samples}

    engine, run = tiny_engine("roberta"), home / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Judge, "__call__", count_letters)
        patch.setattr(Judge, "load", lambda _: None)
        patch.setattr(Judge, "digests", {})
        patch.setattr(Scorer, "perplexity", lambda _, texts: [90 / len(set(t)) for t in texts])
        settings = fit_settings(engine.recipe, engine.model.spec, changes, quick=True)
        pack = pipeline.fit(engine, settings, run)
        plan = {"targets": [POLES[0], POLES[3]], "samples": 4, "strengths": [1, 4], **generating}
        plan["methods"] = ["uniform", "adaptive", "contrastive", "prompt"]
        sweep(engine, pack, sweep_settings(engine, pack, plan), run / "sweep")
        analysis.measure(run, samples=4, device="cpu")
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "my run")


class Page(HTMLParser):
    """Every tag and address, and each section's text and the texts in its figure."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.missing = set(), [], set()
        self.text, self.labels, self.section = {None: ""}, {}, None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.addresses += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "section":
            self.section = attributes["id"]
            self.text[self.section] = ""
            if attributes.get("class") == "missing":
                self.missing.add(self.section)
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.labels[self.section] = [(t.text or "").strip() for t in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text[self.section] += data


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["dlmengine", "report", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def cut_short(run, last_stage):
    manifest = json.loads((run / "run.json").read_text())
    names = list(manifest["stages"])
    manifest["stages"] = {n: manifest["stages"][n] for n in names[: names.index(last_stage) + 1]}
    (run / "run.json").write_text(json.dumps(manifest))


@pytest.mark.filterwarnings("error")
def test_a_finished_run_gives_every_figure_offline_with_text_kept_as_text(run, monkeypatch, capsys):
    table = json.loads((run / "sweep/table.json").read_text())
    table["points"][0]["texts"][0] = "</td><iframe src=x> {{ 1 + 1 }} \x1b\u202e\ud800"
    (run / "sweep/table.json").write_text(json.dumps(table))
    monkeypatch.setattr(Engine, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        assert command(monkeypatch, run) == 0
        assert dict(matplotlib.rcParams.copy()) == before
    assert capsys.readouterr().out == f"Wrote {run / 'report.html'}\n"

    report = Page(run / "report.html")
    assert not report.missing
    assert set(page.ENTRIES) - set(report.labels) == {"advice", "texts", "dictionaries", "words"}
    assert all(address.startswith(("data:", "#")) for address in report.addresses)
    assert not report.tags & {"script", "b", "iframe"}
    assert "</td><iframe src=x> {{ 1 + 1 }} \\x1b\\u202e\\ud800" in report.text["texts"]
    assert all(pole in report.text["advice"] for pole in POLES)
    assert set(POLES) <= set(report.labels["emergence"])
    assert set(ATTRIBUTES) <= set(report.labels["effect"])


@pytest.mark.parametrize(
    ("last_stage", "drawn"),
    [("corpus", set()), ("features1", {"dictionaries", "effect", "noise"})],
)
def test_a_half_finished_run_says_what_gives_each_missing_figure(run, last_stage, drawn):
    cut_short(run, last_stage)
    shutil.rmtree(run / "sweep")
    report = Page(analysis.write_report(run))
    assert set(page.ENTRIES) - report.missing == drawn
    for name in report.missing:
        remedy = f"dlmengine fit --out '{run}'"
        if name in ("tradeoff", "interference", "texts"):
            remedy = f"dlmengine sweep '{run}'"
        if name in NEEDING_THE_MODEL:
            remedy = f"dlmengine report '{run}' --measure {NEEDING_THE_MODEL[name]}"
        assert remedy in report.text[name]


def test_what_an_earlier_fit_left_is_not_shown(run, tiny_engine):
    refit = Run.start(run, tiny_engine("roberta"), Run.open(run).settings)
    refit.stage("calibration", "other inputs", lambda folder: None)
    for name, remedy in (("lens", "--measure lens"), ("alpha", "dlmengine fit")):
        with pytest.raises(Error, match=remedy):
            analysis.save_figure(run, name, run / "figure.png")


def with_sensitivity(run, measured):
    pack = Pack.load(run)
    first, second = pack.attributes.values()
    fractions = {0: [1.0, 0, 0, 0], 1: [1.0, 0, 0, 0]}
    first.poles[0] = first.poles[0].model_copy(
        update={"sensitivity": measured, "fractions": fractions}
    )
    second.poles[1] = second.poles[1].model_copy(update={"sensitivity": None})
    replace(pack).save(Run.open(run).needed("pack") / "pack.safetensors")
    return Results(Run.open(run))


def test_the_verdict_on_a_gain_that_lies_in_one_block_of_four(run):
    errors = {"gain_error": [1e-6] * 4, "cost_error": [0] * 4}
    measured = Sensitivity(
        gain=[3, 0, 0, 0], cost=[2] * 4, strength=1, samples=9, sampler="confidence", **errors
    )
    exhibit = strength.sensitivity(with_sensitivity(run, measured))
    ((_, verdict, uniform, adaptive),) = exhibit.tables[0].rows
    assert "gains about 100% more" in verdict
    assert uniform.startswith("50% of the best gain (cos θ = 0.50")
    assert adaptive.startswith("100% of the best gain (cos θ = 1.00")
    ratio, margin = strength.gain_over_cost(measured)
    assert ratio == pytest.approx([2, 0, 0, 0])
    assert margin == pytest.approx([1.96e-6 * 2 / 3] * 4)

    useless = measured.model_copy(update={"gain": [-1, 0, 0, 0]})
    exhibit = strength.sensitivity(with_sensitivity(run, useless))
    assert "cos θ is unknown" in exhibit.tables[0].rows[0][2]
    with pytest.raises(Error, match="--sensitivity"):
        strength.sensitivity(with_sensitivity(run, None))


def test_ablations_cut_the_pack_and_match_it_when_whole(finished):
    found, pack = Results(Run.open(finished)), Pack.load(finished)
    assert list(found.ablations) == [POLES[0], POLES[3]]
    log = [json.loads(line) for line in (finished / "measures/ablations.jsonl").open()]
    engine = Run.open(finished).load_engine(None, "cpu", None)
    name, pole = next(iter(ATTRIBUTES)), POLES[0]
    steer = {pole: pack.attributes[name].poles[0].calibration["uniform"].recommended}
    cuts = [([0], 3), ([1], 3), ([0, 1], 3), ([0, 1], 1), ([0, 1], 5), ([0, 1], 50)]
    assert [(row.layers, row.features) for row in found.ablations[pole]] == cuts

    texts = set()
    for layers in ([0], [1], [0, 1]):
        attribute = pack.attributes[name]
        kept = replace(attribute, delta={n: attribute.delta[n] for n in layers})
        cut, method = replace(pack, attributes={name: kept}), f"layers {layers}, 3 features"
        rows = [row for row in log if row["method"] == method and row["steer"] == steer]
        requests = [Request(row["text"][0], steer, seed=row["seed"]) for row in rows]
        samples = engine.generate(requests, pack=cut, length=8)
        assert [sample.text for sample in samples] == [row["text"] for row in rows]
        texts.add(tuple(sample.text for sample in samples))
    assert len(texts) == 3


def test_a_measure_is_taken_once_for_each_size_and_leaves_the_fit_alone(run, monkeypatch):
    manifest, lens = (run / "run.json").read_text(), run / "measures/lens.json"
    monkeypatch.setattr(analysis, "write_report", lambda folder: folder)
    assert command(monkeypatch, run, "--measure", "lens, words", "-n", 3, "--device", "cpu") == 0
    assert json.loads(lens.read_text())["samples"] == 3
    assert (run / "run.json").read_text() == manifest

    monkeypatch.setattr(Engine, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    assert command(monkeypatch, run, "--measure", "lens", "-n", 3) == 0


def test_one_figure_as_an_image(finished, tmp_path):
    analysis.save_figure(finished, "lens", tmp_path / "lens.png")
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")
    for name, file, message in [
        ("lense", "a.png", "Did you mean 'lens'"),
        ("lens", "a.gif", "Choose from: png"),
        ("words", "a.png", "is a table"),
    ]:
        with pytest.raises(Error, match=message):
            analysis.save_figure(finished, name, tmp_path / file)


def test_bad_input_gets_one_message(run, monkeypatch):
    assert "is not a run folder" in command(monkeypatch, run / "absent", "--measure", "all")
    assert not (run / "absent").exists()
    assert "Did you mean 'probes'" in command(monkeypatch, run, "--measure", "probe")
    assert "go with --measure" in command(monkeypatch, run, "-n", 5)
    assert "number of samples" in command(monkeypatch, run, "--measure", "all", "-n", 0)
    with locked(run):
        assert "Another process" in command(monkeypatch, run, "--measure", "all")
    cut_short(run, "dynamics")
    assert "has not finished" in command(monkeypatch, run, "--measure", "all")
