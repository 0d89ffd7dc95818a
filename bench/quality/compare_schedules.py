"""Compare uniform, adaptive and optimal at equal KL, under the ancestral sampler.

python bench/quality/compare_schedules.py OUT [--pack PACK] [--poles sports,negative] [-n 200]

It repeats the fit's dynamics and sensitivity stages under that sampler, into OUT/pack.safetensors,
and then compares the schedules on fresh seeds. The measured costs predict the strengths that spend
equal KL. What is left of the mismatch is taken out by comparing gain / sqrt(KL).
"""

import argparse
from pathlib import Path

import numpy as np

from dlmengine import Engine, Pack
from dlmengine.cli.output import print_table, say
from dlmengine.fit.dynamics import measure_dynamics
from dlmengine.fit.pipeline import with_poles
from dlmengine.fit.sensitivity import PairedRuns, measure_sensitivity
from dlmengine.fit.settings import FitSettings
from dlmengine.judges.models import Scorer
from dlmengine.steering import optimal
from dlmengine.steering.schedule import resolve
from dlmengine.sweep.metrics import interval

SAMPLING = {"sampler": "ancestral", "length": 16, "steps": 16}


def pole_of(pack, name):
    attribute, side = pack.find(name)
    return pack.attributes[attribute].poles[side]


def scorer(panel, pack, name):
    judge = panel.judges[pack.find(name)[0]]
    return lambda samples: judge([sample.text for sample in samples])[name]


def measure(engine, panel, settings, names, samples, path):
    """The pack with both stages redone. What an earlier run saved at `path` is kept."""
    if not path.exists():
        _, found = measure_dynamics(engine, engine.pack, settings, panel.confidence)
        redone = {"sampler": SAMPLING["sampler"], "sensitivity": None}
        with_poles(engine.pack, {name: f | redone for name, f in found.items()}).save(path)
    pack = Pack.load(path)
    twins = PairedRuns(engine, pack, settings.prompts, SAMPLING, seed=0)
    for name in names:
        pole = pole_of(pack, name)
        if pole.sensitivity is None:
            strength, score = pole.calibration["uniform"].alpha_star, scorer(panel, pack, name)
            measured, warnings = measure_sensitivity(
                twins, name, score, strength, settings.blocks, samples
            )
            pack = with_poles(pack, {name: {"sensitivity": measured, "warnings": warnings}})
            pack.save(path)
    return pack


def over_uniform(rows):
    """`rows` [..., samples, 4] holds a schedule's gain and KL, then uniform's."""
    gain, kl, uniform_gain, uniform_kl = np.moveaxis(rows.mean(-2), -1, 0)
    return gain / uniform_gain * np.sqrt(uniform_kl / kl)


def compare(twins, pack, pole, score, samples):
    def run(schedule, strength):
        steer = {pole.name: strength} if strength else {}
        return twins.run(steer, [(i, schedule) for i in range(samples)], score)

    measured, plain = pole.sensitivity, run("uniform", 0)
    # The whole run then spends about the KL that one block did when it was measured.
    base = measured.strength / len(measured.cost) ** 0.5
    uniform = run("uniform", base)
    for schedule in ("uniform", "adaptive", "optimal"):
        (spec,) = resolve(pack, {pole.name: 1}, schedule)
        weights = np.resize(np.abs(spec.alpha).mean(1), len(measured.cost)).tolist()
        strength = base * optimal.equal_cost_factor(weights, measured.cost)
        outcome = run(schedule, float(strength))
        gain = outcome.score - plain.score
        rows = np.column_stack([gain, outcome.kl, uniform.score - plain.score, uniform.kl])
        predicted = optimal.cosine(weights, measured.gain, measured.cost) / optimal.cosine(
            np.ones(len(weights)), measured.gain, measured.cost
        )
        yield [
            schedule,
            " ".join(f"{weight:.2f}" for weight in weights),
            f"{strength:.2f}",
            f"{outcome.kl.mean():.2f}",
            "{:.3f} ({:.3f} to {:.3f})".format(gain.mean(), *interval(gain, lambda g: g.mean(1))),
            "{:.2f} ({:.2f} to {:.2f})".format(over_uniform(rows), *interval(rows, over_uniform)),
            f"{predicted:.2f}",
        ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the measured pack")
parser.add_argument("--pack", default="roberta-sae")
parser.add_argument("--poles", default="sports,negative")
parser.add_argument("-n", type=int, default=200)
arguments = parser.parse_args()

engine, names = Engine.load(pack=arguments.pack), arguments.poles.split(",")
settings = FitSettings(**engine.pack.made[0]["settings"] | {"sampling": SAMPLING})
panel = Scorer(engine.pack.attributes, engine.device)
arguments.out.mkdir(parents=True, exist_ok=True)
pack = measure(engine, panel, settings, names, arguments.n, arguments.out / "pack.safetensors")

twins = PairedRuns(engine, pack, settings.prompts, SAMPLING, seed=1)
for name in names:
    pole = pole_of(pack, name)
    rows = list(compare(twins, pack, pole, scorer(panel, pack, name), arguments.n))
    say(f"{name}: {optimal.verdict(pole.sensitivity)}")
    print_table(
        ["schedule", "weights", "α", "KL", "gain (95%)", "over uniform (95%)", "predicted"], rows
    )
