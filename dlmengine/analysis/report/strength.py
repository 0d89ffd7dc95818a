"""Figures on the pack itself: its strengths and schedules."""

import numpy as np

from dlmengine.analysis.report import drawing
from dlmengine.analysis.report.drawing import GREY, INK, METHOD_COLOURS, Section, Table, label
from dlmengine.analysis.report.results import Missing, Results
from dlmengine.fit.calibration import CONTROL
from dlmengine.steering import Pack
from dlmengine.steering.optimal import (
    Array,
    efficiency,
    equal_cost_factor,
    optimal_weights,
    verdict,
)
from dlmengine.steering.records import Pole, Sensitivity
from dlmengine.steering.schedule import resolve, stretch
from dlmengine.sweep.metrics import Summary


def advice(found: Results) -> Section:
    rows = []
    for name, attribute in found.pack.attributes.items():
        for pole in attribute.poles:
            cells = [
                f"{at.recommended:g} ({at.confidence:.2f})" if at else "not calibrated"
                for at in map(pole.calibration.get, ("uniform", "adaptive"))
            ]
            rows.append([name, pole.name, *cells, str(attribute.judge)])
    notes = [
        f"Warning on {pole.name}: {text}" for pole in found.pack_poles for text in pole.warnings
    ]
    return Section(
        None, [Table(["Attribute", "Pole", "Uniform", "Adaptive", "Judge"], rows)], notes
    )


def response(found: Results) -> Section:
    measures = ["Confidence", "Perplexity", "Distinct bigrams"]
    figure, stacks = drawing.panels(map(label, found.calibration), "Strength α", measures, 1.5, 6)
    for pole, stack in zip(found.calibration.values(), stacks, strict=True):
        for schedule, curve in pole["curves"].items():
            strengths, points = list(map(float, curve)), [Summary(**p) for p in curve.values()]
            chosen = strengths.index(pole["calibration"][schedule]["recommended"])
            colour = METHOD_COLOURS[schedule]
            for axes, field in zip(stack, ("control", "perplexity", "distinct"), strict=True):
                values = [getattr(point, field) for point in points]
                axes.plot(strengths, values, "o-", color=colour, ms=3, label=schedule)
                axes.plot(strengths[chosen], values[chosen], "o", color=colour, ms=9, mfc="none")
                if field != "distinct":
                    low, high = np.array([getattr(p, f"{field}_interval") for p in points]).T
                    axes.fill_between(strengths, low, high, color=colour, alpha=0.13, lw=0)
        stack[0].axhline(CONTROL, color=GREY, lw=1, ls=":")
        stack[0].set_ylim(0, 1.06)
        drawing.as_logarithmic(stack[1], "y")
    drawing.same_scale(stack[2] for stack in stacks)
    drawing.add_legend(figure)
    return Section(figure)


def _alpha(pack: Pack, pole: Pole, schedule: str, blocks: int) -> Array:
    """The size of α at the recommended strength, as [layers, blocks], or [1, blocks] if shared."""
    (spec,) = resolve(pack, pole.name, schedule)
    return abs(stretch(spec.alpha, blocks)).T


def alpha(found: Results) -> Section:
    pack, poles = found.pack, [pole for pole in found.pack_poles if pole.calibration]
    height = 0.7 + 0.27 * (len(pack.layers) + 2)
    titles = [label(pole.name) for pole in poles]
    blocks = len(next(iter(poles[0].fractions.values())))
    across = 3 if blocks <= 4 else 2
    figure, stacks = drawing.panels(titles, "Block of steps", ["Schedule"], height, across)
    for pole, (axes,) in zip(poles, stacks, strict=True):
        rows = ["uniform", *(f"adaptive, layer {n}" for n in pack.layers)]
        schedules = ["uniform", "adaptive"]
        if pole.sensitivity:
            rows, schedules = [*rows, "optimal"], [*schedules, "optimal"]
        table = np.concatenate([_alpha(pack, pole, schedule, blocks) for schedule in schedules])
        form = ".2f" if table.max() < 1 else ".1f" if table.max() < 100 else ".0f"
        image = drawing.heat_map(axes, table, rows, drawing.numbered(blocks), table.max(), form)
        figure.colorbar(image, ax=axes, label="α")
    return Section(figure)


def gain_over_cost(measured: Sensitivity) -> tuple[Array, Array]:
    """s / c and its 95% margin, scaled to spend the KL of a uniform schedule of 1."""
    gain, cost = np.array(measured.gain), np.array(measured.cost)
    ratio = gain / cost
    error = np.hypot(measured.gain_error, ratio * measured.cost_error) / cost
    scale = equal_cost_factor(ratio.tolist(), measured.cost) if ratio.any() else 1
    return scale * ratio, 1.96 * scale * error


def _reached(weights: list[float], measured: Sensitivity) -> str:
    if max(measured.gain) <= 0:
        return "No block showed a gain, so cos θ is unknown."
    value, low, high = efficiency(weights, measured)
    return f"{value:.0%} of the best gain (cos θ = {value:.2f}, 95% interval {low:.2f}–{high:.2f})"


def sensitivity(found: Results) -> Section:
    poles = [(pole, pole.sensitivity) for pole in found.pack_poles if pole.sensitivity]
    if not poles:
        raise Missing(
            "This needs one more stage of the fit. Add the flag to the options that began it:",
            f"dlmengine fit --out {found.where} ... --sensitivity",
        )
    titles = [label(pole.name) for pole, _ in poles]
    figure, stacks = drawing.panels(titles, "Block of steps", ["Weight at equal KL"], 2.3, 3)
    rows = []
    for (pole, measured), (axes,) in zip(poles, stacks, strict=True):
        blocks = np.arange(len(measured.gain)) + 1
        schedules = {
            "uniform": [1.0] * len(blocks),
            "adaptive": _alpha(found.pack, pole, "adaptive", len(blocks)).mean(0).tolist(),
            "optimal": optimal_weights(measured),
        }
        for name, weights in schedules.items():
            scaled = np.array(weights) * equal_cost_factor(weights, measured.cost)
            edges, colour = np.arange(len(blocks) + 1) + 0.5, METHOD_COLOURS[name]
            line = "--" if name == "optimal" else "-"  # it often lies on uniform
            axes.stairs(scaled, edges, baseline=None, color=colour, lw=1.7, ls=line, label=name)
        ratio, margin = gain_over_cost(measured)
        axes.errorbar(blocks, ratio, margin, fmt="o", color=INK, lw=1.2, label="measured s / c")
        axes.axhline(0, color=GREY, lw=0.8)
        axes.set_xticks(blocks[:: -(-len(blocks) // 8)])
        reached = [_reached(schedules[name], measured) for name in ("uniform", "adaptive")]
        rows.append([pole.name, verdict(measured), *reached])
    drawing.add_legend(figure)
    header = ["Pole", "Verdict", "Uniform gets", "Adaptive gets"]
    note = "The noisier the measurement, the nearer ρ and cos θ are put to 1: read the intervals."
    return Section(figure, [Table(header, rows)], [note])
