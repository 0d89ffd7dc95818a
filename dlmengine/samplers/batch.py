"""From the head's input to each row's sampled tokens, for all the rows of a pass at once."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.samplers.policy import Move, Policy, SampledTokens
from dlmengine.samplers.tokens import DRAW, Draws

# Bounds the logits held at once: 64 MB, and twice that in float64.
LOGITS_AT_ONCE = 1 << 24

Ask = tuple[Policy, Move]


def sample_tokens(
    model: Backbone, asks: Sequence[Ask], features: Tensor
) -> list[SampledTokens | None]:
    """`features` has the moves' positions end to end. A row with a logit that is not finite gets
    None. Neighbours of one kind are drawn together."""
    draws, kinds, first = draws_of(asks, features.device), [], 0
    for _, alike in groupby(asks, lambda ask: ask[0].kind(ask[1])):
        policies, moves = zip(*alike, strict=True)
        kinds.append((policies[0], first, first := first + sum(len(move.at) for move in moves)))

    found, finite = [], []
    at_once = max(LOGITS_AT_ONCE // model.spec.vocabulary, 1)
    for start in range(0, len(features), at_once):
        logits = model.head(features[start : start + at_once]).float()
        finite.append(logits.sum(1).isfinite())
        for policy, first, end in kinds:
            first, end = max(first, start), min(end, start + at_once)
            if first < end:
                own = barred(logits[first - start : end - start], policy.barred)
                found.append(policy.draw(own, draws[first:end]))
                if model.spec.noise == "random":
                    found[-1] += (model.feedback(own),)

    *columns, is_finite = (
        torch.cat(parts).cpu().numpy() for parts in (*map(list, zip(*found, strict=True)), finite)
    )
    ends = np.cumsum([len(move.at) for _, move in asks]).tolist()
    return [
        SampledTokens(*(column[own] for column in columns)) if is_finite[own].all() else None
        for own in map(slice, [0, *ends], ends)
    ]


def draws_of(asks: Sequence[Ask], device: torch.device) -> Draws:
    rows = []
    for policy, move in asks:
        sampling, vocabulary = policy.sampling, policy.spec.vocabulary
        top_k = min(sampling.top_k or vocabulary, vocabulary)
        temperature = 0 if move.is_greedy else sampling.temperature
        rows.append((policy.seed, move.step, 0, top_k, temperature, sampling.top_p or 1, move.rate))
    table = np.array(rows, DRAW).repeat([len(move.at) for _, move in asks])
    table["position"] = np.concatenate([move.at for _, move in asks])
    return Draws(table, device)


def barred(logits: Tensor, tokens: Iterable[int]) -> Tensor:
    for token in tokens:
        logits[:, token].fill_(-torch.inf)
    return logits
