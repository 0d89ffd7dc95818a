"""MDLM's sampler, and Dream's `origin`."""

import numpy as np
import torch
from torch import Tensor

from dlmengine.samplers import tokens
from dlmengine.samplers.policy import Move, Moves, Policy
from dlmengine.samplers.random import Purpose, seed_key, uniform


class Ancestral(Policy):
    """A mask survives to time t with probability t, whatever the logits, so that time is drawn
    first. A step that reveals nothing then needs no pass, and the law is unchanged."""

    def moves(self) -> Moves:
        dt = (1 - self.rules.last_time) / self.steps
        key = seed_key(torch.tensor(self.seed, device="cpu"))
        times = uniform(key, Purpose.REVEAL, 0, torch.from_numpy(self.masks)).numpy()
        last = self.steps if self.rules.removes_noise else self.steps - 1
        due = np.minimum(((1 - times) / dt).astype(np.int64), last)
        for step in np.unique(due).tolist():
            # Under a pattern, each token depends on what the masks around it may become.
            is_drawn = due == step if self.constraint is None else due >= step
            at, clock = self.masks[is_drawn], min(step, self.steps - 1)
            move = Move(at, self.predictors(at), step, clock, len(self.canvas), 1 - step * dt)
            sampled = yield move._replace(is_greedy=step == self.steps)
            self.reveal(at, sampled, np.flatnonzero(due[is_drawn] == step))

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, Tensor]:
        return tokens.draw(logits, draws)
