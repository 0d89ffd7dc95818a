"""From a request's `steer` and `schedule` to its row of the α table (Eq. 2)."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from dlmengine.errors import InputError, unknown
from dlmengine.limits import MAX_STEPS, MAX_STRENGTH
from dlmengine.steering.optimal import Array, equal_cost_factor, optimal_weights
from dlmengine.steering.pack import Pack
from dlmengine.steering.records import Pole

Steer = str | Sequence[str] | Mapping[str, float | None] | None
Weights = str | Sequence[float]
Schedule = Weights | Mapping[str, Weights]

SCHEDULES = ("uniform", "adaptive", "uniform+e", "adaptive+e", "optimal")
MAX_WEIGHT = 1e6


class SteeringSpec(NamedTuple):
    """One steered pole of one row."""

    pole: str
    strength: float  # as given, or as recommended
    attribute: int
    alpha: Array  # [blocks of steps, layers]: signed, with every factor of Eq. 2 applied


def named_strengths(steer: Steer) -> dict[str, float | None]:
    """Every spelling of `steer` as {pole: strength}, where None asks for the recommended one."""
    if steer is None or isinstance(steer, str):
        return {steer: None} if steer else {}
    if isinstance(steer, Sequence) and all(isinstance(pole, str) for pole in steer):
        return dict.fromkeys(steer)
    if not isinstance(steer, Mapping):
        raise InputError(f"steer takes a pole, poles, or {{pole: strength}}, not {_shown(steer)}.")
    for pole, strength in steer.items():
        if not isinstance(pole, str):
            raise InputError(f"A pole's name must be text, not {_shown(pole)}.")
        is_number = isinstance(strength, Real) and not isinstance(strength, bool)
        if strength is not None and not (is_number and abs(strength) <= MAX_STRENGTH):
            raise InputError(
                f"The strength of {pole!r} is {_shown(strength)}. It must be a finite number, "
                f"at most {MAX_STRENGTH:g} in size."
            )
    return {pole: None if given is None else float(given) for pole, given in steer.items()}


def _shown(value: object) -> str:
    try:
        return f"{value!r:.80}"
    except ValueError:  # Python refuses to print thousands of digits
        return "a huge number"


def stretch(weights: Array, steps: int) -> Array:
    """Spread the first axis over `steps`: each weight repeats, or a step averages several."""
    if len(weights) <= steps:
        return weights[np.arange(steps) * len(weights) // steps]
    starts = np.arange(steps + 1) * len(weights) // steps
    return np.stack([part.mean(0) for part in np.split(weights, starts[1:-1])])


def checked_weights(weights: object) -> str | Array:
    if isinstance(weights, str):
        if weights not in SCHEDULES:
            raise unknown("schedule", weights, SCHEDULES)
        return weights
    try:
        values = np.asarray(weights, dtype=float)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        values = np.empty(0)
    is_list = values.ndim == 1 and 0 < len(values) <= MAX_STEPS
    has_booleans = isinstance(weights, Sequence) and any(isinstance(w, bool) for w in weights)
    if not is_list or has_booleans or not (abs(values) <= MAX_WEIGHT).all():
        raise InputError(
            f"A schedule is a name or a list of 1 to {MAX_STEPS} finite weights, numbers of at "
            f"most {MAX_WEIGHT:g} in size, not {_shown(weights)}."
        )
    return values


def resolve(pack: Pack, steer: Steer, schedule: Schedule) -> list[SteeringSpec]:
    """Check one row's steering against the pack, and work out each pole's α."""
    if isinstance(schedule, Mapping):
        by_pole = {pole: checked_weights(weights) for pole, weights in schedule.items()}
        for pole in by_pole:
            pack.find(pole)
    else:
        by_pole = dict.fromkeys(pack.poles, checked_weights(schedule))

    specs, alpha_stars, named = [], {}, named_strengths(steer)
    sharing = [name for name, given in named.items() if given is None and _is_tuned(pack, name)]
    for name, given in named.items():
        attribute, side = pack.find(name)
        poles = pack.attributes[attribute].poles
        # negative=2 is positive=-2, so the sign of α picks whose measurements apply.
        toward = poles[(side + ((given or 0) < 0)) % len(poles)]
        weights = by_pole.get(name, by_pole.get(toward.name, "uniform"))
        mode = weights.removesuffix("+e") if isinstance(weights, str) else "uniform"
        profile = _profile(pack, toward, mode) if isinstance(weights, str) else weights[:, None]
        # Only a pole that was never calibrated has the strength 1.
        if given is None and toward.calibration and mode not in {*toward.calibration, "optimal"}:
            raise _lacks(pack, toward, f"recommended strength for {mode}", "dlmengine fit")
        strength = recommended(toward, mode) if given is None else given
        if name in sharing and sharing[1:]:
            # KL grows with the square of a strength, so together they cost what one does alone.
            strength = float(f"{strength / len(sharing) ** 0.5:.3g}")
        if isinstance(weights, str) and weights.endswith("+e") and given:
            if mode not in toward.calibration:
                raise _lacks(pack, toward, f"calibration for {weights}", "dlmengine fit")
            alpha_stars[name] = toward.calibration[mode].alpha_star
        alpha = profile * (-strength if side else strength)
        if pack.attributes[attribute].holds and (alpha < 0).any():
            raise InputError(
                f"{name!r} holds features at a value, so its strength and schedule cannot be "
                "negative."
            )
        specs.append(SteeringSpec(name, strength, list(pack.attributes).index(attribute), alpha))

    ratios = {name: star / max(alpha_stars.values()) for name, star in alpha_stars.items()}
    return [spec._replace(alpha=spec.alpha * ratios.get(spec.pole, 1)) for spec in specs]


def steers_reply(pack: Pack, specs: Sequence[SteeringSpec]) -> bool:
    """Whether any of these poles was trained to leave the prompt alone."""
    attributes = list(pack.attributes.values())
    return any(p.positions == "reply" for spec in specs for p in attributes[spec.attribute].poles)


def _is_tuned(pack: Pack, pole: str) -> bool:
    """Whether `fit` or `learn` chose its strength, as the most that the text can bear."""
    attribute, side = pack.find(pole)
    is_learned = any(entry.get("pole") == pole for entry in pack.made)
    is_learned &= not pack.attributes[attribute].holds
    return is_learned or bool(pack.attributes[attribute].poles[side].calibration)


def recommended(pole: Pole, mode: str) -> float:
    if mode == "optimal" and pole.sensitivity:
        factor = equal_cost_factor(optimal_weights(pole.sensitivity), pole.sensitivity.cost)
        return recommended(pole, "uniform") * factor
    return pole.calibration[mode].recommended if mode in pole.calibration else 1.0


def recommended_for(pack: Pack, pole: str) -> float:
    """Of a pole that is steered alone, under the uniform schedule."""
    attribute, side = pack.find(pole)
    return recommended(pack.attributes[attribute].poles[side], "uniform")


def _profile(pack: Pack, pole: Pole, mode: str) -> Array:
    """Temporal weights as [blocks, layers], or [blocks, 1] where all layers share them."""
    if mode == "adaptive":
        if not pole.fractions:
            raise _lacks(pack, pole, "block fractions for adaptive", "dlmengine fit")
        flat = [1.0] * len(next(iter(pole.fractions.values())))
        grown = {layer: shares for layer, shares in pole.fractions.items() if any(shares)}
        fractions = np.array([grown.get(layer, flat) for layer in pack.layers]).T
        return fractions / fractions.max(0)  # Eq. 4
    if mode == "optimal":
        if not pole.sensitivity:
            raise _lacks(pack, pole, "sensitivity for optimal", "dlmengine fit --sensitivity")
        return np.array(optimal_weights(pole.sensitivity))[:, None]
    return np.ones((1, 1))


def _lacks(pack: Pack, pole: Pole, what: str, command: str) -> InputError:
    return InputError(f"{pack.name} has no {what} on {pole.name!r}; `{command}` measures that.")


def alpha_table(
    pack: Pack, rows: Sequence[Sequence[SteeringSpec]], steps: Sequence[int]
) -> np.ndarray:
    """α as [rows, steps, layers, attributes]. Rows with fewer steps end in zeros."""
    table = np.zeros((len(rows), max(steps), len(pack.layers), len(pack.attributes)), np.float32)
    for row, specs, count in zip(table, rows, steps, strict=True):
        for spec in specs:
            row[:count, :, spec.attribute] += stretch(spec.alpha, count)
    return table
