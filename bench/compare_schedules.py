"""Compare uniform, adaptive and optimal at equal KL, on seeds that the fit never used.

python bench/compare_schedules.py RUN [-n 200] [--dtype DTYPE]

RUN must have been fitted with --sensitivity. The measured costs predict the strengths that spend
equal KL. What is left of the mismatch is taken out by comparing gain / sqrt(KL).
"""

import argparse

import numpy as np

from dlmengine.cli.output import print_table, say
from dlmengine.evaluate.judges import Panel
from dlmengine.evaluate.metrics import interval
from dlmengine.fit.run import Run
from dlmengine.fit.sensitivity import Twins
from dlmengine.steering import optimal
from dlmengine.steering.schedule import resolve


def over_uniform(rows):
    """`rows` [..., samples, 4] holds a schedule's gain and KL, then uniform's."""
    gain, kl, uniform_gain, uniform_kl = np.moveaxis(rows.mean(-2), -1, 0)
    return gain / uniform_gain * np.sqrt(uniform_kl / kl)


def compare(twins, pack, pole, judge, samples):
    def run(schedule, strength):
        return twins.run(
            {pole.name: strength} if strength else {},
            [(i, schedule) for i in range(samples)],
            lambda made: judge([sample.text for sample in made])[pole.name],
        )

    measured, plain = pole.sensitivity, run("uniform", 0)
    # The whole run then spends about the KL that one block did when it was measured.
    base = measured.strength / len(measured.cost) ** 0.5
    uniform = run("uniform", base)
    for schedule in ("uniform", "adaptive", "optimal"):
        weights = np.resize(
            resolve(pack, {pole.name: 1}, schedule)[0].alpha.mean(1), len(measured.cost)
        )
        weights = np.abs(weights).tolist()
        strength = base * optimal.equal_cost_factor(weights, measured.cost)
        outcome = run(schedule, float(strength))
        gain = outcome.score - plain.score
        rows = np.column_stack([gain, outcome.kl, uniform.score - plain.score, uniform.kl])
        predicted = optimal.cosine(weights, measured.gain, measured.cost) / optimal.cosine(
            np.ones(len(weights)), measured.gain, measured.cost
        )
        yield [
            pole.name,
            schedule,
            f"{strength:.2f}",
            f"{outcome.kl.mean():.2f}",
            "{:.3f} ({:.3f} to {:.3f})".format(gain.mean(), *interval(gain, lambda g: g.mean(1))),
            "{:.2f} ({:.2f} to {:.2f})".format(over_uniform(rows), *interval(rows, over_uniform)),
            f"{predicted:.2f}",
        ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("-n", type=int, default=200)
parser.add_argument("--dtype")
arguments = parser.parse_args()

fitted = Run.open(arguments.run)
engine = fitted.load_engine(None, None, arguments.dtype)
pack, panel = engine.pack, Panel(engine.pack.attributes, engine.device)
twins = Twins(engine, pack, fitted.settings.prompts, fitted.settings.sampling, seed=1)
poles = [(n, pole) for n, a in pack.attributes.items() for pole in a.poles if pole.sensitivity]
print_table(
    ["pole", "schedule", "α", "KL", "gain (95%)", "over uniform (95%)", "predicted"],
    [row for n, pole in poles for row in compare(twins, pack, pole, panel.judges[n], arguments.n)],
)
for _, pole in poles:
    say(f"{pole.name}: {optimal.verdict(pole.sensitivity)}")
