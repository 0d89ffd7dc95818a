"""What a fit does: the recipe's [fit] table, with the user's changes."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dlmengine.backbones import Spec
from dlmengine.errors import InputError, validate
from dlmengine.io.tables import folded
from dlmengine.loading.recipe import Recipe
from dlmengine.steering.records import Gate, JudgeSpec

Count = Annotated[int, Field(ge=1, le=10_000_000)]
Samples = Annotated[int, Field(ge=2, le=100_000)]

# `--quick` lowers each of these to at most this.
QUICK = {
    "features": 4096,
    "sae_steps": 360,
    "sae_batch": 1024,
    "dead_after": 100,
    "general_texts": 6000,
    "text_tokens": 64,
    "texts_per_pole": 300,
    "dynamics_samples": 40,
    "blocks": 4,
    "calibration_samples": 20,
    "sensitivity_samples": 60,
}
QUICK_LENGTH = 32


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class AttributeSettings(_Strict):
    poles: tuple[str, str]
    corpus: str  # a file, or hf://datasets/OWNER/NAME/PATH
    text_column: str = "text"
    label_column: str = "label"
    names: dict[str, str] = {}  # for labels stored as codes
    # A score at or above the first threshold is the first pole; at or below the second, the other.
    score_column: str | None = None
    label_by_judge: bool = False  # the score is the judge's confidence in the first pole
    thresholds: tuple[float, float] | None = None
    most_rows: PositiveInt | None = None
    judge: JudgeSpec | None = None  # None trains a head on a held-out part of the corpus
    confident: dict[str, float] = {}  # by pole: the confidence that dynamics asks of a sample

    @model_validator(mode="after")
    def _is_coherent(self) -> "AttributeSettings":
        if len({folded(pole) for pole in self.poles} - {""}) < 2:
            raise ValueError("the two poles need different names")
        if (self.score_column or self.label_by_judge) and not self.thresholds:
            raise ValueError("labels from a score need thresholds")
        if self.thresholds and self.thresholds[0] <= self.thresholds[1]:
            raise ValueError("the first threshold must be above the second")
        if self.label_by_judge and not self.judge:
            raise ValueError("label_by_judge needs a judge")
        if self.judge and set(self.judge.labels) != set(self.poles):
            raise ValueError("the judge needs a label for each pole")
        return self


class FitSettings(_Strict):
    """docs/fitting.md explains each."""

    attributes: Annotated[dict[str, AttributeSettings], Field(min_length=1)]
    general: list[str]
    encoding: str = "utf-8"
    seed: NonNegativeInt = 42
    layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal["auto"]
    saes: list[str] = []
    gate: Gate = "relu"

    features: Annotated[int, Field(ge=2, le=1 << 20)]
    k: PositiveInt
    sae_steps: Count
    sae_batch: Annotated[int, Field(ge=2, le=1 << 16)]
    learning_rate: PositiveFloat
    dead_after: PositiveInt
    reuse: PositiveInt
    general_texts: Count
    text_tokens: PositiveInt

    texts_per_pole: Count
    features_per_pole: PositiveInt = 20
    avoid_words: list[Annotated[str, Field(pattern=r"^\S+$")]] = []

    sampling: dict[str, Any] = {}
    prompts: Annotated[list[str], Field(min_length=1)]
    measured_poles: list[str] | None = None
    dynamics_samples: Samples
    blocks: Annotated[int, Field(ge=1, le=256)]
    calibration_samples: Samples
    sensitivity: bool = False
    sensitivity_samples: Samples = 200

    def subset(self, *names: str) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(names))


def default_layers(recipe: Recipe, spec: Spec) -> list[int]:
    """The recipe's layers, at the same relative depth in a model of another size."""
    depth = recipe.spec.depth
    return sorted({layer * spec.depth // depth for layer in recipe.fit["layers"]})


def likely_layers(recipe: Recipe, spec: Spec, settings: FitSettings) -> list[int]:
    """For forecasts: as many layers as the fit will use, before probes or given SAEs say which."""
    if settings.saes:
        return [spec.depth - 1] * len(settings.saes)
    return default_layers(recipe, spec) if settings.layers == "auto" else sorted({*settings.layers})


def fit_settings(recipe: Recipe, spec: Spec, changes: dict[str, Any], quick: bool) -> FitSettings:
    width = recipe.spec.width
    values = {"prompts": recipe.sweep["prompts"], "sensitivity_samples": 200, **recipe.fit}
    values["layers"] = default_layers(recipe, spec)
    values["features"] = values["features"] * spec.width // width
    values["k"] = min(values["k"], spec.width // 4)
    if quick:
        values |= {name: min(values[name], most) for name, most in QUICK.items()}
        values |= {"learning_rate": 1e-3, "reuse": 4}
        if recipe.sampling.length > QUICK_LENGTH:
            values["sampling"] = {"length": QUICK_LENGTH, "steps": QUICK_LENGTH}
    if "attributes" in changes:
        values["general"] = []  # the user's own corpus needs nothing else
    sampling = values.get("sampling", {}) | dict(changes.get("sampling", {}))
    settings = validate(FitSettings, values | changes | {"sampling": sampling}, "Fit", InputError)

    if settings.layers != "auto" and max(settings.layers) >= spec.depth:
        raise InputError(f"This model's layers are 0 to {spec.depth - 1}, not {settings.layers}.")
    if settings.k > settings.features:
        raise InputError(f"k is {settings.k}, but there are only {settings.features} features.")
    poles = [pole for attribute in settings.attributes.values() for pole in attribute.poles]
    if len(set(poles)) < len(poles):
        raise InputError(f"Each pole needs a name of its own, but they are {', '.join(poles)}.")
    if absent := [pole for pole in settings.measured_poles or () if pole not in poles]:
        raise InputError(f"measured_poles names {absent[0]!r}, not one of {', '.join(poles)}.")
    return settings
