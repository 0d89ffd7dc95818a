"""Autoregression: blocks of one token, each predicted from the position before it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.samplers import tokens
from dlmengine.samplers.blockwise import Blockwise
from dlmengine.samplers.policy import Move, Moves
from dlmengine.sampling import Sampling


class Causal(Blockwise):
    @classmethod
    def check(cls, head: Sequence[int], length: int, sampling: Sampling, spec: Spec) -> None:
        super().check(head, length, sampling, spec)
        if not head:
            raise InputError("A causal model needs a prompt of one token or more.")
        if sampling.steps is not None and sampling.steps < length:
            raise InputError(
                f"A causal model takes a step a token, so steps cannot be {sampling.steps}."
            )

    def moves(self) -> Moves:
        for step, at in enumerate(self.masks[:, None]):
            end, time = int(at[0]), 1 - step / self.ticks
            sampled = yield Move(at, at - 1, step, step, end, time, self.window(end, end))
            self.reveal(at, sampled, np.arange(1))
            if (token := int(self.canvas[end])) in self.spec.end_ids:
                self.canvas[end:] = token
                return

    def reach(self, move: Move) -> np.ndarray | None:
        is_one_token = move.step > 0 and self.uses_cache
        return None if is_one_token else np.arange(move.visible) + 1

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, ...]:
        return tokens.draw(self.narrowed(logits, draws), draws)
