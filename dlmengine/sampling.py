"""The sampling keywords: the one definition behind the flags, the checks and every record.

It needs no torch, so that `--help` answers at once.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StringConstraints, field_validator

from dlmengine.errors import InputError, unknown, validate
from dlmengine.limits import (
    MAX_BAN_CHARACTERS,
    MAX_BANS,
    MAX_BIASES,
    MAX_LENGTH,
    MAX_NO_REPEAT,
    MAX_PATTERN_CHARACTERS,
    MAX_STEPS,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)
from dlmengine.patterns.schemas import regex_of

Sampler = Literal["ancestral", "analytic", "confidence", "block", "canvas", "causal"]
Order = Literal["low_confidence", "entropy", "margin", "max_prob", "random", "sequential"]
Positions = Literal["all", "generated", "reply", "masked"]
Cache = Literal["prefix", "dual"]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Word = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_BAN_CHARACTERS)]
Bias = Annotated[float, Field(ge=-100, le=100)]
PROFANITY = "@profanity"  # in `ban`, a built-in list of English obscenities

# The keywords that only some samplers read.
READERS = {
    **dict.fromkeys(("lookahead", "factor"), ("confidence",)),
    **dict.fromkeys(
        ("order", "order_temperature", "eos_last", "threshold"), ("confidence", "block")
    ),
    "block": ("confidence", "block", "canvas"),
    "cache": ("confidence", "block", "canvas", "causal"),
    "edit_threshold": ("block",),
    "repetition_penalty": ("causal",),
}
PROBABILITY_ORDERS = ("low_confidence", "max_prob")
# Each reveals by a rule of its own, so the one that a caller names replaces a default other.
REVEAL_RULES = ("threshold", "factor")
FAST_HELP = "Take the recipe's cache, threshold and early stop. This changes the output."
SCHEMA_HELP = "A JSON Schema. The completion is JSON that it accepts."


class Keywords(TypedDict, total=False):
    """`Sampling`'s fields, `schema` and `fast`, as editors and type checkers see them."""

    sampler: Sampler
    length: int
    steps: int | None
    block: int | None
    lookahead: int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    guidance: float
    order: Order
    order_temperature: float
    ban_eos: bool
    eos_last: bool
    chat: bool
    gaps: bool
    positions: Positions
    cache: Cache | None
    threshold: float | None
    factor: float | None
    edit_threshold: float | None
    stop: str | Sequence[str] | None
    early_stop: bool
    ban: str | Sequence[str] | None
    no_repeat: int | None
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    chat_template_kwargs: Mapping[str, Any] | None
    regex: str | None
    schema: Mapping[str, Any] | str | type[BaseModel] | None
    fast: bool


def _keyword(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Sampling(BaseModel):
    """A new field must be off by default, since stored records that lack it are read as that."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    sampler: Sampler = Field(description="ancestral, analytic, confidence, block, canvas, causal.")
    length: int = Field(description="Tokens to generate.", ge=0, le=MAX_LENGTH)
    steps: int | None = _keyword(None, "Denoising steps; off is one a mask.", ge=1, le=MAX_STEPS)
    block: int | None = _keyword(None, "Write N tokens at a time.", ge=1, le=MAX_LENGTH)
    lookahead: int | None = _keyword(
        None, "Masks shown after the block; off is all.", ge=0, le=MAX_LENGTH
    )
    temperature: float = _keyword(1.0, "0 takes the likeliest token.", ge=0, le=1e6)
    top_k: int | None = _keyword(None, "Draw from the N likeliest tokens.", ge=1)
    top_p: float | None = _keyword(None, "Draw from the likeliest of mass X.", gt=0, le=1)
    guidance: float = _keyword(0.0, "Classifier-free guidance; 0 is off.", ge=0, le=1e6)
    order: Order = _keyword(
        "low_confidence", "low_confidence, entropy, margin, max_prob, random or sequential."
    )
    order_temperature: float = _keyword(0.0, "Noise in that order.", ge=0)
    ban_eos: bool = _keyword(False, "Never draw an end token.")
    eos_last: bool = _keyword(False, "Reveal end tokens after all others.")
    chat: bool = _keyword(False, "Put the prompt in the chat template.")
    gaps: bool = _keyword(True, "Whether [MASK] and the mask token in a text are gaps to fill.")
    positions: Positions = _keyword("all", "Steer all, generated, reply or masked.")
    cache: Cache | None = _keyword(None, "Reuse keys and values within a block: prefix or dual.")
    threshold: float | None = _keyword(None, "Reveal every token with a confidence of X.", ge=0)
    factor: float | None = _keyword(None, "Reveal j tokens if (j + 1)(1 - confidence) <= X.", gt=0)
    edit_threshold: float | None = _keyword(
        None, "Replace a revealed token of the block by one with a confidence above X.", ge=0
    )
    stop: tuple[Stop, ...] = _keyword(
        (), "End the text before this string. Repeat for several.", max_length=MAX_STOPS
    )
    early_stop: bool = _keyword(False, "Leave as soon as the text up to the end token is known.")
    ban: tuple[Word, ...] = _keyword(
        (),
        f"Never write this word, in any case. word* bars its longer forms too, and {PROFANITY} is "
        "a list. It adds to the recipe's words, and off clears them. Repeat for several.",
        max_length=MAX_BANS,
    )
    no_repeat: int | None = _keyword(
        None, "Never write the same N tokens twice.", ge=0, le=MAX_NO_REPEAT
    )
    repetition_penalty: float = _keyword(
        1.0, "Divide the logits of the tokens so far by this; 1 is off.", ge=0.01, le=100
    )
    logit_bias: dict[int, Bias] | None = _keyword(
        None, "{token id: a number from -100 to 100} to add to the logits.", max_length=MAX_BIASES
    )
    chat_template_kwargs: dict[str, JsonValue] | None = _keyword(
        None, 'Variables for the chat template, such as {"enable_thinking": false}.'
    )
    regex: str | None = _keyword(
        None, "The completion matches it in full.", min_length=1, max_length=MAX_PATTERN_CHARACTERS
    )

    @field_validator("*", mode="before")
    @classmethod
    def _numpy_integers_count(cls, value: Any) -> Any:
        return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value

    @field_validator("stop", "ban", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if value is None or isinstance(value, list):
            return tuple(value or ())
        return (value,) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _ids_may_be_digits(cls, value: Any) -> Any:
        """JSON's keys are strings."""
        if not isinstance(value, Mapping):
            return value
        return {int(k) if str(k).isdecimal() else k: bias for k, bias in value.items()}

    @field_validator("ban")
    @classmethod
    def _words_are_not_empty(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        if not all(word.replace("*", "").strip() for word in words):
            raise ValueError("A banned word cannot be empty")
        return words

    @property
    def lanes(self) -> int:
        """Guidance runs each row a second time, without its prompt."""
        return 2 if self.guidance else 1

    @property
    def reveals_by_confidence(self) -> bool:
        """Whether the logits decide how many tokens a pass reveals."""
        return self.threshold is not None or self.factor is not None

    def updated(self, given: Mapping[str, Any], fast: Mapping[str, Any] = {}) -> "Sampling":
        """These settings with a caller's keywords. One that would do nothing is refused.

        `fast` is what the keyword of that name stands for. `schema` is kept as its `regex`.
        """
        given = dict(given)
        is_fast = given.pop("fast", False)
        if not isinstance(is_fast, bool):
            raise InputError(f"fast must be True or False, not {is_fast!r:.80}.")
        if (schema := given.pop("schema", None)) is not None:
            if given.get("regex") is not None:
                raise InputError("regex and schema each give the text's form: give one.")
            given["regex"] = regex_of(schema)
        if strange := given.keys() - Sampling.model_fields.keys():
            raise unknown("keyword", strange.pop(), [*Sampling.model_fields, "schema", "fast"])
        defaults = self.model_dump() | dict(fast if is_fast else {})
        if any(given.get(name) is not None for name in REVEAL_RULES):
            defaults |= dict.fromkeys(REVEAL_RULES)
        is_unranked = given.get("order", "max_prob") not in PROBABILITY_ORDERS
        if self.sampler == "block" and (is_unranked or given.get("order_temperature")):
            defaults |= {"threshold": None, "edit_threshold": None}  # the recipe's give way
        merged = validate(Sampling, defaults | given, "Sampling", InputError)
        if merged.ban:  # so that banning one more word does not lift the recipe's ban
            merged = merged.model_copy(update={"ban": tuple(dict.fromkeys(self.ban + merged.ban))})
        unread = [name for name, samplers in READERS.items() if merged.sampler not in samplers]
        off = {name: Sampling.model_fields[name].default for name in unread}
        for name in unread:
            if given.get(name, off[name]) != off[name]:
                owner = READERS[name][0]
                raise InputError(f"{name} belongs to the {owner} sampler, not {merged.sampler}.")
        if given.get("lookahead") is not None and merged.block is None:
            raise InputError("lookahead counts the masks after a block, so it needs block.")
        return merged.model_copy(update=off).with_comparable_confidence(given)

    def with_comparable_confidence(self, given: Mapping[str, Any]) -> "Sampling":
        """A threshold or a factor reads a probability, which only two of the orders give."""
        rules = [
            name for name in (*REVEAL_RULES, "edit_threshold") if getattr(self, name) is not None
        ]
        if not rules:
            return self
        if self.threshold is not None and self.factor is not None:
            raise InputError("threshold and factor are two rules for one choice: give one.")
        rule = rules[0]
        if self.order_temperature:
            raise InputError(f"{rule} reads plain confidences, so order_temperature must be 0.")
        if self.order in PROBABILITY_ORDERS:
            return self
        if "order" in given:
            raise InputError(
                f"{rule} needs the order low_confidence or max_prob, not {self.order}."
            )
        return self.model_copy(update={"order": "max_prob"})  # as Dream's authors do
