"""Draw a chart of the files that `pytest bench --ratios=FILE` saves."""

import argparse
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from dlmengine.errors import Error, InputError, check_format
from dlmengine.io.files import read_json

FORMAT = 1
OURS, THEIRS = "#1f6fb2", "#a3a9b0"
NAMES = {
    "published": "published sampler (rewritten), unsteered",
    "dictionary": "our sampler, whole-dictionary hook",
    "unpacked": "dlmengine on F.linear, steered",
    "fused": "dlmengine, steered",
    "SAELens": "transformers, SAELens hook",
    "transformers unsteered": "transformers, unsteered",
}


def draw_generation(axes, case):
    medians = {name: statistics.median(seconds) for name, seconds in case["seconds"].items()}
    names = sorted(medians, key=medians.get)
    colours = [OURS if name == "fused" else THEIRS for name in names]
    bars = axes.barh([NAMES[name] for name in names], [medians[n] for n in names], color=colours)
    axes.bar_label(bars, [f"{medians[name]:.3g} s" for name in names], padding=3)
    axes.set_title(case["label"], loc="left", fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.12)


def draw_op(axes, cases, baseline, title):
    figures = [case["figures"][f"{baseline} / op"] for case in cases]
    labels = [case["label"] for case in cases]
    bars = axes.barh(labels, [figure["value"] for figure in figures], color=OURS)
    axes.bar_label(bars, [f"{figure['value']:.3g}×" for figure in figures], padding=3)
    axes.set_title(f"Speed of the op against {title} (tokens × width)", loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.margins(x=0.12)


def draw(paths, out):
    reports = [read_json(path) for path in paths]
    for path, report in zip(paths, reports, strict=True):
        check_format(report.get("format"), FORMAT, path)
        if "cases" not in report:
            raise InputError(f"{path} was not saved by `pytest bench --ratios=FILE`.")
    # A later file's case takes the place of an earlier one's.
    cases = {(c["group"], c["label"]): c for report in reports for c in report["cases"]}

    def group(name):
        return [case for (own, _), case in cases.items() if own == name]

    runs = group("against_published") + group("against_saelens")
    panels = [(len(case["seconds"]), draw_generation, (case,)) for case in runs]
    for baseline, title in (("dictionary", "the whole dictionary"), ("columns", "folded torch")):
        # The half-dense cases, where the op can skip least.
        if own := [c for c in group(f"op_against_{baseline}") if "50%" in c["label"]]:
            panels.append((len(own), draw_op, (own, baseline, title)))
    if not panels:
        raise InputError("These files hold none of the cases that the chart shows.")

    heights = [bars for bars, _, _ in panels]
    figure = Figure(
        figsize=(9, 0.5 + 0.25 * sum(heights) + 0.4 * len(panels)), layout="constrained"
    )
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (_, panel, arguments) in zip(column, panels, strict=True):
        panel(axes, *arguments)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0, labelsize=9)
    machines = {"{cpu}, threads: {threads}, float32".format(**r["machine"]) for r in reports}
    smoke = "SMOKE RUN: " if any(report["smoke"] for report in reports) else ""
    figure.suptitle(smoke + "; ".join(sorted(machines)), fontsize=11)
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratios", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("ratios.png"))
    arguments = parser.parse_args()
    try:
        draw(arguments.ratios, arguments.out)
    except (Error, OSError) as error:
        sys.exit(f"Error: {error}")
