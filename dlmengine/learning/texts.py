"""The sentences that `learn` reads: checked, and shown to the model partly hidden."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmengine.backbones.base import noise_level
from dlmengine.errors import InputError
from dlmengine.layers.batching import like_lengths
from dlmengine.layers.passes import Pass
from dlmengine.limits import MAX_EXAMPLES
from dlmengine.runtime.protocol import EngineProtocol

NEUTRAL = (
    "The meeting was moved from Tuesday to Thursday afternoon.",
    "I put the keys on the shelf next to the door.",
    "She walked to the station and waited for the next train.",
    "The report describes several changes made over the past year.",
    "We talked for a while and then went back inside.",
    "Most of the houses on this street were built in the same decade.",
    "He opened the box and counted what was left.",
    "The company said that it would publish the figures next month.",
    "There are two ways to look at this question.",
    "You can fill in the form now or send it later.",
    "The river runs through the town and under three bridges.",
    "I think it depends on what you are looking for.",
    "They usually visit their cousins at the end of the summer.",
    "The second chapter is a little longer than the first.",
    "A spokesman declined to say when the council would decide.",
    "It was cloudy in the morning, and it cleared up around noon.",
    "The team plays its next game away from home.",
    "Students choose their classes in the first week of term.",
    "My neighbor is painting his fence this weekend.",
    "This model comes in three sizes and several colors.",
    "Do you know what time the shop opens?",
    "Many people have asked about it, and the answer is much the same.",
    "The film is set in a small city in the north.",
    "Turn left at the corner and keep going for a mile.",
)


TOKENS_AT_ONCE = 1024


class Noised(NamedTuple):
    run: Pass
    own: Tensor  # [B, L]: the texts' tokens, without framing, padding or position 0
    hidden: Tensor  # [B, L]


def sentences(name: str, given: Any) -> list[str]:
    """The different texts that are not blank. One string is a sentence a line, as a file is."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given)):
        raise InputError(f"{name} takes the sentences, not their file: give open({str(given)!r}).")
    given = given.splitlines() if isinstance(given, str) else given
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise InputError(f"{name} must be a list of sentences, not {given!r:.80}.")
    texts = list(islice(given, MAX_EXAMPLES + 1))
    if len(texts) > MAX_EXAMPLES:
        raise InputError(
            f"{name} may have {MAX_EXAMPLES:,} lines at most. For a corpus, use `dlmengine fit`."
        )
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{name} must be a list of sentences, and has {text!r:.80}.")
    if not (kept := list(dict.fromkeys(filter(None, map(str.strip, texts))))):
        raise InputError(f"{name} has no sentence. Give five to ten, a line each.")
    return kept


def tokenized(engine: EngineProtocol, texts: Sequence[str]) -> list[Tensor]:
    codec, limit, rows = engine.codec, engine.model.spec.max_length, []
    for text in texts:
        ids = codec.encode(text, chat=False, gaps=False).ids + codec.closing
        if len(ids) > limit:
            raise InputError(
                f"{text!r:.40}… has {len(ids):,} tokens, past the model's limit of {limit:,}. "
                "Put each sentence on a line of its own."
            )
        if len(ids) - len(codec.closing) < 2:  # position 0 is not read
            ids = codec.plain_ids("\n")[:1] + ids
        rows.append(torch.tensor(ids, device="cpu"))
    return rows


def neutral(engine: EngineProtocol) -> list[Tensor]:
    limit = engine.model.spec.max_length
    return [torch.tensor(engine.codec.framed(text, limit), device="cpu") for text in NEUTRAL]


def noised(
    engine: EngineProtocol, rows: Sequence[Tensor], rates: Sequence[float]
) -> Iterator[Noised]:
    """Every row at every rate of hiding, in batches. The noise is the same in every call."""
    model, spec, generator = engine.model, engine.model.spec, torch.Generator().manual_seed(0)
    device = model.device
    every = [(row, rate) for rate in rates for row in rows]
    for chosen in like_lengths([len(row) for row, _ in every], TOKENS_AT_ONCE):
        ids = pad_sequence([every[i][0] for i in chosen], True, spec.pad_id)
        lengths = ids.new_tensor([len(every[i][0]) for i in chosen])[:, None]
        rate = torch.tensor([every[i][1] for i in chosen], dtype=torch.float32, device="cpu")
        position = torch.arange(ids.shape[1], device="cpu")
        # Position 0 opens the text or, in a model with no such token, is an attention sink.
        own = (position > 0) & (position < lengths - len(engine.codec.closing))
        hidden = own & (torch.rand(ids.shape, generator=generator, device="cpu") < rate[:, None])
        seen, real = spec.noised(ids, hidden, generator), position < lengths
        run = model.whole(seen.to(device), real.to(device), noise_level(rate).to(device))
        yield Noised(run, own.to(device), hidden.to(device))
