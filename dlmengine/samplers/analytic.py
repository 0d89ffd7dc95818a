"""SEDD's sampler."""

import math

import numpy as np
import torch
from torch import Tensor

from dlmengine.samplers import tokens
from dlmengine.samplers.policy import Move, Moves, Policy
from dlmengine.samplers.random import Purpose


class Analytic(Policy):
    """Its reveals depend on its scores, so every step runs while masks remain."""

    @property
    def expected_passes(self) -> int:
        return self.steps + 1

    def moves(self) -> Moves:
        at, dt = self.masks, (1 - self.rules.last_time) / self.steps
        for step in range(self.steps + 1):
            time, clock = 1 - step * dt, min(step, self.steps - 1)
            rate = dt / time if step < self.steps else math.inf  # noise removal reveals all
            sampled = yield Move(at, at, step, clock, len(self.canvas), time, rate=rate)
            fires = sampled.scores > 0
            self.reveal(at, sampled, np.flatnonzero(fires))
            at = at[~fires]
            if not len(at):
                return

    def constrain(self, move: Move, logits: Tensor, draws: tokens.Draws) -> None:
        """A pattern changes what is revealed, and not when: the sum of the scores decides that."""
        total = logits.logsumexp(1, keepdim=True)
        super().constrain(move, logits, draws)
        logits += total - logits.logsumexp(1, keepdim=True)

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, Tensor]:
        rate = draws.column("rate")[:, 0]
        fires = (draws.uniform(Purpose.REVEAL) < reveal_probability(logits, rate)) | rate.isinf()
        if not logits.is_cpu:  # drawing them all costs a GPU less than a wait to learn which fire
            return tokens.draw(logits, draws)[0], fires.double()
        drawn = torch.zeros_like(fires, dtype=torch.int64)
        if fires.any():
            drawn[fires] = tokens.draw(logits[fires], draws[fires.numpy()])[0]
        return drawn, fires.double()


def reveal_probability(logits: Tensor, rate: Tensor) -> Tensor:
    """dt / t times the mean score of the real tokens. The mask's logit must be -inf."""
    log_mean = logits.logsumexp(1).double() - math.log(logits.shape[1] - 1)
    return (rate * log_mean.exp()).clamp_(max=1)
