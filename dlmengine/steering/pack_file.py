"""A pack as one safetensors file. docs/architecture.md describes it."""

from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from dlmengine.errors import LoadError, check_format, validate
from dlmengine.io.files import PathLike, read_tensors, write_tensors
from dlmengine.sae.model import Normalization
from dlmengine.steering.records import (
    Attribute,
    Feature,
    Gate,
    JudgeSpec,
    Layer,
    ModelIdentity,
    Pole,
    Record,
    SaeIdentity,
)

FORMAT = 2  # 2 added optional fields to `ModelIdentity` and `Pole`


class _LayerEntry(Record):
    features: list[Feature]
    normalization: Normalization


class _AttributeEntry(Record):
    poles: Annotated[list[Pole], Field(min_length=1, max_length=2)]
    layers: list[int]
    has_cohens_d: bool
    baselines: dict[str, list[int]]
    judge: JudgeSpec | None


class _Header(Record):
    format: int
    model: ModelIdentity | None
    width: PositiveInt
    gate: Gate
    made: list[dict[str, Any]]
    saes: dict[str, SaeIdentity]
    layers: dict[NonNegativeInt, _LayerEntry]
    attributes: dict[str, _AttributeEntry]


def write_pack(
    path: PathLike,
    gate: Gate,
    layers: dict[int, Layer],
    attributes: dict[str, Attribute],
    saes: dict[str, SaeIdentity],
    model: ModelIdentity | None,
    made: list[dict[str, Any]],
) -> None:
    tensors = {
        f"layer.{n}.{part}": getattr(layer, part)
        for n, layer in layers.items()
        for part in ("w_enc", "b_enc", "w_dec", "threshold")
    }
    for name, a in attributes.items():
        for part, by_layer in {"delta": a.delta, "cohens_d": a.cohens_d, **a.vectors}.items():
            tensors |= {f"attribute.{name}.{n}.{part}": value for n, value in by_layer.items()}
        if a.judge_head is not None:
            tensors[f"attribute.{name}.judge_head"] = a.judge_head
    header = _Header(
        format=FORMAT,
        model=model,
        width=next(iter(layers.values())).w_dec.shape[1],
        gate=gate,
        made=made,
        saes=saes,
        layers={
            n: _LayerEntry(features=layer.features, normalization=layer.normalization)
            for n, layer in layers.items()
        },
        attributes={
            name: _AttributeEntry(
                poles=a.poles,
                layers=list(a.delta),
                has_cohens_d=bool(a.cohens_d),
                baselines={kind: list(by_layer) for kind, by_layer in a.vectors.items()},
                judge=a.judge,
            )
            for name, a in attributes.items()
        },
    )
    write_tensors(path, tensors, header.model_dump(mode="json"))


def read_pack(path: Path) -> dict[str, Any]:
    """Return the fields of a Pack."""
    tensors, metadata = read_tensors(path)
    check_format(metadata.get("format"), FORMAT, path)
    header = validate(_Header, metadata, path)
    width = header.width
    counts = {n: len(entry.features) for n, entry in header.layers.items()}
    if {key for entry in header.layers.values() for key, _ in entry.features} - set(header.saes):
        raise LoadError(f"{path} is damaged: it has features of an SAE that it does not list.")

    def take(name: str, *shape: int, then_any: bool = False) -> Tensor:
        tensor = tensors.get(name)
        if tensor is not None and then_any:
            shape += tensor.shape[-1:]
        if tensor is None or tensor.shape != shape or tensor.dtype != torch.float32:
            raise LoadError(f"{path} is damaged: {name} is missing or misshapen.")
        if not tensor.isfinite().all():
            raise LoadError(f"{path} is damaged: {name} is not finite.")
        return tensor

    def per_feature(name: str, part: str, layers: list[int]) -> dict[int, Tensor]:
        return {n: take(f"attribute.{name}.{n}.{part}", counts.get(n, -1)) for n in layers}

    layers = {
        n: Layer(
            entry.features,
            take(f"layer.{n}.w_enc", counts[n], width),
            take(f"layer.{n}.b_enc", counts[n]),
            take(f"layer.{n}.w_dec", counts[n], width),
            take(f"layer.{n}.threshold", counts[n]),
            entry.normalization,
        )
        for n, entry in header.layers.items()
    }
    attributes = {
        name: Attribute(
            entry.poles,
            per_feature(name, "delta", entry.layers),
            per_feature(name, "cohens_d", entry.layers if entry.has_cohens_d else []),
            {
                kind: {n: take(f"attribute.{name}.{n}.{kind}", width) for n in at}
                for kind, at in entry.baselines.items()
            },
            entry.judge,
            take(f"attribute.{name}.judge_head", len(entry.judge.classes), then_any=True)
            if entry.judge and entry.judge.classes
            else None,
        )
        for name, entry in header.attributes.items()
    }
    return {
        "gate": header.gate,
        "layers": layers,
        "attributes": attributes,
        "saes": header.saes,
        "model": header.model,
        "made": header.made,
    }
