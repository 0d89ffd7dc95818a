"""From the head's input to each row's sampled tokens, for all the rows of a pass at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.layers.devices import CPU, Upload, download, float64_device
from dlmengine.samplers.policy import Move, Policy, SampledTokens
from dlmengine.samplers.random import row_seed
from dlmengine.samplers.tokens import DRAW, OPEN, Draws

# Bounds the logits that are drawn from at once: 64 MB, and twice that in float64.
LOGITS_AT_ONCE = 1 << 24
# A GPU reads the head once for this many times as many, which are 1 GB in bfloat16.
CHUNKS_A_PRODUCT = 32


class DrawPlan(NamedTuple):
    """What the draw reads besides the logits. It is known before the pass, and is sent with it."""

    draws: Draws
    table: Upload
    adjustments: list[Upload]  # each row's

    @classmethod
    def of(cls, rows: Sequence[tuple[Policy, Move]]) -> "DrawPlan":
        draws = draws_of(rows)
        table = Upload({"draws": draws.table.view(np.int64).reshape(len(draws.table), -1)})
        return cls(draws, table, [Upload(policy.adjustments()) for policy, _ in rows])

    def draws_on(self, device: torch.device) -> Draws:
        return (
            self.draws if device == CPU else Draws(self.draws.table, self.table.on(device)["draws"])
        )


def sample_tokens(
    model: Backbone,
    rows: Sequence[tuple[Policy, Move]],
    features: Tensor,
    plan: DrawPlan | None = None,
) -> list[SampledTokens | None]:
    """`features` has the moves' positions end to end. A row with a logit that is not finite gets
    None. Neighbours of one kind are drawn together."""
    plan, kinds, first = plan or DrawPlan.of(rows), [], 0
    for _, alike in groupby(rows, lambda row: row[0].kind(row[1])):
        policies, moves = zip(*alike, strict=True)
        kinds.append((policies[0], first, first := first + sum(len(move.at) for move in moves)))
    ends = np.cumsum([len(move.at) for _, move in rows]).tolist()
    spans = list(map(slice, [0, *ends], ends))
    members = list(zip(rows, spans, plan.adjustments, strict=True))
    special = [member for member in members if member[0][0].constraint or member[2].arrays]

    def drawn(kind: Policy, logits: Tensor, first: int) -> tuple[Tensor, ...]:
        """For the positions from `first` on, which are of one kind."""
        logits = logits.cpu() if kind.constraint else logits  # where its automaton is
        draws, end = plan.draws_on(logits.device), first + len(logits)
        is_finite = logits.sum(1).isfinite()
        for (policy, move), span, adjustments in special:
            if span.start < end and first < span.stop:
                own = slice(max(span.start - first, 0), span.stop - first)
                policy.adjust(logits[own], adjustments.on(logits.device))
                if policy.constraint and is_finite[own].all():
                    policy.constrain(move, barred(logits[own], policy.barred), draws[span])
        columns = kind.draw(barred(logits, kind.barred), draws[first:end])
        if model.spec.noise == "random":
            columns += (model.feedback(logits.to(features.device)),)
        return *columns, is_finite

    found, unsplit = [], [span for (policy, _), span, _ in special if policy.constraint]
    for start, logits in logits_in_chunks(model, features, unsplit):
        for kind, first, end in kinds:
            first, end = max(first, start), min(end, start + len(logits))
            if first < end:
                found.append(drawn(kind, logits[first - start : end - start], first))
    home, width = download([part for parts in found for part in parts]), len(found[0])
    *columns, is_finite = (torch.cat(home[n::width]).numpy() for n in range(width))

    results: list[SampledTokens | None] = []
    for (policy, _), span in zip(rows, spans, strict=True):
        fields: list[Any] = [column[span] for column in columns]
        sampled = SampledTokens(*fields)
        if policy.allow is not None:
            redraws = partial(_redraws, model, policy, features[span], plan.draws[span])
            sampled = sampled._replace(redraws=redraws)
        results.append(sampled if is_finite[span].all() else None)
    return results


def logits_in_chunks(
    model: Backbone, features: Tensor, unsplit: Sequence[slice] = ()
) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first position, and its logits in float32, on a device that has float64.

    No chunk ends within one of the spans `unsplit`.
    """
    starts = np.arange(0, len(features), max(LOGITS_AT_ONCE // model.spec.vocabulary, 1))
    for span in unsplit:
        starts[(span.start < starts) & (starts < span.stop)] = span.start
    edges = sorted({*starts.tolist(), len(features)})
    # On a CPU, one chunk's arithmetic already takes longer than reading the head.
    step, device = 1 if features.is_cpu else CHUNKS_A_PRODUCT, float64_device(features.device)
    for own in (edges[n : n + step + 1] for n in range(0, len(edges) - 1, step)):
        product = model.head(features[own[0] : own[-1]]).to(device)
        for start, stop in pairwise(own):
            yield start, product[start - own[0] : stop - own[0]].float()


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
    logits = barred(model.head(features[index : index + 1]).cpu().float(), policy.barred)
    policy.adjust(logits, Upload(policy.adjustments()).on(CPU))
    table = draws.table[index : index + 1].copy()
    table["token"], constraint = OPEN, policy.constraint
    if constraint is not None:
        factors = constraint.factors(canvas, int(table["position"][0]))
        logits += torch.from_numpy(factors[constraint.automaton.classes]).log().to(logits)
    for attempt in count():
        if not barred(logits, [token]).max() > -math.inf:
            return
        table["seed"] = row_seed(policy.seed, attempt)  # the same number would favour neighbours
        yield (token := policy.redraw(logits.clone(), Draws(table)))


def draws_of(rows: Sequence[tuple[Policy, Move]]) -> Draws:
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
    return Draws(table)


def barred(logits: Tensor, tokens: Iterable[int]) -> Tensor:
    for token in tokens:
        logits[:, token].fill_(-torch.inf)
    return logits
