"""A pack: the few SAE features that steer a model, small enough to share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from dlmengine.errors import InputError, LoadError, unknown
from dlmengine.files import PathLike, download, split_hub_path
from dlmengine.limits import MAX_STRENGTH, whole_number
from dlmengine.sae import SAE, load_sae
from dlmengine.steering.pack_file import read_pack, write_pack
from dlmengine.steering.records import (
    Attribute,
    Feature,
    Gate,
    Layer,
    ModelIdentity,
    Pole,
    SaeIdentity,
)

FILE_NAME = "pack.safetensors"
BASELINES = ("contrastive", "probe", "pca")


@dataclass(frozen=True, eq=False, repr=False)
class Pack:
    """Make one with `load`, `from_features` or `dlmengine fit`. A pack is never changed."""

    gate: Gate
    layers: dict[int, Layer]
    attributes: dict[str, Attribute]
    saes: dict[str, SaeIdentity]
    model: ModelIdentity | None = None  # None fits any model of the right width
    made: list[dict[str, Any]] = field(default_factory=list)
    name: str = "This pack"  # in messages
    _open_saes: dict[str, SAE] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.gate not in get_args(Gate):
            raise unknown("gate", self.gate, get_args(Gate))
        if not self.layers or not self.attributes:
            raise InputError(f"{self.name} needs at least one attribute with one feature.")
        for pole in self.poles:
            if self.poles.count(pole) > 1:
                raise InputError(f"{self.name} would have two poles named {pole!r}.")

    @property
    def width(self) -> int:
        return next(iter(self.layers.values())).w_dec.shape[1]

    @property
    def poles(self) -> list[str]:
        return [pole.name for attribute in self.attributes.values() for pole in attribute.poles]

    @classmethod
    def load(cls, source: PathLike) -> "Pack":
        """Open a file, a run folder, or "owner/repo" or "owner/repo/path" on the hub."""
        path = Path(source).expanduser()
        if path.is_dir():
            path /= FILE_NAME
        elif not path.exists():
            repo, inside = split_hub_path(source, "pack")
            if repo.endswith(".safetensors"):
                raise LoadError(f"There is no pack at {source}.")
            is_file = inside.endswith(".safetensors")
            path = download(repo, inside if is_file else Path(inside, FILE_NAME).as_posix())
        return cls(**read_pack(path), name=str(path))

    def save(self, path: PathLike) -> None:
        needed = self.needed_saes()
        if any(self.saes[key].location is None for key in needed):
            raise InputError("A native TopK pack records where its SAEs are: save and load them.")
        saes = {
            key: sae if key in needed else SaeIdentity(is_topk=sae.is_topk)
            for key, sae in self.saes.items()
        }
        write_pack(path, self.gate, self.layers, self.attributes, saes, self.model, self.made)

    @classmethod
    def from_features(
        cls,
        saes: Mapping[int, SAE],
        attributes: Mapping[str, Mapping[int, Mapping[int, float]]],
        gate: Gate = "relu",
    ) -> "Pack":
        """Build from {layer: SAE} and {attribute: {layer: {feature id: δ}}}.

        An attribute's name is also its pole, and its recommended strength is 1.
        """
        chosen: dict[int, set[int]] = {}
        for name, by_layer in attributes.items():
            _check_attribute(name, by_layer, saes)
            for layer, shifts in by_layer.items():
                if shifts:
                    chosen.setdefault(int(layer), set()).update(map(int, shifts))
        if len({saes[layer].width for layer in chosen}) > 1:
            raise InputError("The SAEs of one pack must have one width.")

        ids = {layer: sorted(chosen[layer]) for layer in sorted(chosen)}
        built = {
            name: Attribute(
                [Pole(name=name)],
                {
                    layer: _floats([float(shifts.get(j, 0)) for j in ids[layer]])
                    for layer, shifts in by_layer.items()
                    if shifts
                },
            )
            for name, by_layer in attributes.items()
        }
        used = {saes[layer].hash: saes[layer] for layer in ids}
        return cls(
            gate,
            {layer: _rows_of(saes[layer], ids[layer]) for layer in ids},
            built,
            {h: SaeIdentity(is_topk=s.k is not None, location=s.location) for h, s in used.items()},
            _open_saes=used if gate == "native" else {},
        )

    def merge(self, other: "Pack") -> "Pack":
        """Return a pack with the attributes of both. A feature that both use is held once."""
        both = f"{self.name} and {other.name}"
        if self.gate != other.gate:
            raise InputError(f"{both} have different gates: {self.gate} and {other.gate}.")
        models = {pack.model.fingerprint for pack in (self, other) if pack.model}
        if len(models) > 1 or self.width != other.width:
            raise InputError(f"{both} were made for different models.")
        for name in self.attributes.keys() & other.attributes.keys():
            raise InputError(f"{both} both have an attribute named {name!r}.")

        layers = {
            n: _joined([pack.layers[n] for pack in (self, other) if n in pack.layers], both)
            for n in sorted(self.layers.keys() | other.layers.keys())
        }

        def spread(values: dict[int, Tensor], pack: Pack) -> dict[int, Tensor]:
            return {
                n: _respread(v, pack.layers[n].features, layers[n].features)
                for n, v in values.items()
            }

        attributes = {
            name: replace(a, delta=spread(a.delta, pack), cohens_d=spread(a.cohens_d, pack))
            for pack in (self, other)
            for name, a in pack.attributes.items()
        }
        return Pack(
            self.gate,
            layers,
            attributes,
            self.saes | other.saes,
            self.model or other.model,
            self.made + other.made,
            _open_saes=self._open_saes | other._open_saes,
        )

    def baseline(self, kind: str) -> "Pack":
        """The paper's dense baseline as a `linear` pack: strength α adds α times a unit vector."""
        if kind not in BASELINES:
            raise unknown("baseline", kind, BASELINES)
        having = {name: a for name, a in self.attributes.items() if kind in a.vectors}
        if not having:
            raise InputError(f"{self.name} has no {kind} vectors; `dlmengine fit` makes them.")
        nothing = _floats([0] * self.width)
        features = [(kind, i) for i in range(len(having))]
        layers = {}
        for n in self.layers:
            rows = torch.stack([a.vectors[kind].get(n, nothing) for a in having.values()])
            layers[n] = Layer(features, rows * 0, rows[:, 0] * 0, rows, rows[:, 0] * 0)
        attributes = {
            name: Attribute([Pole(name=p.name) for p in a.poles], dict.fromkeys(layers, own))
            for own, (name, a) in zip(
                torch.eye(len(having)).to(nothing), having.items(), strict=True
            )
        }
        saes = {kind: SaeIdentity(is_topk=False)}
        return Pack("linear", layers, attributes, saes, self.model, self.made, self.name)

    def for_any_model(self) -> "Pack":
        """Lift the check that the model is the one fitted, as for a fine-tune of it."""
        return replace(self, model=None)

    def find(self, pole: str) -> tuple[str, int]:
        """A pole's attribute, and its place among that attribute's poles."""
        for name, attribute in self.attributes.items():
            for side, candidate in enumerate(attribute.poles):
                if candidate.name == pole:
                    return name, side
        raise unknown("pole", pole, self.poles)

    def needed_saes(self) -> list[str]:
        """TopK ranks a feature against the whole dictionary, which a pack does not hold."""
        return [key for key, sae in self.saes.items() if self.gate == "native" and sae.is_topk]

    def open_sae(self, key: str) -> SAE:
        if key not in self._open_saes:
            location = self.saes[key].location
            sae = load_sae(location or "")
            if sae.hash != key:
                raise LoadError(f"{self.name} was made from another SAE than is now at {location}.")
            self._open_saes[key] = sae
        return self._open_saes[key]

    def __repr__(self) -> str:
        return f"Pack(poles={self.poles}, layers={list(self.layers)}, gate={self.gate!r})"


def _check_attribute(name: object, by_layer: object, saes: Mapping[int, SAE]) -> None:
    if not isinstance(name, str) or not name:
        raise InputError(f"An attribute's name must be text, not {name!r}.")
    if not isinstance(by_layer, Mapping) or not all(
        isinstance(shifts, Mapping) for shifts in by_layer.values()
    ):
        raise InputError(f"{name!r} must be {{layer: {{feature id: δ}}}}, not {by_layer!r:.80}.")
    if not any(by_layer.values()):
        raise InputError(f"{name!r} shifts no feature.")
    for layer, shifts in by_layer.items():
        whole_number("A layer", layer, 0, 9999)
        if not isinstance(saes.get(layer), SAE):
            raise InputError(f"{name!r} names layer {layer}, which was given no SAE from load_sae.")
        for feature, delta in shifts.items():
            whole_number("A feature id", feature, 0, saes[layer].features - 1)
            if not isinstance(delta, Real | Tensor) or not math.fabs(delta) <= MAX_STRENGTH:
                raise InputError(f"{name!r} shifts feature {feature} by {delta!r}.")


def _floats(values: Any) -> Tensor:
    """Whatever default dtype and device the host program has set."""
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _rows_of(sae: SAE, ids: list[int]) -> Layer:
    threshold = torch.zeros_like(sae.b_enc) if sae.threshold is None else sae.threshold
    w_enc, b_enc, w_dec, limit = (
        t[ids].cpu() for t in (sae.w_enc, sae.b_enc, sae.w_dec, threshold)
    )
    return Layer([(sae.hash, j) for j in ids], w_enc, b_enc, w_dec, limit, sae.normalization)


def _joined(layers: list[Layer], names: str) -> Layer:
    if len({layer.normalization for layer in layers}) > 1:
        raise InputError(f"{names} normalise one layer's states differently.")
    place = {f: i for i, f in enumerate(f for layer in layers for f in layer.features)}
    w_enc, b_enc, w_dec, threshold = (
        torch.cat([getattr(layer, part) for layer in layers])[list(place.values())]
        for part in ("w_enc", "b_enc", "w_dec", "threshold")
    )
    return Layer(list(place), w_enc, b_enc, w_dec, threshold, layers[0].normalization)


def _respread(values: Tensor, old: Sequence[Feature], new: Sequence[Feature]) -> Tensor:
    by_feature = dict(zip(old, values.tolist(), strict=True))
    return values.new_tensor([by_feature.get(feature, 0.0) for feature in new])
