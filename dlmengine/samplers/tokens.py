"""From float32 logits [N, V] to a token for each position, and how sure the model is of it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.samplers.random import Purpose, seed_key, uniform

# Room for logits that tie with the k-th, as bfloat16's often do.
ROOM_FOR_TIES = 30
LOWEST = np.finfo(np.float32).min
LEAST_TEMPERATURE = 1e-20  # any less acts the same, and would overflow in float32

# A position's `token` is OPEN, unless it is decided already and only its score is wanted.
OPEN = -1
WHOLE, REAL = ("seed", "step", "position", "top_k", "token"), ("temperature", "top_p", "rate")
DRAW = np.dtype([(name, np.int64) for name in WHOLE] + [(name, np.float64) for name in REAL])


@dataclass(frozen=True)
class Draws:
    """What each of N positions is drawn with. Their temperatures are all 0, or none is."""

    table: np.ndarray  # of DRAW
    uploaded: Tensor | None = None  # the table as int64 [N, fields], unless the draw is the CPU's

    def __getitem__(self, some: slice | np.ndarray) -> "Draws":
        return Draws(self.table[some], None if self.uploaded is None else self.uploaded[some])

    @property
    def is_greedy(self) -> bool:
        return not self.table["temperature"][0]

    def decided_or(self, drawn: Tensor) -> Tensor:
        if (self.table["token"] == OPEN).all():
            return drawn
        decided = self.column("token")[:, 0]
        return decided.where(decided != OPEN, drawn)

    def column(self, name: str) -> Tensor:
        return self._field(name)[:, None]

    def uniform(self, purpose: Purpose) -> Tensor:
        if self.uploaded is None:  # the hash is 40 small steps, which numpy starts far sooner
            key = seed_key(self.table["seed"])
            return torch.from_numpy(
                uniform(key, purpose, self.table["step"], self.table["position"])
            )
        seed, step, position = map(self._field, ("seed", "step", "position"))
        return uniform(seed_key(seed), purpose, step, position)

    def _field(self, name: str) -> Tensor:
        if self.uploaded is None:
            return torch.from_numpy(self.table[name].copy())
        field = self.uploaded[:, (WHOLE + REAL).index(name)]
        return field.view(torch.float64) if name in REAL else field


class Choices(NamedTuple):
    """A tempered and filtered distribution in float64, not normalised, in the order of the ids."""

    weights: Tensor
    ids: Tensor | None  # None: the whole vocabulary


def choices(logits: Tensor, draws: Draws) -> Choices:
    """Top-p first and then top-k, as Dream filters. Ties with the last kept logit are kept."""
    temperature = 1.0 if draws.is_greedy else draws.column("temperature")
    vocabulary, top_k = logits.shape[1], draws.table["top_k"]
    has_top_p = bool((draws.table["top_p"] < 1).any())
    if top_k.min() == vocabulary and not has_top_p:
        return Choices(_weights(logits, logits.amax(1, keepdim=True), temperature), None)

    ranked, ids = logits.topk(min(int(top_k.max()) + ROOM_FOR_TIES, vocabulary))
    peak, last = ranked[:, :1], draws.column("top_k") - 1
    if has_top_p:
        total, top_p = (
            _weights(logits, peak, temperature).sum(1, keepdim=True),
            draws.column("top_p"),
        )
        mass = _weights(ranked, peak, temperature).cumsum(1)
        last = last.minimum(((mass <= top_p * total) | (top_p == 1)).sum(1, keepdim=True))
    floor = ranked.gather(1, last)
    # If all that is kept is among `ranked`, the rest of the vocabulary needs no float64 pass. To
    # learn that from a GPU would take a wait.
    if logits.is_cpu and ranked.shape[1] < vocabulary and bool((ranked[:, -1:] < floor).all()):
        ids, order = ids.sort(1)
        ranked = ranked.gather(1, order)
        return Choices(_weights(ranked, peak, temperature) * (ranked >= floor), ids)
    return Choices(_weights(logits, peak, temperature).mul_(logits >= floor), None)


def _weights(logits: Tensor, peak: Tensor, temperature: Tensor | float) -> Tensor:
    return logits.double().sub_(peak).div_(temperature).exp_()


def inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """An exact draw. In float32, tokens rarer than 6e-8 would be drawn too seldom."""
    cumulative = weights.cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
    return drawn.clamp_(max=weights.shape[1] - 1)  # reached only by NaN, which is reported later


def draw(logits: Tensor, draws: Draws, order: str | None = None) -> tuple[Tensor, Tensor]:
    """Return tokens [N], and their confidence if the order reads the filtered distribution."""
    needs_confidence = order in ("max_prob", "margin", "entropy")
    nothing = logits.new_zeros(len(logits), dtype=torch.float64)
    if not needs_confidence and (draws.table["token"] != OPEN).all():
        return draws.column("token")[:, 0], nothing
    if draws.is_greedy and not needs_confidence:
        return draws.decided_or(logits.argmax(1)), nothing

    weights, ids = choices(logits, draws)
    if draws.is_greedy:
        drawn = weights.argmax(1, keepdim=True)
    else:
        drawn = inverse_cdf(weights, draws.uniform(Purpose.TOKEN))
    tokens = draws.decided_or((drawn if ids is None else ids.gather(1, drawn))[:, 0])
    if not needs_confidence:
        return tokens, nothing

    p = weights.div_(weights.sum(1, keepdim=True))
    if order == "max_prob":
        own = p.gather(1, tokens[:, None]) if ids is None else p * (ids == tokens[:, None])
        return tokens, own.sum(1)
    if order == "margin":
        return tokens, -p.topk(2).values.diff()[:, 0]
    return tokens, (p * (p + 1e-10).log()).sum(1)


def draw_among(
    ids: np.ndarray, logits: np.ndarray, row: np.void, chance: float, top_k_first: bool
) -> int:
    """What `draw` gives one position at which only `ids` are allowed. `row` is of DRAW.

    A pattern's draws wait on one another, so torch's overhead would be paid for each.
    """
    temperature, top_k, top_p = float(row["temperature"]), int(row["top_k"]), float(row["top_p"])
    if temperature < LEAST_TEMPERATURE or len(ids) == 1:
        return int(ids[logits == logits.max()].min())
    floor = LOWEST
    if top_k < len(ids):  # `np.partition` is forty times slower where many logits are -inf
        floor = max(floor, torch.from_numpy(logits).topk(top_k)[0].numpy()[-1])
    kept = (logits >= floor).nonzero()[0]
    peak = float(logits[kept].max())

    def weights(some: np.ndarray) -> np.ndarray:
        return np.exp((some.astype(np.float64) - peak) / temperature)

    if top_p < 1:
        ranked = np.sort(logits[kept])[::-1]
        mass = weights(ranked).cumsum()
        last = (mass <= top_p * (mass[-1] if top_k_first else weights(logits).sum())).sum()
        kept = kept[logits[kept] >= ranked[min(last, len(ranked) - 1)]]
    kept = kept[ids[kept].argsort()]
    mass = weights(logits[kept]).cumsum()
    return int(ids[kept[mass.searchsorted(chance * mass[-1])]])


def plain_probability(logits: Tensor, tokens: Tensor) -> Tensor:
    """LLaDA's confidence: with no temperature and no filter."""
    return logits.log_softmax(1).gather(1, tokens[:, None])[:, 0].double().exp()
