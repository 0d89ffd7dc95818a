"""`steer` and `schedule` as they are typed: on the command line, or in a cell."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dlmengine.errors import InputError
from dlmengine.steering.schedule import Schedule, Weights, checked_weights, named_strengths


def parse_steer(parts: Sequence[str]) -> dict[str, float | None]:
    """Each part is POLE or POLE=STRENGTH, or several of those with commas between."""
    steer: dict[str, float | None] = {}
    for term in filter(str.strip, re.split("[,;]", ",".join(parts))):
        pole, equals, strength = map(str.strip, term.partition("="))
        if pole in steer:
            raise InputError(f"The pole {pole!r:.80} is steered twice.")
        try:
            steer[pole] = float(strength) if equals else None
        except ValueError:
            raise InputError(
                f"The strength of {pole!r:.80} is {strength!r:.80}, which is not a number."
            ) from None
    return named_strengths(steer)


def parse_schedule(parts: Sequence[str]) -> Schedule:
    """One name, one list of weights, or POLE=either for each of several poles."""
    terms = [term for part in parts for term in part.split(";") if term.strip()]
    if len(terms) <= 1 and "=" not in "".join(terms):
        return _weights(terms[0]) if terms else "uniform"
    by_pole: dict[str, Weights] = {}
    for term in terms:
        pole, equals, weights = map(str.strip, term.partition("="))
        if not equals or pole in by_pole:
            raise InputError("Give one schedule for all poles, or POLE=SCHEDULE once for each.")
        by_pole[pole] = _weights(weights)
    return by_pole


def _weights(text: str) -> Weights:
    weights: Weights = text.strip()
    with suppress(ValueError):  # then it is a name
        weights = [float(weight) for weight in text.split(",")]
    checked_weights(weights)
    return weights


def steer_field(value: Any) -> dict[str, float | None]:
    value = _unpacked(value)
    return parse_steer([value]) if isinstance(value, str) else named_strengths(value)


def schedule_field(value: Any) -> Schedule:
    value = _unpacked(value)
    if isinstance(value, str):
        return parse_schedule([value])
    for weights in value.values() if isinstance(value, dict) else [value]:
        checked_weights(weights)
    return value


def _unpacked(value: Any) -> Any:
    """A cell may hold what JSON Lines would."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{value:.80} is not JSON, which needs double quotes.") from None
