"""What goes into generation, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlmengine.steering.schedule import Schedule, Steer

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Request:
    """One row of a call. A field left as None takes the call's value; `steer={}` is unsteered."""

    prompt: Prompt = ""
    steer: Steer = None
    schedule: Schedule | None = None
    seed: int | None = None
    length: int | None = None


@dataclass(frozen=True)
class Sample:
    prompt: str | list[int]
    text: str | None  # the prompt and its continuation up to the end token; None with no tokenizer
    tokens: list[int]  # all generated ids: the prompt's [MASK]s, then the continuation
    steer: dict[str, float]  # with recommended strengths filled in
    seed: int  # as a Request's seed, it gives this sample again
