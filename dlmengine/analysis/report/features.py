"""Figures on which features carry each attribute, and how they lie to one another."""

import math

import numpy as np

from dlmengine.analysis import effects, geometry
from dlmengine.analysis.report import drawing
from dlmengine.analysis.report.drawing import GREY, INK, Section, Table, label
from dlmengine.analysis.report.results import Missing, Results
from dlmengine.fit.features import MASK_RATES, strongest

STRONGEST = 50
DARKEST = 0.5  # few cosines in a wide model come near it


def dictionaries(found: Results) -> Section:
    rows = [
        [n, f"{at['explained_variance']:.0%}", f"{at['dead_features']:.0%}", f"{at['tokens']:,}"]
        for n, at in found.quality.items()
    ]
    header = ["Layer", "Variance explained", "Features that never fire", "Held-out tokens"]
    return Section(None, [Table(header, rows)])


def effect(found: Results) -> Section:
    contrasts = found.contrasts
    figure, row = drawing.layer_panels(found.layers, "Features, strongest first", "Sum of |d|")
    rows = []
    for name, contrast in contrasts.items():
        for layer, axes in zip(found.layers, row, strict=True):
            d = contrast[f"{layer}.cohens_d"].numpy()
            sums = effects.cumulative_effect(d, STRONGEST)
            axes.plot(np.append(0, sums), **drawing.attribute_style(found, name))
            spread = [effects.effective_dimension(part) for part in (np.diff(sums, prepend=0), d)]
            figures = [f"{sums[0]:.2f}", f"{sums[-1]:.1f}", *(f"{s:,.0f}" for s in spread)]
            rows.append([name, str(layer), *figures])
    drawing.same_scale(row)
    drawing.add_legend(figure)
    header = ["Attribute", "Layer", "Largest |d|", f"Sum of the top {STRONGEST}"]
    header += ["Their effective dimension", "That of all features"]
    return Section(figure, [Table(header, rows, "Totals and effective dimensions")])


def noise(found: Results) -> Section:
    selected: dict[int, dict[str, np.ndarray]] = {}
    for name, contrast in found.contrasts.items():
        for n in found.layers:
            if ids := strongest(contrast, n, found.run.settings.features_per_pole):
                selected.setdefault(n, {})[name] = contrast[f"{n}.cohens_d_by_rate"][:, ids].numpy()
    if not selected:
        raise Missing("No feature tells an attribute's poles apart.")
    layers, rows = sorted(selected), []
    figure, row = drawing.layer_panels(layers, "Tokens masked", "Mean |d|", 2.2)
    for layer, axes in zip(layers, row, strict=True):
        for name, d in selected[layer].items():
            style = drawing.attribute_style(found, name)
            axes.plot(MASK_RATES, effects.effect_by_noise(d), "o-", **style)
            rows.append([name, str(layer), f"{np.median(effects.noise_variation(d)):.0%}"])
        axes.set(xticks=MASK_RATES, ylim=(0, 1.08 * axes.get_ylim()[1]))
        drawing.as_percent(axes.xaxis)
    drawing.same_scale(row)
    drawing.add_legend(figure)
    header = ["Attribute", "Layer", "Median coefficient of variation of |d|"]
    return Section(figure, [Table(header, rows, "How much each feature varies")])


def words(found: Results) -> Section:
    features, tables = found.measured("words"), []
    for layer in sorted({feature["layer"] for feature in features}, reverse=True):
        rows = [
            [at["pole"], str(at["feature"]), f"{at['d']:+.2f}", at["words"]]
            for at in features
            if at["layer"] == layer
        ]
        tables.append(Table(["Pole", "Feature", "d", "Tokens"], rows, f"Layer {layer}"))
    return Section(None, tables)


def coupling(found: Results) -> Section:
    by_layer: dict[int, list[geometry.Coupling]] = {}
    for pair in geometry.couplings(found.pack):
        by_layer.setdefault(pair.layer, []).append(pair)
    if not by_layer:
        raise Missing("Coupling needs two attributes that steer one layer.")
    height = 0.8 + 0.45 * max(map(len, by_layer.values()))
    figure, row = drawing.layer_panels(by_layer, "|cos| between the edits", "Attributes", height)
    rows = []
    for pairs, axes in zip(by_layer.values(), row, strict=True):
        names = [f"{label(pair.first)},\n{label(pair.second)}" for pair in pairs]
        places = np.arange(len(pairs))
        realised, disjoint, bound = np.array([pair[-3:] for pair in pairs]).T
        axes.barh(places - 0.17, realised, 0.32, color=INK, label="as steered")
        axes.barh(places + 0.17, disjoint, 0.32, color=GREY, label="without shared features")
        axes.plot(bound.clip(max=1), places, "|", ms=16, mew=2.5, color="#e03131", label="bound")
        for place in places[bound > 1]:
            axes.text(0.97, place, _cosine(bound[place]), ha="right", va="center", size=8)
        axes.set_yticks(places, names)
        axes.set(xlim=(0, 1.03), ylim=(len(pairs) - 0.5, -0.5))
        axes.grid(False, axis="y")
        rows += [
            [str(p.layer), f"{p.first}, {p.second}", str(p.shared), *map(_cosine, p[-3:])]
            for p in pairs
        ]
    drawing.add_legend(figure)
    header = ["Layer", "Attributes", "Shared features", "As steered", "Without them", "Bound"]
    return Section(figure, [Table(header, rows, "Shared features, and the bounds in full")])


def _cosine(value: float) -> str:
    return f"{value:.2f}" if math.isfinite(value) else "none"


def cosines(found: Results) -> Section:
    pack = found.pack
    figure, row = drawing.layer_panels(pack.layers, "Features by attribute", "The same features", 3)
    for (layer, at), axes in zip(pack.layers.items(), row, strict=True):
        groups = {}
        for name, attribute in pack.attributes.items():
            own = np.flatnonzero(geometry.own_features(pack, name, layer))
            if len(own):
                groups[label(name)] = own[np.argsort(-attribute.delta[layer].numpy()[own])]
        rows = at.w_dec.numpy()[np.concatenate(list(groups.values()))]
        table = geometry.decoder_cosines(rows, rows)
        image = axes.imshow(table, "RdBu_r", vmin=-DARKEST, vmax=DARKEST, interpolation="none")
        sizes = np.array([len(own) for own in groups.values()])
        middles = sizes.cumsum() - sizes / 2 - 0.5
        axes.set_xticks(middles, groups)
        axes.set_yticks(middles, groups, rotation=90, va="center")
        axes.tick_params(length=0)
        axes.grid(False)
        axes.spines[:].set_visible(True)
        for edge in sizes.cumsum()[:-1] - 0.5:
            axes.axhline(edge, color=GREY, lw=0.8)
            axes.axvline(edge, color=GREY, lw=0.8)
    figure.colorbar(image, ax=row, label="Cosine", shrink=0.85, extend="both")
    return Section(figure)
