"""From float32 logits [N, V] to a token for each position, and how sure the model is of it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.samplers.settings import Sampling

# Room for logits that tie with the k-th, as bfloat16's often do.
ROOM_FOR_TIES = 30


class Choices(NamedTuple):
    """A tempered and filtered distribution in float64, not normalised, in the order of the ids."""

    weights: Tensor
    ids: Tensor | None  # None: the whole vocabulary


def choices(logits: Tensor, sampling: Sampling, may_sync: bool) -> Choices:
    """Top-p first and then top-k, as Dream filters. Ties with the last kept logit are kept."""
    temperature, vocabulary = sampling.temperature or 1.0, logits.shape[1]
    top_k, top_p = min(sampling.top_k or vocabulary, vocabulary), sampling.top_p or 1.0
    if top_k == vocabulary and top_p == 1:
        return Choices(_weights(logits, logits.amax(1, keepdim=True), temperature), None)

    ranked, ids = logits.topk(min(top_k + ROOM_FOR_TIES, vocabulary))
    peak, floor = ranked[:, :1], ranked[:, top_k - 1 : top_k]
    if top_p < 1:
        total = _weights(logits, peak, temperature).sum(1, keepdim=True)
        mass = _weights(ranked[:, : top_k - 1], peak, temperature).cumsum(1)
        floor = ranked.gather(1, (mass <= top_p * total).sum(1, keepdim=True))
    if may_sync and ranked.shape[1] < vocabulary and bool((ranked[:, -1:] < floor).all()):
        # All that is kept is among `ranked`, so the rest of the vocabulary needs no float64 pass.
        ids, order = ids.sort(1)
        ranked = ranked.gather(1, order)
        return Choices(_weights(ranked, peak, temperature) * (ranked >= floor), ids)
    return Choices(_weights(logits, peak, temperature).mul_(logits >= floor), None)


def _weights(logits: Tensor, peak: Tensor, temperature: float) -> Tensor:
    return logits.double().sub_(peak).div_(temperature).exp_()


def inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """An exact draw. In float32, tokens rarer than 6e-8 would be drawn too seldom."""
    cumulative = weights.cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
    return drawn.clamp_(max=weights.shape[1] - 1)  # reached only by NaN, which is reported later


def draw(
    logits: Tensor, uniform: Tensor, greedy: Tensor | None, sampling: Sampling, may_sync: bool
) -> tuple[Tensor, Tensor]:
    """Return tokens [N], and their confidence if the order reads the filtered distribution."""
    needs_confidence = sampling.order in ("max_prob", "margin", "entropy")
    if sampling.temperature == 0 and not needs_confidence:
        return logits.argmax(1), torch.zeros_like(uniform)

    weights, ids = choices(logits, sampling, may_sync)
    if sampling.temperature == 0:
        drawn = weights.argmax(1, keepdim=True)
    else:
        drawn = inverse_cdf(weights, uniform)
    if greedy is not None:
        drawn = torch.where(greedy[:, None], weights.argmax(1, keepdim=True), drawn)
    tokens = (drawn if ids is None else ids.gather(1, drawn))[:, 0]
    if not needs_confidence:
        return tokens, torch.zeros_like(uniform)

    p = weights.div_(weights.sum(1, keepdim=True))
    if sampling.order == "max_prob":
        return tokens, p.gather(1, drawn)[:, 0]
    if sampling.order == "margin":
        return tokens, -p.topk(2).values.diff()[:, 0]
    return tokens, (p * (p + 1e-10).log()).sum(1)


def plain_probability(logits: Tensor, tokens: Tensor) -> Tensor:
    """LLaDA's confidence: with no temperature and no filter."""
    return logits.log_softmax(1).gather(1, tokens[:, None])[:, 0].double().exp()


def reveal_probability(logits: Tensor, rate: Tensor) -> Tensor:
    """SEDD's: dt / t times the mean score of the real tokens. The mask's logit must be -inf."""
    log_mean = logits.logsumexp(1).double() - math.log(logits.shape[1] - 1)
    return (rate * log_mean.exp()).clamp_(max=1)
