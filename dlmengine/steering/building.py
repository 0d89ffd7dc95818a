"""A pack's layers and attributes, from an SAE's features or from plain vectors."""

import logging
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.limits import MAX_STRENGTH, whole_number
from dlmengine.sae import SAE
from dlmengine.steering.records import (
    NEVER_CLAMPED,
    SWITCHED_OFF,
    VECTOR,
    Attribute,
    Feature,
    Layer,
    Pole,
)

logger = logging.getLogger(__name__)

Parts = tuple[dict[int, Layer], dict[str, Attribute]]
Shifts = dict[str, dict[int, dict[Feature, float]]]  # by attribute, then layer


def floats(values: Any) -> Tensor:
    """Whatever default dtype and device the host program has set."""
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def of_features(saes: Mapping[int, SAE], attributes: object, hold: bool) -> Parts:
    if not isinstance(saes, Mapping):
        raise InputError(f"The SAEs must be {{layer: SAE}}, not {saes!r:.80}.")
    shifts: Shifts = {}
    for name, by_layer in _by_name_and_layer(attributes, "{feature id: δ}").items():
        shifts[name] = {
            n: found
            for n, given in by_layer.items()
            if (found := _shifts_at(name, n, given, saes.get(n), hold))
        }
        if not shifts[name]:
            raise InputError(f"{name!r} shifts no feature.")

    layers = {n: _rows_of(saes[n], features) for n, features in _features_by_layer(shifts).items()}
    if len({saes[n].width for n in layers}) > 1:
        raise InputError("The SAEs of one pack must have one width.")
    for n in layers:
        if saes[n].layer not in (None, n):
            logger.warning(
                "The SAE given for layer %d reads the output of layer %d, by its files. "
                "Give it as {sae.layer: sae}, unless you mean to move it.",
                n,
                saes[n].layer,
            )
    return layers, _attributes(shifts, layers)


def of_vectors(given: object) -> Parts:
    vectors = {
        name: {n: _vector(value, f"{name!r} at layer {n}") for n, value in by_layer.items()}
        for name, by_layer in _by_name_and_layer(given, "vector").items()
    }
    widths: dict[int, str] = {}
    for name, by_layer in vectors.items():
        if not any(vector.any() for vector in by_layer.values()):
            raise InputError(f"{name!r} has no vector but zeros, so it would steer nothing.")
        widths |= {len(v): f"{name!r} at layer {n} has {len(v)}" for n, v in by_layer.items()}
    if len(widths) > 1:
        raise InputError(f"The vectors of one pack need one width: {', '.join(widths.values())}.")

    rows = list(vectors.values())
    shifts: Shifts = {
        name: {n: {(VECTOR, i): 1.0} for n in vectors[name]} for i, name in enumerate(vectors)
    }
    layers = {
        n: dense_layer(features, torch.stack([rows[i][n] for _, i in features]))
        for n, features in _features_by_layer(shifts).items()
    }
    return layers, _attributes(shifts, layers)


def erasers(
    given: object, mean: object
) -> tuple[dict[int, SAE], dict[str, dict[int, dict[int, float]]]]:
    """Features to hold at zero: one for each side of the mean along each direction."""
    layers, attributes = of_vectors(given)
    means = _by_name_and_layer({"mean": {} if mean is None else mean}, "vector")["mean"]
    saes = {}
    for n, layer in layers.items():
        if mean is not None and n not in means:
            raise InputError(f"mean has no state for layer {n}.")
        centre = layer.w_dec[0] * 0 if mean is None else _vector(means[n], f"mean at layer {n}")
        if len(centre) != layer.w_dec.shape[1]:
            raise InputError(f"mean at layer {n} has {len(centre)} values, unlike the vectors.")
        unit = torch.nn.functional.normalize(layer.w_dec)
        rows = torch.stack([unit, -unit], 1).flatten(0, 1)
        saes[n] = SAE(rows, -rows @ centre, rows, centre * 0)
    held = {
        name: {
            n: {2 * int(d.argmax()) + side: 0.0 for side in (0, 1)} for n, d in own.delta.items()
        }
        for name, own in attributes.items()
    }
    return saes, held


def dense_layer(features: list[Feature], rows: Tensor) -> Layer:
    """For the `linear` gate, which reads no encoder."""
    return Layer(features, rows * 0, rows[:, 0] * 0, rows, rows[:, 0] * 0)


def _by_name_and_layer(given: object, leaf: str) -> dict[str, dict[int, Any]]:
    if not isinstance(given, Mapping):
        raise InputError(f"Attributes must be {{name: {{layer: {leaf}}}}}, not {given!r:.80}.")
    for name, by_layer in given.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"An attribute's name must be text, not {name!r}.")
        if not isinstance(by_layer, Mapping):
            raise InputError(f"{name!r} must be {{layer: {leaf}}}, not {by_layer!r:.80}.")
    return {
        name: {whole_number("A layer", n, 0, 9999): value for n, value in by_layer.items()}
        for name, by_layer in given.items()
    }


def _shifts_at(name: str, n: int, given: object, sae: object, hold: bool) -> dict[Feature, float]:
    if not isinstance(given, Mapping):
        raise InputError(f"{name!r} must be {{layer: {{feature id: δ}}}}, not {given!r:.80}.")
    if not isinstance(sae, SAE):
        raise InputError(f"{name!r} names layer {n}, which was given no SAE from load_sae.")
    shifts: dict[Feature, float] = {}
    for feature, value in given.items():
        j = whole_number("A feature id", feature, 0, sae.features - 1)
        number: Any = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        is_number = isinstance(number, Real) and not isinstance(number, bool)
        if not is_number or not (0 if hold else -MAX_STRENGTH) <= number <= MAX_STRENGTH:
            fault = f"holds feature {j} at" if hold else f"shifts feature {j} by"
            raise InputError(f"{name!r} {fault} {value!r:.80}.")
        shifts[sae.hash, j] = SWITCHED_OFF if hold else float(number)
        if hold and number:
            # The clamp takes away the feature's own activation, and a second row adds the new one.
            shifts[VECTOR, j] = float(number)
    return shifts


def _vector(value: Any, where: str) -> Tensor:
    try:
        vector = value.detach() if isinstance(value, Tensor) else floats(value)
        vector = vector.to("cpu", torch.float32).squeeze()
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError(f"{where} must be a vector of numbers, not {value!r:.80}.") from None
    if vector.dim() != 1:
        raise InputError(f"{where} must be one vector, [width], not {list(vector.shape)}.")
    if not (vector.abs() <= MAX_STRENGTH).all():
        raise InputError(f"{where} holds NaN, infinity or a value beyond {MAX_STRENGTH:g}.")
    return vector


def _features_by_layer(shifts: Shifts) -> dict[int, list[Feature]]:
    used: dict[int, set[Feature]] = {}
    for by_layer in shifts.values():
        for n, by_feature in by_layer.items():
            used.setdefault(n, set()).update(by_feature)
    return {n: sorted(used[n]) for n in sorted(used)}


def _attributes(shifts: Shifts, layers: dict[int, Layer]) -> dict[str, Attribute]:
    return {
        name: Attribute(
            [Pole(name=name)],
            {n: floats([at.get(f, 0.0) for f in layers[n].features]) for n, at in by_layer.items()},
        )
        for name, by_layer in shifts.items()
    }


def _rows_of(sae: SAE, features: list[Feature]) -> Layer:
    ids = [j for _, j in features]
    threshold = torch.zeros_like(sae.b_enc) if sae.threshold is None else sae.threshold
    w_enc, b_enc, w_dec, limit = (
        t[ids].cpu() for t in (sae.w_enc, sae.b_enc, sae.w_dec, threshold)
    )
    layer = Layer(features, w_enc, b_enc, w_dec, limit, sae.normalization)
    dense = layer.dense_rows
    w_enc[dense], b_enc[dense], limit[dense] = 0, NEVER_CLAMPED, 0
    return layer
