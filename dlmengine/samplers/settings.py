"""The sampling keywords, checked once."""

from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from dlmengine.errors import InputError, unknown, validate
from dlmengine.limits import MAX_LENGTH, MAX_STEPS

CONFIDENCE_ONLY = ("block", "lookahead", "order", "order_temperature", "eos_last")


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    sampler: Literal["ancestral", "analytic", "confidence"]
    length: Annotated[int, Field(ge=0, le=MAX_LENGTH)]
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] | None = None  # None: one for each mask
    block: Annotated[int, Field(ge=1, le=MAX_LENGTH)] | None = None
    lookahead: Annotated[int, Field(ge=0, le=MAX_LENGTH)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    guidance: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    order: Literal["low_confidence", "entropy", "margin", "max_prob", "random"] = "low_confidence"
    order_temperature: Annotated[float, Field(ge=0)] = 0.0
    ban_eos: bool = False
    eos_last: bool = False
    chat: bool = False
    positions: Literal["all", "generated", "masked"] = "all"

    @field_validator("*", mode="before")
    @classmethod
    def _numpy_integers_count(cls, value: Any) -> Any:
        return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value

    def updated(self, given: dict[str, Any]) -> "Sampling":
        """These settings with a caller's keywords. One that would do nothing is refused."""
        for name in given.keys() - Sampling.model_fields.keys():
            raise unknown("keyword", name, Sampling.model_fields)
        merged = validate(Sampling, self.model_dump() | given, "Sampling", InputError)
        if merged.sampler == "confidence":
            return merged
        off = {name: Sampling.model_fields[name].default for name in CONFIDENCE_ONLY}
        for name in CONFIDENCE_ONLY:
            if given.get(name, off[name]) != off[name]:
                raise InputError(f"{name} belongs to the confidence sampler, not {merged.sampler}.")
        return merged.model_copy(update=off)
