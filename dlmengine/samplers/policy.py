"""What a sampler is to the scheduler: a generator that asks for passes and fills its canvas."""

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.layers.devices import Arrays
from dlmengine.limits import MAX_STEPS
from dlmengine.samplers.constraint import Constraint
from dlmengine.samplers.tokens import OPEN, Draws, draw
from dlmengine.sampling import Sampling

MOST_REDRAWS = 500  # at one position


class Rules(BaseModel):
    """Where the families' published samplers differ. A recipe gives them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # A block's reveals: alike, by Dream's grid of times, or as dllm rounds them.
    counts: Literal["even", "grid", "rounded"] = "even"
    last_time: float = 1e-5  # ε, where that grid ends
    removes_noise: bool = True  # in a pass after the last step; otherwise that step reveals all
    has_scores: bool = False  # whether the logits are SEDD's ratios
    top_k_first: bool = False  # whether top_p measures only what top_k has left
    reply_ends: tuple[str, ...] = ()  # plain text that ends a chat's reply, as an end token does

    # For models that attend by blocks.
    blocks_from: Literal["start", "prompt"] = "start"  # position 0, or the end of the prompt
    fills_last_block: bool = False  # whether a block is written whole, though `length` ends in it
    steps_within_length: bool = False  # whether a block has at most `length` steps
    reviews: int = 16  # passes that may still edit a block once it has no mask

    # For the canvas sampler.
    hottest: float = 0.8  # the temperature of a block's first step
    coldest: float = 0.4  # that which its steps fall toward
    entropy_bound: float = 0.1  # on the sum of the kept tokens' entropies, without the largest
    # A block ends early if its likeliest tokens last so many steps, under this mean entropy.
    stable_steps: int = 1
    settled_entropy: float = 0.005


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
    rate: float = 0.0  # the analytic sampler's dt / t, or the canvas sampler's temperature
    feedback: np.ndarray | None = None  # from the last pass


class SampledTokens(NamedTuple):
    """For each of a move's positions."""

    tokens: np.ndarray
    scores: np.ndarray
    likeliest: np.ndarray | None = None  # these two only for a model that reads its own prediction
    feedback: np.ndarray | None = None
    # Given an index and its refused token, other tokens, each drawn without those before it.
    # Under a pattern, they fit the canvas that is given too.
    redraws: Callable[[int, int, np.ndarray], Iterator[int]] | None = None


Moves = Generator[Move, SampledTokens, None]


class Policy:
    """One row's denoising. `ids` is its whole canvas, with a mask wherever a token is wanted."""

    ticks: int  # how many values of the clock its schedule is stretched over
    allow: Callable[[np.ndarray, int, int], bool] | None = None  # (canvas, position, token)
    constraint: Constraint | None = None

    def __init__(
        self, ids: Sequence[int], seed: int, sampling: Sampling, spec: Spec, rules: Rules
    ) -> None:
        self.seed, self.sampling, self.spec, self.rules = seed, sampling, spec, rules
        self.canvas = np.array(ids, np.int64)
        self.generated = self.was_masked = self.canvas == spec.mask_id
        self.masks = np.flatnonzero(self.generated)
        self.ticks = self.steps = sampling.steps or min(len(self.masks), MAX_STEPS)

    @classmethod
    def check(cls, head: Sequence[int], length: int, sampling: Sampling, spec: Spec) -> None:
        """Refuse a prompt, followed by `length` masks, that it cannot write."""
        if not spec.has_mask and spec.mask_id in head:
            raise InputError(
                "This model has no mask token, so it cannot fill [MASK] gaps. To keep them as "
                "text, pass gaps=False or --no-gaps."
            )
        if spec.image_id is not None and spec.image_id in head:
            raise InputError("The prompt holds an image's token. dlmengine takes no image inputs.")

    @classmethod
    def overhang(cls, ids: Sequence[int], sampling: Sampling, spec: Spec, rules: Rules) -> int:
        """How far its canvas runs past `ids`. What it writes there is not `generated`."""
        return 0

    def moves(self) -> Moves:
        """Yield each pass, be sent its sampled tokens, and write what it reveals to the canvas."""
        raise NotImplementedError

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, ...]:
        """A token and a score for each of `logits` [N, V], from any rows of this one's kind."""
        raise NotImplementedError

    def decided(self, move: Move) -> np.ndarray | int:
        """The tokens that `draw` is only to score."""
        return OPEN

    def adjustments(self) -> Arrays:
        """What `adjust` needs on the logits' device. It is empty if there is nothing to adjust."""
        arrays: Arrays = {}
        if self.sampling.repetition_penalty != 1:
            arrays["seen"] = np.unique(self.canvas[: self.settled])
        if bias := self.sampling.logit_bias:
            arrays["biased"] = np.array(list(bias))
            arrays["bias"] = np.array(list(bias.values()), np.float32)
        return arrays

    def adjust(self, logits: Tensor, adjustments: Mapping[str, Tensor]) -> None:
        """Apply the row's own penalty and biases to some of its logits [N, V], in place."""
        if (seen := adjustments.get("seen")) is not None:
            own, penalty = logits[:, seen], self.sampling.repetition_penalty
            logits[:, seen] = torch.where(own > 0, own / penalty, own * penalty)
        if "bias" in adjustments:
            logits[:, adjustments["biased"]] += adjustments["bias"]

    def constrain(self, move: Move, logits: Tensor, draws: Draws) -> None:
        """Leave `draw` only tokens that fit the pattern together, by changing its arguments.

        Those are on the CPU, whatever the model's device.
        """
        assert self.constraint is not None
        self.constraint.condition(self.canvas, move.at, logits, draws, self.rules.top_k_first)

    def redraw(self, logits: Tensor, draws: Draws) -> int:
        """A token for one position, whose logits [1, V] lack those that were refused."""
        return int(draw(self.narrowed(logits, draws), draws)[0])

    def reveal(self, at: np.ndarray, sampled: SampledTokens, chosen: np.ndarray) -> None:
        """Write the tokens with the indices `chosen`. One that `allow` refuses is drawn again.

        If a pattern leaves no other token, the pattern wins.
        """
        if self.allow is None:
            self.canvas[at[chosen]] = sampled.tokens[chosen]
            return
        assert sampled.redraws is not None
        planned = self.canvas.copy()
        planned[at[chosen]] = sampled.tokens[chosen]
        for index in chosen.tolist():
            position, first = int(at[index]), int(sampled.tokens[index])
            others = islice(sampled.redraws(index, first, planned), MOST_REDRAWS)
            allowed = (t for t in chain([first], others) if self.allow(self.canvas, position, t))
            token = next(allowed, None if self.constraint is None else first)
            if token is None:
                raise InputError(
                    "ban and no_repeat leave the model no likely token. Ban less, raise "
                    "no_repeat, or ask for a shorter text."
                )
            self.canvas[position] = planned[position] = token

    def kind(self, move: Move) -> Hashable:
        """All that `draw` reads of the row itself. Rows that agree in it are drawn together."""
        s = self.sampling
        # Not needed for the result, but one row's filter would cost the others a sort, and its
        # pattern would take them to the CPU.
        filters = s.top_k is None, s.top_p is None, self.constraint is None
        is_greedy = move.is_greedy or s.temperature == 0
        sampler: type = type(self)
        return sampler, is_greedy, s.order, s.order_temperature, self.barred, s.eos_last, filters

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
        if self.constraint is not None:  # even RoBERTa must then be able to end its text
            return tuple(token for token in self.spec.barred_ids if token not in self.spec.end_ids)
        return self.spec.barred_ids + self.spec.end_ids * self.sampling.ban_eos

    def predictors(self, at: np.ndarray) -> np.ndarray:
        return np.maximum(at - self.spec.shift, 0)

    def reach(self, move: Move) -> np.ndarray | None:
        """How many keys each shown position sees, unless all in the pass's window see all."""
        return None

    def narrowed(self, logits: Tensor, draws: Draws) -> Tensor:
        """The draw takes top-p first, so the families that take top-k first do that here."""
        if not self.rules.top_k_first or None in (self.sampling.top_k, self.sampling.top_p):
            return logits
        ranked = logits.topk(int(draws.table["top_k"].max())).values
        return logits.masked_fill(logits < ranked.gather(1, draws.column("top_k") - 1), -torch.inf)

    def shown(self, move: Move) -> np.ndarray:
        """The canvas as the model sees it."""
        ids = self.canvas[: move.visible].copy()
        if self.spec.frame is not None:
            ids[-1] = self.spec.frame[1]
        return ids

    def unprompted(self, shown: np.ndarray) -> np.ndarray:
        """What guidance steers away from: the same canvas with its prompt masked."""
        kept = self.was_masked[: len(shown)] | np.isin(shown, self.spec.frame or ())
        return np.where(kept, shown, self.spec.mask_id)

    def steered(self, shown: np.ndarray) -> np.ndarray | bool:
        if self.sampling.positions == "all":
            return True
        if self.sampling.positions == "masked":
            return shown == self.spec.mask_id
        chosen = self.was_masked.copy()
        if self.sampling.positions == "reply":  # also each position whose output predicts a token
            chosen[self.predictors(self.masks)] = True
        return chosen[: len(shown)] & ~np.isin(shown, self.spec.frame or ())
