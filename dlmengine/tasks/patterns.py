"""A request's regex, compiled for a tokenizer and checked against the rest of the request."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from dlmengine.errors import InputError
from dlmengine.limits import MAX_PATTERN_BLOCK
from dlmengine.patterns.automaton import (
    PLAIN,
    SPACED,
    STRIPPED,
    UNREACHABLE,
    Automaton,
    Vocabulary,
    compiled,
)
from dlmengine.sampling import Sampling
from dlmengine.tasks.text import Codec

PATTERNS_KEPT = 64
# Each could undo a match.
CONFLICTS = {"stop": (), "ban_eos": False, "edit_threshold": None}


class Pattern(NamedTuple):
    automaton: Automaton
    state: int  # where the completion begins

    @property
    def shortest(self) -> int:
        return int(self.automaton.distance[self.state])


def under_pattern(sampling: Sampling, named: Collection[str]) -> Sampling:
    """The recipe's settings give way to a pattern, and the caller's own are refused."""
    for name, off in CONFLICTS.items():
        if name in named and getattr(sampling, name) != off:
            raise InputError(
                f"{name} does not go with regex or schema, which decide the text's end."
            )
    if sampling.sampler == "canvas":
        raise InputError("The canvas sampler takes no regex or schema.")
    # Nothing but end tokens can follow one.
    return sampling.model_copy(update=CONFLICTS | {"early_stop": True})


def pattern_for(regex: str, codec: Codec, before: list[int], is_spaced: bool) -> Pattern:
    """`before` is what the completion is decoded after. `is_spaced` if it brings back a space."""
    if codec.tokenizer is None:
        raise InputError("regex and schema read text, and this checkpoint has no tokenizer.")
    if codec.spec.mask_id in before:
        raise InputError("regex and schema shape a continuation, not a [MASK] gap or a suffix.")
    state = SPACED if is_spaced else STRIPPED if codec.drops_space_after(before) else PLAIN
    pattern = Pattern(_automaton(regex, codec), state)
    if pattern.shortest == UNREACHABLE:
        raise InputError("No text that this model can write matches the regex or schema.")
    return pattern


def check_length(pattern: Pattern, length: int, sampling: Sampling) -> None:
    if length < pattern.shortest:
        raise InputError(
            f"The regex or schema needs {pattern.shortest} tokens or more, and length is {length}."
        )
    if sampling.sampler != "causal" and min(sampling.block or length, length) > MAX_PATTERN_BLOCK:
        raise InputError(
            f"With regex or schema, a pass may draw {MAX_PATTERN_BLOCK} tokens at most. Lower "
            "length, or block."
        )


@lru_cache(PATTERNS_KEPT)
def _automaton(regex: str, codec: Codec) -> Automaton:
    return compiled(regex, _vocabulary(codec))


@lru_cache(8)
def _vocabulary(codec: Codec) -> Vocabulary:
    return Vocabulary.of(codec.token_bytes(), codec.spec.end_ids)
