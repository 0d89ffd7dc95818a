"""What the figures share: their style, colours and layouts."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike

from dlmengine.analysis.report.results import Results

WIDTH = 11  # inches; at 96 pixels each, about the page's width
INK, GREY = "#22272e", "#8b939c"
STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    "text.parse_math": False,  # a label may hold dollar signs
    "svg.fonttype": "none",  # the browser has fonts for scripts that matplotlib's lacks
    "svg.hashsalt": "dlmengine",  # so that one run always gives one page
}
ATTRIBUTE_COLOURS = ("#c2255c", "#0c8599", "#7048e8", "#5c940d", "#a9600a", "#495057")
METHOD_COLOURS = {
    "unsteered": INK,
    "uniform": "#1c6fc4",
    "adaptive": "#e8710a",
    "uniform+e": "#86bdf0",
    "adaptive+e": "#f7bd7b",
    "optimal": "#2b9348",
    "contrastive": "#80563a",
    "probe": "#b784c9",
    "pca": "#adb5bd",
    "prompt": "#b5a800",
}
LONGEST_LABEL = 28
MOST_NUMBERED_COLUMNS = 8

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | list[str]]]  # a list is shown as tokens
    fold: str = ""  # if given, the table opens from a line with this title


class Section(NamedTuple):
    figure: Figure | None = None
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()


def visible(text: str) -> str:
    """Control characters as escapes: they would break an SVG, or reorder the text around them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def label(text: str) -> str:
    text = visible(text)
    text = text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"
    return f" {text}" if text.startswith("_") else text  # legends skip those


def attribute_style(found: Results, name: str) -> dict[str, Any]:
    place = list(found.attributes).index(name)
    return {"color": ATTRIBUTE_COLOURS[place % len(ATTRIBUTE_COLOURS)], "label": label(name)}


def pole_style(found: Results, pole: str) -> dict[str, Any]:
    """Its attribute's colour, dashed for the second pole."""
    place, side = divmod(found.poles.index(pole), 2)
    colour = ATTRIBUTE_COLOURS[place % len(ATTRIBUTE_COLOURS)]
    return {"color": colour, "linestyle": "--" if side else "-", "label": label(pole)}


def panels(
    titles: Iterable[str],
    xlabel: str,
    ylabels: Sequence[str],
    height: float = 2.6,
    most_across: int = 4,
) -> tuple[Figure, list[list[Axes]]]:
    """For each title a stack of axes, one for each y label. The stacks wrap evenly into bands."""
    names, deep = list(titles), len(ylabels)
    bands = -(-len(names) // most_across)
    across = -(-len(names) // bands)
    size = min(WIDTH, 2.5 + 3.5 * across), 0.35 + bands * (deep * height + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(bands * deep, across, hspace=0.08 if bands > 1 else None)
    stacks = []
    for i, title in enumerate(names):
        band, column = divmod(i, across)
        stack = [figure.add_subplot(grid[band * deep + row, column]) for row in range(deep)]
        stack[0].set_title(visible(title))
        stack[-1].set_xlabel(xlabel)
        for axes, ylabel in zip(stack, ylabels, strict=True):
            axes.set_ylabel("" if column else ylabel)
        stacks.append(stack)
    return figure, stacks


def layer_panels(
    layers: Iterable[int], xlabel: str, ylabel: str, height: float = 2.6, most_across: int = 4
) -> tuple[Figure, list[Axes]]:
    figure, stacks = panels((f"Layer {n}" for n in layers), xlabel, [ylabel], height, most_across)
    return figure, [axes for (axes,) in stacks]


def same_scale(row: Iterable[Axes]) -> None:
    every = list(row)
    limits = [limit for axes in every for limit in axes.get_ylim()]
    for axes in every:
        axes.set_ylim(min(limits), max(limits))


def add_legend(figure: Figure) -> None:
    entries = {
        text: handle
        for axes in figure.axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    inches = sum(len(text) + 8 for text in entries) / 15
    lines = math.ceil(inches / figure.get_figwidth())
    across = math.ceil(len(entries) / lines)
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=across)


def as_percent(axis: Any) -> None:
    axis.set_major_formatter(PercentFormatter(1, decimals=0))


def as_logarithmic(axes: Axes, name: str) -> None:
    """Plain numbers at the ticks, and enough of them. Call it once the data are drawn."""
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if high / low < 4:
        axes.set(**{f"{name}scale": "linear"})
        return
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 60 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def heat_map(
    axes: Axes,
    values: ArrayLike,
    rows: Sequence[str],
    columns: Sequence[str],
    top: float,
    form: str,
) -> AxesImage:
    """From zero to `top`. Cells show their numbers in `form` where there is room."""
    cells = np.asarray(values, float)
    colours = matplotlib.colormaps["Blues"].with_extremes(bad="#e3e5e8")
    image = axes.imshow(cells, colours, vmin=0, vmax=top, aspect="auto", interpolation="none")
    every = -(-len(columns) // MOST_NUMBERED_COLUMNS)
    axes.set_xticks(range(0, len(columns), every), columns[::every])
    axes.set_yticks(range(len(rows)), map(label, rows))
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    if every == 1:
        for (row, column), value in np.ndenumerate(cells):
            text = "–" if np.isnan(value) else format(value, form)
            ink = "white" if value > 0.6 * top else INK
            axes.text(column, row, text, ha="center", va="center", color=ink, size=8)
    return image


def numbered(count: int) -> list[str]:
    return [str(i + 1) for i in range(count)]
