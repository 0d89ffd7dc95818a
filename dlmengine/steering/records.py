"""The parts of a pack. The pydantic ones are stored as they stand, in its JSON metadata."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from dlmengine.sae.model import Normalization

Gate = Literal["relu", "linear", "native"]
Feature = tuple[str, int]  # its SAE's hash, and its id there

BASELINES = ("contrastive", "probe", "pca")
VECTOR = "vector"
DENSE = (VECTOR, *BASELINES)  # in place of an SAE's hash, for a row that is a plain vector

# The op adds max(s, −h) of each row. Both constants are beyond any h or s that the limits allow.
NEVER_CLAMPED = 1e30  # as a row's bias: the row adds s, whatever its sign
SWITCHED_OFF = -(2.0**64)  # as δ: any positive strength adds −h


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


class ModelIdentity(Record):
    id: str  # a hub id, or a folder's name
    revision: str | None  # None for a folder
    # Samples of the weights in bfloat16, so that a copy in any folder or dtype is the same model.
    fingerprint: str  # of the first values of each tensor
    row_fingerprint: str | None = None  # of the first value of each row; None in older files
    # How the embedding's first column starts. Unlike a hash, it can be found in a model that
    # names its tensors otherwise or has rounded them.
    embedding_sample: tuple[float, ...] | None = None

    def matches(self, other: "ModelIdentity") -> bool:
        if self.fingerprint != other.fingerprint:
            return False
        if self.row_fingerprint and other.row_fingerprint:
            return self.row_fingerprint == other.row_fingerprint
        # The first values alone miss retrained embeddings, so hub models must share a name too.
        names = {model.id.split("/")[-1].lower() for model in (self, other) if model.revision}
        return len(names) < 2


def sample_embedding(table: Tensor) -> tuple[float, ...]:
    return tuple(table[:16, 0].bfloat16().nan_to_num().tolist())


class SaeIdentity(Record):
    is_topk: bool
    location: str | None = None  # stored only where the pack cannot steer without the SAE


class Calibration(Record):
    """One pole under one schedule."""

    recommended: PositiveFloat
    alpha_star: PositiveFloat  # the least strength that reaches the control threshold
    confidence: float  # the judge's, at the recommended strength


class Sensitivity(Record):
    """Theorem 1's s and c for each block of steps, with standard errors."""

    gain: Annotated[list[float], Field(min_length=1)]
    gain_error: list[NonNegativeFloat]
    cost: list[PositiveFloat]
    cost_error: list[NonNegativeFloat]
    strength: PositiveFloat  # at which they were measured
    samples: int
    sampler: str

    @model_validator(mode="after")
    def _one_of_each_per_block(self) -> "Sensitivity":
        if len({len(self.gain), len(self.gain_error), len(self.cost), len(self.cost_error)}) > 1:
            raise ValueError("gain, cost and their errors differ in length")
        return self


class Pole(Record):
    name: str
    fractions: dict[int, Annotated[list[NonNegativeFloat], Field(min_length=1)]] = {}  # by layer
    sampler: str | None = None  # under which the fractions were measured
    calibration: dict[str, Calibration] = {}  # by schedule
    sensitivity: Sensitivity | None = None
    warnings: list[str] = []
    positions: Literal["all", "reply"] = "all"  # which tokens it was trained to steer

    @model_validator(mode="after")
    def _layers_share_their_blocks(self) -> "Pole":
        if len({len(shares) for shares in self.fractions.values()}) > 1:
            raise ValueError("the layers' fractions differ in length")
        return self


class JudgeSpec(Record):
    """A hub classifier or, with `classes`, a logistic head on that model's embeddings."""

    model: str
    labels: dict[str, str]  # each pole's class
    classes: list[str] | None = None

    def __str__(self) -> str:
        return f"a logistic head on {self.model}" if self.classes else self.model


@dataclass(frozen=True, eq=False)
class Layer:
    """The features selected at one layer, by any attribute."""

    features: list[Feature]
    w_enc: Tensor  # [K, width]
    b_enc: Tensor  # [K]
    w_dec: Tensor  # [K, width]
    threshold: Tensor  # [K]; zero except for JumpReLU
    normalization: Normalization = "none"

    @property
    def dense_rows(self) -> list[int]:
        """The rows that are plain vectors, and so have no activation."""
        return [i for i, (key, _) in enumerate(self.features) if key in DENSE]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.w_enc, self.b_enc, self.w_dec, self.threshold]


@dataclass(frozen=True, eq=False)
class Attribute:
    """A positive strength moves toward the first pole."""

    poles: list[Pole]
    delta: dict[int, Tensor]  # by layer, [K]; zero at other attributes' features
    cohens_d: dict[int, Tensor] = field(default_factory=dict)
    vectors: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by baseline, then layer
    judge: JudgeSpec | None = None
    judge_head: Tensor | None = None  # [classes, embedding width + 1], the bias last

    @cached_property
    def holds(self) -> bool:
        """Whether it sets features' activations, rather than shifting them."""
        return any((delta == SWITCHED_OFF).any() for delta in self.delta.values())
