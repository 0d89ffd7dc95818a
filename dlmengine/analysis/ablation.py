"""Steering with part of a pack: a window of its layers (C.3.3), or fewer features (F.2)."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from dlmengine.fit.features import assemble, strongest
from dlmengine.fit.run import Run
from dlmengine.steering import Pack
from dlmengine.sweep.metrics import Summary, interference, summarize
from dlmengine.sweep.trials import Condition, Evaluator

Cut = tuple[Sequence[int], int]  # the layers kept, and the features kept for each pole and layer


class Ablation(BaseModel):
    pole: str
    strength: float
    layers: list[int]
    features: int  # at most: a layer may have fewer that are significant
    summary: Summary
    unsteered: Summary
    interference: float | None  # None when there is no other attribute


def layer_windows(layers: Sequence[int]) -> list[list[int]]:
    """Each layer alone, each run of half of them, and all."""
    sizes = sorted({1, -(-len(layers) // 2), len(layers)})
    return [list(layers[i : i + size]) for size in sizes for i in range(len(layers) - size + 1)]


def ablate(
    run: Run,
    evaluator: Evaluator,
    strengths: Mapping[str, float],
    cuts: Sequence[Cut],
    samples: int,
) -> list[Ablation]:
    """Steer each pole uniformly with each cut, on the same prompts and seeds.

    A cut that leaves a pole's attribute no feature has no row.
    """
    saes, whole = run.saes(), Pack.load(run.needed("pack"))
    planned, conditions = [], [Condition(whole, {}, label="unsteered")]
    for pole, strength in strengths.items():
        name = whole.find(pole)[0]
        contrast, poles = run.contrast(name), {name: run.settings.attributes[name].poles}
        packs: dict[str, Pack] = {}  # cuts that keep the same features share their samples
        for layers, count in cuts:
            kept = {n: ids for n in layers if (ids := strongest(contrast, n, count))}
            if not kept:
                continue
            if (key := repr(kept)) not in packs:
                window = {n: saes[n] for n in kept}
                packs[key] = assemble(window, {name: contrast}, poles, count, whole.gate)
            label = f"layers {list(layers)}, {count} features"
            conditions.append(Condition(packs[key], {pole: strength}, label=label))
            planned.append((name, pole, layers, count))

    plain, *results = evaluator.run(conditions, samples, "Ablating")
    found = []
    for (name, pole, layers, count), scored in zip(planned, results, strict=True):
        summary, unsteered = summarize(scored, [pole]), summarize(plain, [pole])
        others = [a.poles[0].name for n, a in whole.attributes.items() if n != name]
        found.append(
            Ablation(
                pole=pole,
                strength=strengths[pole],
                layers=list(layers),
                features=count,
                summary=summary,
                unsteered=unsteered,
                interference=interference(summary, unsteered, others),
            )
        )
    return found
