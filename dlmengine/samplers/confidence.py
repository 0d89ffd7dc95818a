"""LLaDA's and Dream's sampler, with Fast-dLLM's caches and reveal rules (arXiv 2505.22618)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.samplers import tokens
from dlmengine.samplers.policy import Move, Moves, Policy
from dlmengine.samplers.random import Purpose

LEAST_CONFIDENT = -1e30
REFRESH = 32  # with no block, the cache is refreshed after this many reveals: Fast-dLLM's block


def draw_ranked(policy: Policy, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, Tensor]:
    """Each position's token, and its score under the row's `order`."""
    sampling = policy.sampling
    drawn, score = tokens.draw(policy.narrowed(logits, draws), draws, sampling.order)
    last = policy.spec.end_ids if sampling.eos_last else ()
    for token in last:
        logits[:, token].fill_(-torch.inf)
    if sampling.order == "low_confidence":
        score = tokens.plain_probability(logits, drawn)
    elif sampling.order == "random":
        score = draws.uniform(Purpose.ORDER)
    elif sampling.order == "sequential":
        score = -draws.column("position")[:, 0].double()
    if sampling.order_temperature and sampling.order != "random":
        # Gumbel top-k: the same law as drawing without replacement from softmax(score / τ).
        gumbel = -(-draws.uniform(Purpose.ORDER).log()).log()
        score = score + sampling.order_temperature * gumbel
    for token in last:
        score = score.masked_fill(drawn == token, LEAST_CONFIDENT)
    return drawn, score


def even_counts(masks: int, steps: int) -> list[int]:
    return [masks // steps + (step < masks % steps) for step in range(steps)]


def rounded_counts(masks: int, steps: int) -> list[int]:
    """Each step's share of the masks that are left. As in dllm, float32 decides the halves."""
    times = 1 - (1 - (np.arange(steps, -1, -1) / steps).astype(np.float32))
    counts = []
    for stay in (times[1:] / times[:-1]).tolist():
        counts.append(round(masks * (1 - stay)))
        masks -= counts[-1]
    return counts


class Block(NamedTuple):
    at: np.ndarray
    visible: int
    reveals: list[tuple[int, int]]  # each pass's step and count; empty if the logits decide them


class Confidence(Policy):
    """Blocks of masks, left to right. Each pass reveals the block's most confident."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A block's first token is predicted from outside its window, so only the full pass can.
        self.opens_alone = self.uses_cache and self.spec.shift > 0
        self.blocks = list(self._blocks())
        self.ticks = sum(len(block.reveals) for block in self.blocks) or len(self.masks)

    def moves(self) -> Moves:
        done = passes = 0
        for block in self.blocks:
            left, reveals, window, refreshed = block.at, iter(block.reveals), None, done
            while len(left):
                step, count = next(reveals, (done, None))
                at = left[:1] if self.opens_alone and len(left) == len(block.at) else left
                clock, time = done if count is None else passes, 1 - done / len(self.masks)
                read = self.predictors(at[:1] if self._is_one_tie(block, done) else at)
                sampled = yield Move(at, read, step, clock, block.visible, time, window)

                best = np.argsort(-sampled.scores, kind="stable")  # ties go leftmost first
                best = best[: count or self._count(sampled.scores[best])]
                self.reveal(at, sampled, best)
                left, done, passes = np.delete(left, best), done + len(best), passes + 1
                if self.sampling.block is None and done - refreshed >= REFRESH:
                    window, refreshed = None, done
                elif self.uses_cache:
                    is_dual = self.sampling.cache == "dual"
                    window = int(block.at[0]), int(block.at[-1]) + 1 if is_dual else block.visible

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, Tensor]:
        return draw_ranked(self, logits, draws)

    def _count(self, falling: np.ndarray) -> int:
        """How many to reveal under a threshold or a factor, given the confidences."""
        if self.sampling.threshold is not None:
            return max(int((falling >= self.sampling.threshold).sum()), 1)
        risk = (np.arange(len(falling)) + 2) * (1 - falling)
        count = max(int((risk <= self.sampling.factor).sum()), 1)
        # The authors' code, unlike their paper, never leaves a single mask behind.
        return len(falling) if count == len(falling) - 1 else count

    def _is_one_tie(self, block: Block, done: int) -> bool:
        """In a row of nothing but masks all positions tie, and rounding must not break that tie."""
        return done == 0 and self.spec.is_rotary and bool(self.generated[: block.visible].all())

    def _blocks(self) -> Iterator[Block]:
        """Each has its share of the steps. Those that would reveal nothing get no pass."""
        total, size = len(self.masks), self.sampling.block or len(self.masks)
        start = step = 0
        for end in [*range(size, total, size), total]:
            reveals = []
            if not self.sampling.reveals_by_confidence:
                steps = self.steps * end // total - step
                if self.rules.counts == "rounded" and self.sampling.steps is not None:
                    steps = -(-self.steps // -(-total // size))  # even the last, if it is short
                if steps == 0:
                    continue  # there are more blocks than steps, so this one joins the next
                counts = enumerate(self._counts(end - start, steps), step)
                reveals, step = [(i, count) for i, count in counts if count], step + steps
            yield Block(self.masks[start:end], self._visible(end), reveals)
            start = end

    def _counts(self, masks: int, steps: int) -> list[int]:
        counts = [1] if self.opens_alone else []
        masks -= len(counts)
        if self.rules.counts == "even" or self.sampling.steps is None:
            return counts + even_counts(masks, max(steps - len(counts), 1))
        if self.rules.counts == "rounded":
            return rounded_counts(masks, steps)
        # In float32 throughout, since the authors' rounding decides some of the counts.
        grid = torch.linspace(1, self.rules.last_time, steps + 1, dtype=torch.float32, device="cpu")
        for share in (1 - grid[1:] / grid[:-1]).numpy()[len(counts) : -1]:
            counts.append(int(np.float32(masks) * share))
            masks -= counts[-1]
        return [*counts, masks]

    def _visible(self, end: int) -> int:
        """With `lookahead`, the masks beyond it are hidden, but never a given token."""
        if self.sampling.lookahead is None:
            return len(self.canvas)
        closing = int(self.spec.frame is not None)
        given = np.flatnonzero(~self.generated[: len(self.canvas) - closing])
        last_mask = self.masks[min(end + self.sampling.lookahead, len(self.masks)) - 1]
        return int(given.max(initial=last_mask)) + 1 + closing
