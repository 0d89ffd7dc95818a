"""What goes into generation, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

from dlmengine.steering.schedule import Schedule, Steer
from dlmengine.tasks.guards import is_repetitive

Message = Mapping[str, Any]
# Text, token ids, chat messages, or what a tokenizer returns.
Prompt = str | Sequence[int] | Sequence[Message] | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """One row of a call. A field left as None takes the call's value; `steer={}` is unsteered."""

    prompt: Prompt = ""
    steer: Steer = None
    schedule: Schedule | None = None
    seed: int | None = None
    length: int | None = None
    _: KW_ONLY
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    threshold: float | None = None
    factor: float | None = None
    stop: str | Sequence[str] | None = None
    early_stop: bool | None = None
    ban: str | Sequence[str] | None = None  # added to the call's words; [] clears them
    no_repeat: int | None = None  # 0 is off
    regex: str | None = None  # either takes the place of the call's
    schema: Any = None


def own_keywords(request: Request) -> dict[str, Any]:
    """The sampling keywords that a request sets for its row."""
    names = (f.name for f in fields(Request) if f.kw_only)
    return {name: value for name in names if (value := getattr(request, name)) is not None}


@dataclass(frozen=True)
class Sample:
    prompt: str | list[int] | list[dict[str, Any]]
    text: str | None  # the prompt and its continuation up to the end token; None with no tokenizer
    tokens: list[int]  # all generated ids: the prompt's [MASK]s, then the continuation
    steer: dict[str, float]  # with recommended strengths filled in
    seed: int  # as a Request's seed, it gives this sample again
    completion: str | None = None  # the new text alone
    finish_reason: Literal["stop", "length"] | None = None  # None while it is being written
    passes: int = 0  # the forward passes that it has been in
    scores: dict[str, float] | None = None  # under `verify`, each steered pole's confidence
    verified: bool | None = None  # whether all of them reached `verify`
    tries: int = 1

    @property
    def repetitive(self) -> bool:
        """Whether the new text loops. With no tokenizer, each token counts as a word."""
        if self.completion is None:
            return is_repetitive(" ".join(f"t{token}" for token in self.tokens))
        return is_repetitive(self.completion)
