"""Figures on when attributes form."""

import numpy as np
import torch
from matplotlib.axes import Axes

from dlmengine.analysis import timing
from dlmengine.analysis.report import drawing
from dlmengine.analysis.report.drawing import GREY, Section
from dlmengine.analysis.report.results import Missing, Results
from dlmengine.fit.dynamics import block_fractions
from dlmengine.steering.optimal import Array

PROGRESS = "Denoising steps taken"
SHARES = (0.25, 0.5, 0.75, 0.9)


def _over_time(found: Results, axes: Axes, curves: dict[str, Array]) -> None:
    for pole, curve in curves.items():
        style = drawing.pole_style(found, pole)
        axes.plot(np.linspace(0, 1, len(curve)), curve, marker="o", ms=2, **style)
    axes.set(xlim=(0, 1), ylim=(-0.02, 1.04), xticks=np.linspace(0, 1, 5))
    drawing.as_percent(axes.xaxis)


def emergence(found: Results) -> Section:
    curves = found.curves("mean")
    figure, row = drawing.layer_panels(curves, PROGRESS, "Emergence")
    for by_pole, axes in zip(curves.values(), row, strict=True):
        _over_time(found, axes, {pole: timing.emergence(mean) for pole, mean in by_pole.items()})
    drawing.add_legend(figure)
    counts = ", ".join(f"{pole} ({at['confident']})" for pole, at in found.dynamics.items())
    return Section(figure, notes=[f"Unsteered samples that the judge is confident of: {counts}."])


def commitment(found: Results) -> Section:
    curves = found.curves("mean")
    height = 0.7 + 0.27 * len(found.poles)
    figure, row = drawing.layer_panels(curves, "Emergence reached", "Pole", height)
    for by_pole, axes in zip(curves.values(), row, strict=True):
        times = [
            [timing.commitment_time(timing.emergence(mean), share) for share in SHARES]
            for mean in by_pole.values()
        ]
        image = drawing.heat_map(axes, times, list(by_pole), [f"{s:.0%}" for s in SHARES], 1, ".0%")
    drawing.as_percent(figure.colorbar(image, ax=row, label="Steps taken").ax.yaxis)
    return Section(figure)


def fractions(found: Results) -> Section:
    curves = found.curves("mean")
    height = 0.7 + 0.27 * len(found.poles)
    count = max(len(f) for pole in found.dynamics.values() for f in pole["fractions"].values())
    across = 4 if count <= 4 else 3
    figure, row = drawing.layer_panels(curves, "Block of steps", "Pole", height, across)
    for by_pole, axes in zip(curves.values(), row, strict=True):
        # Not the pack's own fractions, which are uniform where nothing grew.
        shares = [
            block_fractions(torch.from_numpy(mean), count) or [np.nan] * count
            for mean in by_pole.values()
        ]
        blocks = drawing.numbered(count)
        image = drawing.heat_map(axes, shares, list(by_pole), blocks, 1, ".0%")
    drawing.as_percent(figure.colorbar(image, ax=row, label="Share of growth").ax.yaxis)
    return Section(figure)


def anticipation(found: Results) -> Section:
    shares = {
        layer: {pole: timing.masked_share(by_mask) for pole, by_mask in by_pole.items()}
        for layer, by_pole in found.curves("by_mask").items()
    }
    shares = {n: at for n, at in shares.items() if np.isfinite(list(at.values())).any()}
    if not shares:
        raise Missing("No step had both masked and revealed positions at which the features fire.")
    figure, row = drawing.layer_panels(shares, PROGRESS, "Masked share of activation")
    for by_pole, axes in zip(shares.values(), row, strict=True):
        axes.axhline(0.5, color=GREY, lw=1, ls=":")
        _over_time(found, axes, by_pole)
    drawing.add_legend(figure)
    return Section(figure)
