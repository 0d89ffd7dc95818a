"""A pack: the few SAE features that steer a model, small enough to share."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dlmengine.errors import InputError, LoadError, unknown
from dlmengine.io import hashing
from dlmengine.io.files import PathLike
from dlmengine.io.hub import download, split_hub_path
from dlmengine.sae import SAE, load_sae
from dlmengine.steering import control_vectors
from dlmengine.steering.building import dense_layer, erasers, floats, of_features, of_vectors
from dlmengine.steering.merging import merged
from dlmengine.steering.pack_file import read_pack, write_pack
from dlmengine.steering.records import (
    BASELINES,
    DENSE,
    VECTOR,
    Attribute,
    Gate,
    Layer,
    ModelIdentity,
    Pole,
    SaeIdentity,
)

__all__ = ["BASELINES", "FILE_NAME", "Pack"]

logger = logging.getLogger(__name__)

FILE_NAME = "pack.safetensors"
SUFFIXES = (".safetensors", control_vectors.SUFFIX)

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a clone.
MODELS = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
SHIPPED = {
    "roberta": MODELS / "roberta" / FILE_NAME,  # the default model's own
    "roberta-sae": MODELS / "roberta" / "sae.safetensors",
    "roberta-blend": MODELS / "roberta" / "blend.safetensors",
}
# A safetensors file under one of these names would open nowhere.
OTHER_FORMATS = (".pt", ".pth", ".bin", ".pkl", ".npy", ".npz", ".json", ".h5", ".onnx")


def check_suffix(path: PathLike) -> None:
    if (suffix := Path(path).suffix.lower()) in OTHER_FORMATS:
        raise InputError(f"A pack cannot be saved as {suffix}. Name it .safetensors or .gguf.")


@dataclass(frozen=True, eq=False, repr=False)
class Pack:
    """Make one with `load`, `from_features`, `from_vectors` or `dlmengine fit`. It is frozen."""

    gate: Gate
    layers: dict[int, Layer]
    attributes: dict[str, Attribute]
    saes: dict[str, SaeIdentity]
    model: ModelIdentity | None = None  # None fits any model of the right width
    made: list[dict[str, Any]] = field(default_factory=list)
    name: str = "This pack"  # in messages
    open_saes: dict[str, SAE] = field(default_factory=dict)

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
        """Open a file, a run folder, a shipped pack's name, or "owner/repo[/path]" on the hub."""
        path = Path(source).expanduser()
        if path.is_dir():
            path /= FILE_NAME
        elif not path.exists() and source in SHIPPED:
            path = SHIPPED[str(source)]
        elif not path.exists():
            repo, inside = split_hub_path(source, "pack")
            if repo.endswith(SUFFIXES):
                raise LoadError(f"There is no pack at {source}.")
            is_file = inside.endswith(SUFFIXES)
            path = download(repo, inside if is_file else Path(inside, FILE_NAME).as_posix())
        if path.suffix.lower() == control_vectors.SUFFIX:
            return replace(
                cls.from_vectors(control_vectors.read_control_vector(path)), name=str(path)
            )
        return cls(**read_pack(path), name=str(path))

    def save(self, path: PathLike) -> None:
        """As safetensors or, under the suffix .gguf, as a control vector for llama.cpp."""
        check_suffix(path)
        if Path(path).suffix.lower() == control_vectors.SUFFIX:
            return self._save_control_vector(path)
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
        *,
        hold: bool = False,
    ) -> "Pack":
        """Build from {layer: SAE} and {attribute: {layer: {feature id: δ}}}.

        Strength α shifts each feature by α·δ or, with `hold`, sets it to α·δ: 0 switches it off.
        An attribute's name is also its pole, and its recommended strength is 1.
        """
        if hold and gate == "linear":
            raise InputError("The linear gate reads no activations, so it cannot hold a feature.")
        layers, built = of_features(saes, attributes, hold)
        used = {saes[n].hash: saes[n] for n in layers}
        known = {
            h: SaeIdentity(is_topk=s.k is not None, location=s.location) for h, s in used.items()
        }
        if any(layer.dense_rows for layer in layers.values()):
            known[VECTOR] = SaeIdentity(is_topk=False)
        return cls(gate, layers, built, known, open_saes=used if gate == "native" else {})

    @classmethod
    def from_vectors(
        cls,
        vectors: Mapping[str, Mapping[int, Tensor | ArrayLike]],
        *,
        erase: bool = False,
        mean: Mapping[int, Tensor | ArrayLike] | None = None,
    ) -> "Pack":
        """Build from {attribute: {layer: vector}}. Strength α adds α · vector, as it is given.

        With `erase`, any α above 0 projects the direction out instead, or moves the states along
        it to those of `mean`, {layer: a neutral state}. An attribute's name is also its pole, and
        its recommended strength is 1.
        """
        if erase:
            return cls.from_features(*erasers(vectors, mean), hold=True)
        if mean is not None:
            raise InputError("mean says where erasing leaves the states, so it needs erase=True.")
        return cls("linear", *of_vectors(vectors), {VECTOR: SaeIdentity(is_topk=False)})

    def vectors(self, pole: str) -> dict[int, Tensor]:
        """{layer: what strength 1 adds there}. An edit that depends on the states is refused."""
        name, side = self.find(pole)
        found = {}
        for n, delta in self.attributes[name].delta.items():
            layer, shift = self.layers[n], (-1) ** side * delta
            if self.gate != "linear":
                if layer.w_enc[shift < 0].any():
                    raise InputError(
                        f"{pole!r} lowers features under a clamp, so its edit depends on the "
                        "states, and no vector holds it."
                    )
                shift = shift.maximum(-layer.b_enc.relu())
            if layer.normalization != "none":
                raise InputError(f"{pole!r} scales with the states' norm, so no vector holds it.")
            if shift.any():
                found[n] = shift @ layer.w_dec
        return found

    def _save_control_vector(self, path: PathLike) -> None:
        if len(self.poles) > 1:
            raise InputError(
                f"A control vector holds one pole, and {self.name} has {len(self.poles)}. Save "
                "Pack.from_vectors({pole: pack.vectors(pole)}) for each."
            )
        [[pole]] = (attribute.poles for attribute in self.attributes.values())
        model = self.model.id if self.model else "unknown"
        control_vectors.write_control_vector(path, pole.name, self.vectors(pole.name), model)
        if pole.positions == "reply":
            logger.warning(
                "%r steers only the reply, but this file steers the prompt too.", pole.name
            )

    def merge(self, other: "Pack") -> "Pack":
        """Return a pack with the attributes of both. A pack of vectors suits any gate."""
        if not isinstance(other, Pack):
            raise InputError(f"merge takes a Pack, not {other!r:.80}: use Pack.load first.")
        both = f"{self!r} and {other!r}"
        gates = {pack.gate for pack in (self, other) if set(pack.saes) - set(DENSE)}
        if len(gates) > 1:
            raise InputError(f"{both} have different gates: {self.gate} and {other.gate}.")
        if self.width != other.width:
            raise InputError(
                f"{both} were made for different models: of width {self.width} and {other.width}."
            )
        if self.model and other.model and not self.model.matches(other.model):
            raise InputError(f"{both} were made for different models.")
        if names := self.attributes.keys() & other.attributes.keys():
            raise InputError(f"{both} both have an attribute named {min(names)!r}: rename one.")
        if poles := set(self.poles) & set(other.poles):
            raise InputError(f"{both} would have two poles named {min(poles)!r}: rename one.")
        return Pack(
            gates.pop() if gates else "linear",
            *merged((self.layers, self.attributes), (other.layers, other.attributes), both),
            self.saes | other.saes,
            self.model or other.model,
            self.made + other.made,
            open_saes=self.open_saes | other.open_saes,
        )

    def baseline(self, kind: str) -> "Pack":
        """The paper's dense baseline as a `linear` pack: strength α adds α times a unit vector."""
        if kind not in BASELINES:
            raise unknown("baseline", kind, BASELINES)
        having = {name: a for name, a in self.attributes.items() if kind in a.vectors}
        if not having:
            raise InputError(f"{self.name} has no {kind} vectors; `dlmengine fit` makes them.")
        nothing = floats([0] * self.width)
        features = [(kind, i) for i in range(len(having))]
        layers = {}
        for n in self.layers:
            rows = torch.stack([a.vectors[kind].get(n, nothing) for a in having.values()])
            layers[n] = dense_layer(features, rows)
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
        if key not in self.open_saes:
            location = self.saes[key].location
            sae = load_sae(location or "")
            if sae.hash != key:
                raise LoadError(f"{self.name} was made from another SAE than is now at {location}.")
            self.open_saes[key] = sae
        return self.open_saes[key]

    def digest(self) -> str:
        """Of all that steers, so that a job's pack may be moved but not refitted."""
        attributes = self.attributes.values()
        tensors = [tensor for layer in self.layers.values() for tensor in layer.tensors]
        tensors += [delta for a in attributes for delta in a.delta.values()]
        steering = {"name", "fractions", "calibration", "sensitivity"}
        described: list[Any] = [
            self.gate,
            {n: [layer.features, layer.normalization] for n, layer in self.layers.items()},
            [list(a.delta) for a in attributes],
            [pole.model_dump(include=steering) for a in attributes for pole in a.poles],
        ]
        described += [p.name for a in attributes for p in a.poles if p.positions == "reply"]
        content = b"".join([*map(hashing.raw_bytes, tensors), json.dumps(described).encode()])
        return hashlib.sha256(content).hexdigest()

    def edit_digests(self) -> list[str]:
        """For each attribute, a name for what it does to the states, whatever its calibration."""
        shared = hashing.digest([self.gate, {n: at.tensors for n, at in self.layers.items()}])
        return [hashing.digest([shared, a.delta]) for a in self.attributes.values()]

    def __repr__(self) -> str:
        return f"Pack(poles={self.poles}, layers={list(self.layers)}, gate={self.gate!r})"
