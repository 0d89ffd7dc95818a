"""Figures on which layers hold an attribute, and which parts of a pack do the steering."""

from collections.abc import Callable

import numpy as np
from matplotlib.ticker import MaxNLocator

from dlmengine.analysis.ablation import Ablation
from dlmengine.analysis.report import drawing
from dlmengine.analysis.report.drawing import GREY, INK, Section, label
from dlmengine.analysis.report.results import Results


def probes(found: Results) -> Section:
    accuracy = {name: by for name, by in found.probes.items() if name in found.attributes}
    figure, ((axes,),) = drawing.panels([""], "Layer", ["Accuracy of the probe"])
    for name, by_layer in accuracy.items():
        axes.plot(by_layer, "o-", **drawing.attribute_style(found, name))
    for layer in found.layers if found.run.result("quality") else ():
        axes.axvspan(layer - 0.5, layer + 0.5, color=GREY, alpha=0.15, lw=0, label="has an SAE")
    axes.axhline(0.5, color=GREY, lw=1, ls=":", label="chance")
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    drawing.as_percent(axes.yaxis)
    drawing.add_legend(figure)
    return Section(figure)


def lens(found: Results) -> Section:
    agreement = np.array(found.measured("lens"), float)
    depth, snapshots = agreement.shape
    height = 0.9 + 0.2 * depth
    figure, ((axes,),) = drawing.panels([""], "Denoising steps taken", ["Layer"], height)
    layers, times = list(map(str, range(depth))), [f"{i / snapshots:.0%}" for i in range(snapshots)]
    top = max(np.nanmax(agreement), 0.05)
    image = drawing.heat_map(axes, agreement, layers, times, top, ".0%")
    axes.invert_yaxis()
    drawing.as_percent(figure.colorbar(image, ax=axes, label="Final tokens named").ax.yaxis)
    return Section(figure)


def windows(found: Results) -> Section:
    own = found.run.settings.features_per_pole
    kept = {p: [row for row in rows if row.features == own] for p, rows in found.ablations.items()}

    def name(row: Ablation) -> str:
        return "–".join(map(str, sorted({row.layers[0], row.layers[-1]})))

    return _ablations(found, kept, "Layers steered", name)


def counts(found: Results) -> Section:
    kept = {}
    for pole, rows in found.ablations.items():
        whole = max((row.layers for row in rows), key=len)
        kept[pole] = sorted((r for r in rows if r.layers == whole), key=lambda r: r.features)
    return _ablations(
        found, kept, "Features for each pole and layer", lambda row: str(row.features)
    )


def _ablations(
    found: Results,
    by_pole: dict[str, list[Ablation]],
    xlabel: str,
    name: Callable[[Ablation], str],
) -> Section:
    titles = [f"{label(pole)}, α = {rows[0].strength:g}" for pole, rows in by_pole.items()]
    measures = ["Confidence", "Perplexity", "Interference"][: 2 + (len(found.attributes) > 1)]
    figure, stacks = drawing.panels(titles, xlabel, measures, 1.4)
    for (pole, rows), stack in zip(by_pole.items(), stacks, strict=True):
        colour, places = drawing.pole_style(found, pole)["color"], range(len(rows))
        for axes, field in zip(stack, ("control", "perplexity"), strict=False):
            low, high = np.array([getattr(row.summary, f"{field}_interval") for row in rows]).T
            axes.vlines(places, low, high, color=colour, lw=1.3)
            axes.plot([getattr(row.summary, field) for row in rows], "o", color=colour, ms=5)
            plain = getattr(rows[0].unsteered, field)
            axes.axhline(plain, color=INK, lw=1, ls=":", label="unsteered")
        for axes in stack[2:]:
            axes.bar(places, [row.interference or 0 for row in rows], 0.4, color=colour)
        for axes in stack:
            axes.set_xticks(places, map(name, rows))
            axes.set_xlim(-0.5, len(rows) - 0.5)
        stack[0].set_ylim(-0.04, 1.06)
        drawing.as_logarithmic(stack[1], "y")
    drawing.same_scale(axes for stack in stacks for axes in stack[2:])
    drawing.add_legend(figure)
    samples = next(iter(by_pole.values()))[0].summary.samples
    note = f"{samples} samples for each point. Lines are 95% intervals; the bars have none."
    return Section(figure, notes=[note])
