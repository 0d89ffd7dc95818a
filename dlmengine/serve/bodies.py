"""What a request may hold: OpenAI's fields, and the engine's keywords beside them."""

import json
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from dlmengine.errors import unknown
from dlmengine.limits import MAX_LENGTH, MAX_PROMPT_CHARACTERS, MAX_SEED
from dlmengine.rewriting.rewrite import SHARE, TEMPERATURE
from dlmengine.sampling import FAST_HELP, SCHEMA_HELP, Bias, Sampling
from dlmengine.serve.errors import ApiError

MOST_WEIGHTS = 4_096
MOST_MESSAGES = 4_096

Item = TypeVar("Item")
# By default pydantic describes every bad item, which for a large body takes seconds.
Many = Annotated[list[Item], Field(fail_fast=True)]

# Fields of other servers that this one lacks, each with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "min_p": [0],
    "min_tokens": [0],
    "logprobs": [False],  # 0 asks for those of the chosen tokens
    "top_logprobs": [0],
    "tools": [[]],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "service_tier": ["auto", "default"],
    "store": [False],
    "annotations": [[]],
    "include_obfuscation": [False],
    "audio": [{}],
    "stop_token_ids": [[]],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}
# These change no answer, whatever their value.
IGNORED = {"user", "metadata", "safety_identifier", "continuous_usage_stats"}
IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt"}
MAY_BE_OFF = {n for n, f in Sampling.model_fields.items() if NoneType in get_args(f.annotation)}


def _one_of(forms: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: Any, validated: Any) -> Any:
        try:
            return validated(value)
        except ValidationError:
            raise ValueError(f"It takes {forms}") from None

    return WrapValidator(check)


def _is_neutral(name: str, value: Any) -> bool:
    alike = (each for each in NEUTRAL[name] if isinstance(each, bool) == isinstance(value, bool))
    return value in alike


class Strict(BaseModel):
    """A null is a field left out. Nothing else is dropped in silence."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    ignores_unknown: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for choice, offered in (("tool_choice", "tools"), ("function_call", "functions")):
            if given.get(choice) == "none":
                given.pop(offered, None)
        fields = [field.alias or name for name, field in cls.model_fields.items()]
        known = {*fields, *IGNORED}
        for name in [name for name in given if name not in known]:
            if name not in NEUTRAL and not cls.ignores_unknown:
                raise ApiError(400, str(unknown("field", name[:80], fields)), name[:80])
            if name in NEUTRAL and not _is_neutral(name, given[name]):
                neutral = " or ".join(map(json.dumps, NEUTRAL[name]))
                message = f"This server lacks {name}. Leave it out, or send {neutral}."
                raise ApiError(400, message, name, "unsupported_parameter")
        is_off = [name for name in MAY_BE_OFF if given.get(name) == "off"]
        is_off += ["top_k"] * (given.get("top_k") in (-1, 0))  # as vLLM and SGLang spell it
        return given | dict.fromkeys(is_off)


def _keyword_fields() -> dict[str, Any]:
    """None of them has a default here: one that is left out takes the model's."""
    fields = {}
    for name, field in Sampling.model_fields.items():
        kind: Any = Annotated[field.annotation, *field.metadata, Field()]
        off = ' "off" turns it off.' if name in MAY_BE_OFF else ""
        fields[name] = kind, Field(None, description=f"{field.description}{off}")
    return fields


if TYPE_CHECKING:

    class KeywordFields(Strict): ...

else:
    KeywordFields = create_model("KeywordFields", __base__=Strict, **_keyword_fields())

# A bound also makes pydantic refuse a string that is not valid Unicode.
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Digits = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Weights = Text | Annotated[Many[float], Field(max_length=MOST_WEIGHTS)]


class Steered(Strict):
    model: Text | None = Field(None, description="NAME, or NAME:sports=2,formal to steer.")
    steer: Annotated[
        Text | Many[Text] | dict[Text, float | None] | None,
        _one_of('"sports=2,formal", a list of poles, or {pole: strength}'),
    ] = None
    seed: int | None = Field(None, ge=-MAX_SEED - 1, le=MAX_SEED)


class Rewrite(Steered):
    input: Annotated[
        Text | Annotated[Many[Text], Field(min_length=1)], _one_of("a text, or a list of texts")
    ]
    share: float = Field(SHARE, gt=0, le=1, description="Of the words, the most that may change.")
    temperature: float = Field(TEMPERATURE, ge=0)


class NamedSchema(BaseModel):
    """Its name, description and `strict` are accepted. The schema is always enforced."""

    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def content(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format has a json_schema if, and only if, that is its type."
            raise ApiError(400, message, "response_format")
        if self.json_schema is not None:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class Body(Steered, KeywordFields):
    schedule: Annotated[
        Weights | dict[Text, Weights],
        _one_of(f"a name, a list of at most {MOST_WEIGHTS} weights, or {{pole: either}}"),
    ] = "uniform"
    stop: Annotated[Text | Many[Text], _one_of("a string or a list of strings")] = ""
    ban: Annotated[Text | Many[Text], _one_of('a word, a list of words, or "off"')] = "off"
    logit_bias: Annotated[
        dict[Digits, Bias] | None, _one_of("{token id: a number from -100 to 100}")
    ] = None
    fast: bool = Field(False, description=FAST_HELP)
    own_schema: dict[str, Any] | None = Field(None, alias="schema", description=SCHEMA_HELP)
    response_format: ResponseFormat | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        given = self.model_dump(include=self.model_fields_set & {*Sampling.model_fields, "fast"})
        if "stop" in given:  # some clients send "" for none
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            given["stop"] = [stop for stop in stops if stop]
        if given.get("ban") == "off":
            given["ban"] = None
        asked = self.own_schema, self.response_format and self.response_format.content
        schemas = [schema for schema in asked if schema is not None]
        if len(schemas) > 1:
            raise ApiError(400, "schema and response_format are one setting: give one.", "schema")
        return given | {"schema": schemas[0]} if schemas else given


class StreamOptions(Strict):
    include_usage: bool = False
    include_canvas: bool = Field(False, description="Send the canvas, masks and all, at each pass.")


class Generating(Body):
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: int = Field(1, ge=1)
    ignore_eos: bool = Field(False, description="The same as ban_eos.")
    cache_salt: Text = Field("", description="Only requests with the same one share a prefix.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions(include_canvas=False)

    @property
    def keywords(self) -> dict[str, Any]:
        given = super().keywords | ({"ban_eos": True} if self.ignore_eos else {})
        lengths = {self.max_tokens, self.max_completion_tokens, given.get("length")} - {None}
        if len(lengths) > 1:
            message = "max_tokens, max_completion_tokens and length are one setting: give one."
            raise ApiError(400, message, "max_tokens")
        return given | {"length": lengths.pop()} if lengths else given


class Completion(Generating):
    prompt: Annotated[
        Text | Many[int] | Many[Text] | Many[Many[int]],
        _one_of("text in valid Unicode, token ids, or a list of either"),
    ] = ""
    suffix: Text | None = Field(None, description="The text after a gap of max_tokens.")
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        if self.prompt == []:
            raise ApiError(400, 'prompt is an empty list. For no prompt, send "".', "prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class Message(Strict):
    """Clients send earlier replies back with whatever their libraries added to them."""

    ignores_unknown = True

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text | Many[TextPart], _one_of("text, or a list of parts of the type text")]
    name: Text | None = None

    @property
    def turn(self) -> dict[str, str]:
        """As chat templates know it."""
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(parts)} | named


class Chat(Generating):
    messages: Many[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
