"""What a sampler is to the scheduler: a generator that asks for passes and fills its canvas."""

from collections.abc import Generator, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.limits import MAX_STEPS
from dlmengine.samplers.tokens import Draws
from dlmengine.sampling import Sampling


class Rules(BaseModel):
    """Where the families' published samplers differ. A recipe gives them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    counts: Literal["even", "grid"] = "even"  # a block's reveals: alike, or by a grid of times
    last_time: float = 1e-5  # ε, where that grid ends
    removes_noise: bool = True  # in a pass after the last step; otherwise that step reveals all
    has_scores: bool = False  # whether the logits are SEDD's ratios


class Move(NamedTuple):
    """One pass of one row."""

    at: np.ndarray  # the positions that need a token and a score
    read: np.ndarray  # those whose outputs predict them; a single one serves for all
    step: int  # which keys the random numbers
    clock: int  # the schedule's, out of the policy's `ticks`
    visible: int  # how many positions the model is shown
    time: float
    window: tuple[int, int] | None = None  # if given, the other positions come from the cache
    is_greedy: bool = False
    rate: float = 0.0  # the analytic sampler's dt / t


class Offer(NamedTuple):
    """For each of a move's positions."""

    tokens: np.ndarray
    scores: np.ndarray


Moves = Generator[Move, Offer, None]


class Policy:
    """One row's denoising. `ids` is its whole canvas, with a mask wherever a token is wanted."""

    ticks: int  # how many values of the clock its schedule is stretched over

    def __init__(
        self, ids: Sequence[int], seed: int, sampling: Sampling, spec: Spec, rules: Rules
    ) -> None:
        self.seed, self.sampling, self.spec, self.rules = seed, sampling, spec, rules
        self.canvas = np.array(ids, np.int64)
        self.generated = self.canvas == spec.mask_id
        self.masks = np.flatnonzero(self.generated)
        self.ticks = self.steps = sampling.steps or min(len(self.masks), MAX_STEPS)

    def moves(self) -> Moves:
        """Yield each pass, be sent its offer, and write what it reveals to the canvas."""
        raise NotImplementedError

    def offer(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """A token and a score for each of `logits` [N, V], from any rows of this one's kind."""
        raise NotImplementedError

    def kind(self, move: Move) -> Hashable:
        """All that `offer` reads of the row itself. Rows that agree in it are drawn together."""
        s = self.sampling
        # Not needed for the result, but one row's filter would cost the others a sort.
        filters = s.top_k is None, s.top_p is None
        is_greedy = move.is_greedy or s.temperature == 0
        return type(self), is_greedy, s.order, s.order_temperature, s.ban_eos, s.eos_last, filters

    @property
    def uses_cache(self) -> bool:
        return self.sampling.cache is not None

    @property
    def expected_passes(self) -> int:
        """For forecasts: at most this many."""
        return min(self.ticks, len(self.masks))

    @property
    def settled(self) -> int:
        """How many positions, from the left, are final."""
        masks = np.flatnonzero(self.canvas == self.spec.mask_id)
        return int(masks[0]) if len(masks) else len(self.canvas)

    @property
    def barred(self) -> tuple[int, ...]:
        return self.spec.barred_ids + self.spec.end_ids[: self.sampling.ban_eos]

    def predictors(self, at: np.ndarray) -> np.ndarray:
        return np.maximum(at - self.spec.shift, 0)

    def shown(self, move: Move) -> np.ndarray:
        """The canvas as the model sees it."""
        ids = self.canvas[: move.visible].copy()
        if self.spec.frame is not None:
            ids[-1] = self.spec.frame[1]
        return ids

    def unprompted(self, shown: np.ndarray) -> np.ndarray:
        """What guidance steers away from: the same canvas with its prompt masked."""
        kept = self.generated[: len(shown)] | np.isin(shown, self.spec.frame or ())
        return np.where(kept, shown, self.spec.mask_id)

    def steered(self, shown: np.ndarray) -> np.ndarray | bool:
        if self.sampling.positions == "all":
            return True
        if self.sampling.positions == "masked":
            return shown == self.spec.mask_id
        return self.generated[: len(shown)] & ~np.isin(shown, self.spec.frame or ())
