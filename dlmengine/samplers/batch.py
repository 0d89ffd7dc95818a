"""From the head's input to each row's sampled tokens, for all the rows of a pass at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.samplers.policy import Move, Policy, SampledTokens
from dlmengine.samplers.random import row_seed
from dlmengine.samplers.tokens import DRAW, OPEN, Draws

# Bounds the logits held at once: 64 MB, and twice that in float64.
LOGITS_AT_ONCE = 1 << 24


def sample_tokens(
    model: Backbone, rows: Sequence[tuple[Policy, Move]], features: Tensor
) -> list[SampledTokens | None]:
    """`features` has the moves' positions end to end. A row with a logit that is not finite gets
    None. Neighbours of one kind are drawn together."""
    draws, kinds, first = draws_of(rows, features.device), [], 0
    for _, alike in groupby(rows, lambda row: row[0].kind(row[1])):
        policies, moves = zip(*alike, strict=True)
        kinds.append((policies[0], first, first := first + sum(len(move.at) for move in moves)))

    ends = np.cumsum([len(move.at) for _, move in rows]).tolist()
    spans, found, finite = list(map(slice, [0, *ends], ends)), [], []
    starts = np.arange(0, len(features), max(LOGITS_AT_ONCE // model.spec.vocabulary, 1))
    constrained = [(*row, span) for row, span in zip(rows, spans, strict=True) if row[0].constraint]
    for *_, span in constrained:  # each needs all of its logits at once
        starts[(span.start < starts) & (starts < span.stop)] = span.start
    for start, stop in pairwise(sorted({*starts.tolist(), len(features)})):
        logits = model.head(features[start:stop]).float()
        finite.append(logits.sum(1).isfinite())
        for (policy, _), span in zip(rows, spans, strict=True):
            if policy.sampling.logit_bias or policy.sampling.repetition_penalty != 1:
                policy.adjust(logits[max(span.start - start, 0) : max(span.stop - start, 0)])
        for policy, move, span in constrained:
            within = slice(span.start - start, span.stop - start)
            if start <= span.start < stop and finite[-1][within].all():
                policy.constrain(move, barred(logits[within], policy.barred), draws[span])
        for policy, first, end in kinds:
            first, end = max(first, start), min(end, stop)
            if first < end:
                own = barred(logits[first - start : end - start], policy.barred)
                found.append(policy.draw(own, draws[first:end]))
                if model.spec.noise == "random":
                    found[-1] += (model.feedback(own),)

    *columns, is_finite = (
        torch.cat(parts).cpu().numpy() for parts in (*map(list, zip(*found, strict=True)), finite)
    )
    results: list[SampledTokens | None] = []
    for (policy, _), span in zip(rows, spans, strict=True):
        fields: list[Any] = [column[span] for column in columns]
        sampled = SampledTokens(*fields)
        if policy.allow is not None:
            redraws = partial(_redraws, model, policy, features[span], draws[span])
            sampled = sampled._replace(redraws=redraws)
        results.append(sampled if is_finite[span].all() else None)
    return results


def _redraws(
    model: Backbone,
    policy: Policy,
    features: Tensor,
    draws: Draws,
    index: int,
    token: int,
    canvas: np.ndarray,
) -> Iterator[int]:
    """Refusals are rare, so the position's logits are computed again rather than kept."""
    logits = barred(model.head(features[index : index + 1]).float(), policy.barred)
    policy.adjust(logits)
    table = draws.table[index : index + 1].copy()
    table["token"], constraint = OPEN, policy.constraint
    if constraint is not None:
        factors = constraint.factors(canvas, int(table["position"][0]))
        logits += torch.from_numpy(factors[constraint.automaton.classes]).log().to(logits)
    for attempt in count():
        if not barred(logits, [token]).max() > -math.inf:
            return
        table["seed"] = row_seed(policy.seed, attempt)  # the same number would favour neighbours
        yield (token := policy.redraw(logits.clone(), Draws(table, draws.device)))


def draws_of(rows: Sequence[tuple[Policy, Move]], device: torch.device) -> Draws:
    each = []
    for policy, move in rows:
        sampling, vocabulary = policy.sampling, policy.spec.vocabulary
        top_k = min(sampling.top_k or vocabulary, vocabulary)
        temperature = 0 if move.is_greedy else sampling.temperature
        each.append(
            (policy.seed, move.step, 0, top_k, 0, temperature, sampling.top_p or 1, move.rate)
        )
    table = np.array(each, DRAW).repeat([len(move.at) for _, move in rows])
    table["position"] = np.concatenate([move.at for _, move in rows])
    table["token"] = np.concatenate([np.full(len(m.at), policy.decided(m)) for policy, m in rows])
    return Draws(table, device)


def barred(logits: Tensor, tokens: Iterable[int]) -> Tensor:
    for token in tokens:
        logits[:, token].fill_(-torch.inf)
    return logits
