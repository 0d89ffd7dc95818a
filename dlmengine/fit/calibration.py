"""The calibration stage: each pole's response to strength, and the α* and advice that follow."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from dlmengine.errors import Error
from dlmengine.steering import Pack
from dlmengine.steering.records import Calibration
from dlmengine.sweep.metrics import Gates, Summary, summarize
from dlmengine.sweep.trials import Condition, Evaluator, rounded, shift_length

CONTROL = 0.8  # the confidence that defines α* (C.7.2)
SATURATED = 0.97
# Far stricter than the paper's gates, as this is what users get by default. Both are needed:
# over-steered text repeats itself, which flatters perplexity.
MOST_PERPLEXITY = 1.8
LEAST_DISTINCT = 0.88

# The search starts where the edit is this share of the states' spread, and moves by this factor.
FIRST_SHIFT = 0.1
FACTOR = math.sqrt(2)
MOST_STRENGTHS = 9

Curve = dict[float, Summary]  # by strength


def next_strength(curve: Curve, first: float, gates: Gates) -> float | None:
    """Go down until a strength is harmless and short of control, then up while text holds."""
    if not curve:
        return rounded(first)
    if len(curve) >= MOST_STRENGTHS:
        return None
    lowest, highest = curve[min(curve)], curve[max(curve)]
    may_descend = min(curve) > first / FACTOR**4
    is_broken = not any(map(gates.passed_by, curve.values()))
    if is_broken or (may_descend and (lowest.control >= CONTROL or not gates.passed_by(lowest))):
        return rounded(min(curve) / FACTOR)
    if highest.control < SATURATED and gates.passed_by(highest):
        return rounded(max(curve) * FACTOR)
    return None


def smoothed_control(curve: Curve, strength: float) -> float:
    """Averaged with its neighbours, or a few lucky samples would choose the strength."""
    strengths = sorted(curve)
    at = strengths.index(strength)
    return fmean(curve[s].control for s in [strength, *strengths[max(at - 1, 0) : at + 2]])


def conclude(curve: Curve, gates: Gates) -> tuple[Calibration, list[str]]:
    """Some strength must pass the gates."""
    warnings = []
    strengths = sorted(curve)
    usable = [s for s in strengths if gates.passed_by(curve[s])]
    saturated = [s for s in usable if curve[s].control >= SATURATED]
    recommended = min(saturated, default=max(usable, key=lambda s: smoothed_control(curve, s)))
    best = max(curve[s].control for s in usable)

    reached = next((i for i, s in enumerate(strengths) if curve[s].control >= CONTROL), None)
    if reached is None or best < CONTROL:
        warnings.append(f"confidence never reached {CONTROL} within the gates (at best {best:.2f})")
    if reached is None:
        alpha_star = recommended
    elif reached == 0:
        alpha_star = strengths[0]
    else:
        below, above = strengths[reached - 1 : reached + 1]
        share = (CONTROL - curve[below].control) / (curve[above].control - curve[below].control)
        alpha_star = below + share * (above - below)
    found = Calibration(
        recommended=recommended, alpha_star=alpha_star, confidence=curve[recommended].control
    )
    return found, warnings


def calibrate(
    evaluator: Evaluator, pack: Pack, poles: Sequence[str], spread: float, samples: int
) -> dict[str, dict[str, Any]]:
    """For each pole: `calibration` and `curves` by schedule, and `warnings`.

    `spread` is the length of a state's departure from the mean, summed over the pack's layers.
    """
    plain = evaluator.run([Condition(pack, {}, label="unsteered")], samples, "Unsteered")[0]
    baseline = summarize(plain, poles[:1])
    gates = Gates(MOST_PERPLEXITY * baseline.perplexity, LEAST_DISTINCT * baseline.distinct)
    found: dict[str, dict[str, Any]] = {
        pole: {"calibration": {}, "curves": {}, "warnings": []} for pole in poles
    }
    first = {pole: FIRST_SHIFT * spread / shift_length(pack, pack.find(pole)[0]) for pole in poles}
    for schedule in ("uniform", "adaptive"):
        for pole, curve in _search(evaluator, pack, schedule, first, gates, samples).items():
            if not any(map(gates.passed_by, curve.values())):
                raise Error(
                    f"No strength of {pole!r} is sound under the {schedule} schedule: from "
                    f"{min(curve):g} to {max(curve):g}, perplexity passed {MOST_PERPLEXITY} times "
                    "the unsteered figure, or the text repeated itself. No pack was written. Try "
                    "other --layers, more calibration_samples, or `dlmengine learn`."
                )
            calibration, warnings = conclude(curve, gates)
            found[pole]["calibration"][schedule] = calibration.model_dump()
            points = {0.0: summarize(plain, [pole])} | dict(sorted(curve.items()))
            found[pole]["curves"][schedule] = {s: p.model_dump() for s, p in points.items()}
            found[pole]["warnings"] += [f"Under {schedule}, {text}." for text in warnings]
            # Adaptive weights are at most 1, so it needs no less than uniform does.
            first[pole] = calibration.recommended
    return found


def _search(
    evaluator: Evaluator,
    pack: Pack,
    schedule: str,
    first: Mapping[str, float],
    gates: Gates,
    samples: int,
) -> dict[str, Curve]:
    """All poles take their next strength together, to fill the batches."""
    curves: dict[str, Curve] = {pole: {} for pole in first}
    while strengths := {
        pole: strength
        for pole, curve in curves.items()
        if (strength := next_strength(curve, first[pole], gates))
    }:
        conditions = [
            Condition(pack, {p: s}, schedule, label=schedule) for p, s in strengths.items()
        ]
        results = evaluator.run(conditions, samples, f"Calibrating {schedule}")
        for (pole, strength), scored in zip(strengths.items(), results, strict=True):
            curves[pole][strength] = summarize(scored, [pole])
    return curves
