"""Figures from the sweep: the methods' control, quality, interference and texts."""

from dlmengine.analysis.report import drawing
from dlmengine.analysis.report.drawing import INK, METHOD_COLOURS, Section, Table, label
from dlmengine.analysis.report.results import Missing, Results
from dlmengine.sweep.run import Point

TEXTS_SHOWN = 3


def _by_targets(points: list[Point]) -> dict[str, list[Point]]:
    grouped: dict[str, list[Point]] = {}
    for point in points:
        grouped.setdefault(" + ".join(map(label, point.targets)), []).append(point)
    return grouped


def _method(point: Point) -> str:
    strength = "" if point.strength is None else f", α = {point.strength:g}"
    return point.method + strength + ("" if point.passes else " (fails the gates)")


def tradeoff(found: Results) -> Section:
    grouped, settings = _by_targets(found.sweep.points), found.sweep.settings
    figure, stacks = drawing.panels(grouped, "Distinct bigrams", ["Confidence"] * 2, 2.1)
    rows = []
    for (targets, points), stack in zip(grouped.items(), stacks, strict=True):
        for method in dict.fromkeys(point.method for point in points):
            own = sorted((p for p in points if p.method == method), key=lambda p: p.strength or 0)
            control, colour = [point.summary.control for point in own], METHOD_COLOURS[method]
            sizes = [6 + 26 * (i + 1) / len(own) for i in range(len(own))]
            chosen = [point.is_chosen for point in own].index(True)
            for axes, field in zip(stack, ("perplexity", "distinct"), strict=True):
                quality = [getattr(point.summary, field) for point in own]
                if own[0].strength is None:
                    axes.plot(quality, control, "D", color=colour, ms=6, zorder=4, label=method)
                    continue
                axes.plot(quality, control, color=colour, lw=1.3, label=method)
                axes.scatter(quality, control, sizes, color=colour, lw=0, zorder=3)
                axes.plot(quality[chosen], control[chosen], "o", color=colour, ms=10, mfc="none")
        for axes in stack:
            axes.set_ylim(-0.04, 1.06)
        stack[0].set_xlabel("Perplexity")
        drawing.as_logarithmic(stack[0], "x")
        stack[1].invert_xaxis()  # so that text gets worse to the right in both
        rows += [[targets, *_operating_point(point)] for point in points if point.is_chosen]
    drawing.add_legend(figure)
    header = ["Poles", "Method", "Confidence (95%)", "Perplexity (95%)", "Distinct bigrams"]
    note = (
        f"{settings.samples} samples for each point, in {found.sweep.dtype}. The gates: median "
        f"perplexity under {settings.most_perplexity:g}, and distinct bigrams at "
        f"{settings.least_distinct:g} of the unsteered figure or more."
    )
    return Section(figure, [Table(header, rows, "The ringed points as a table")], [note])


def _operating_point(point: Point) -> list[str]:
    summary = point.summary
    return [
        _method(point),
        "{:.2f} ({:.2f}–{:.2f})".format(summary.control, *summary.control_interval),
        "{:.0f} ({:.0f}–{:.0f})".format(summary.perplexity, *summary.perplexity_interval),
        f"{summary.distinct:.2f}",
    ]


def interference(found: Results) -> Section:
    steered = [p for p in found.sweep.points if p.is_chosen and p.method != "unsteered"]
    grouped = _by_targets([point for point in steered if point.interference is not None])
    if not grouped:
        raise Missing("The sweep left no attribute unsteered, so none could be disturbed.")
    height = 0.7 + 0.2 * max(map(len, grouped.values()))
    figure, stacks = drawing.panels(grouped, "Shift in other attributes", ["Method"], height, 3)
    widest = max(point.interference or 0 for points in grouped.values() for point in points)
    for points, (axes,) in zip(grouped.values(), stacks, strict=True):
        methods = [point.method for point in points]
        shifts = [point.interference or 0 for point in points]
        bars = axes.barh(methods, shifts, 0.7, color=[METHOD_COLOURS[m] for m in methods])
        control = [f"target {point.summary.control:.2f}" for point in points]
        axes.bar_label(bars, control, padding=3, size=8, color=INK)
        axes.set_xlim(0, 1.45 * widest or 1)
        axes.invert_yaxis()
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", length=0)
    return Section(figure)


def texts(found: Results) -> Section:
    tables = []
    for targets, points in _by_targets([p for p in found.sweep.points if p.is_chosen]).items():
        rows = [[_method(point), *point.texts[:TEXTS_SHOWN]] for point in points]
        header = ["Method", *(f"Sample {n}" for n in drawing.numbered(len(rows[0]) - 1))]
        tables.append(Table(header, rows, targets))
    return Section(None, tables)
