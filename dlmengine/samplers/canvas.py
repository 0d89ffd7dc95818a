"""DiffusionGemma's sampler, whose noise is random tokens."""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.samplers import tokens
from dlmengine.samplers.blockwise import Blockwise
from dlmengine.samplers.policy import Move, Moves, Rules
from dlmengine.samplers.random import Purpose, seed_key, uniform
from dlmengine.sampling import Sampling


class Canvas(Blockwise):
    """Each pass draws the whole block, keeps the surest tokens, and noises the others afresh. The
    block's result is its last pass's likeliest tokens."""

    def __init__(
        self, ids: Sequence[int], seed: int, sampling: Sampling, spec: Spec, rules: Rules
    ) -> None:
        super().__init__(ids, seed, sampling, spec, rules)
        self.steps = sampling.steps or self.size
        self.ticks = self.steps * -(-len(self.masks) // self.size)
        self.canvas[len(ids) :] = spec.pad_id  # so that a row which stops early holds only real ids
        self.working, self.draft = self.origin, self.canvas[:0]

    def moves(self) -> Moves:
        rules, noises, passes = self.rules, count(), count()
        for number, (at, end) in enumerate(self.blocks()):
            self.draft, feedback = self.noise(next(noises), at), None
            likeliest, stable = at[:0], -1
            for step in range(self.steps):
                time, window = 1 - step / self.steps, self.window(self.working, end)
                move = Move(at, at, next(passes), number * self.steps + step, end, time, window)
                heat = rules.coldest + (rules.hottest - rules.coldest) * time
                sampled = yield move._replace(rate=heat, feedback=feedback)

                assert sampled.likeliest is not None
                entropy, order = -sampled.scores, np.argsort(-sampled.scores, kind="stable")
                is_kept = np.empty(len(at), bool)
                is_kept[order] = entropy[order].cumsum() - entropy[order] <= rules.entropy_bound
                self.draft = np.where(is_kept, sampled.tokens, self.noise(next(noises), at))
                self.canvas[at] = np.where(is_kept, sampled.likeliest, self.spec.mask_id)
                stable = stable + 1 if np.array_equal(likeliest, sampled.likeliest) else 0
                likeliest, feedback = sampled.likeliest, sampled.feedback
                if stable >= rules.stable_steps and entropy.mean() < rules.settled_entropy:
                    break
            self.canvas[at], self.working = self.spec.mask_id, end
            self.reveal(at, sampled._replace(tokens=likeliest), np.arange(len(at)))
        self.working = len(self.canvas)

    def noise(self, number: int, at: np.ndarray) -> np.ndarray:
        key = seed_key(torch.tensor(self.seed, device="cpu"))
        drawn = uniform(key, Purpose.REVEAL, number, torch.from_numpy(at)).numpy()
        return (drawn * self.spec.vocabulary).astype(np.int64)

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, ...]:
        """It tempers `logits` in place, as the model is to be fed back the tempered ones."""
        logits /= draws.column("rate")
        drawn = tokens.draw(self.narrowed(logits, draws), draws)[0]
        entropy = torch.special.entr(logits.softmax(1)).sum(1)
        return drawn, -entropy.double(), logits.argmax(1)

    def redraw(self, logits: Tensor, draws: tokens.Draws) -> int:
        return int(logits.argmax())

    def shown(self, move: Move) -> np.ndarray:
        return np.concatenate([self.canvas[: move.at[0]], self.draft])

    def reach(self, move: Move) -> np.ndarray:
        """What comes before the block is read causally."""
        positions = np.arange(move.visible)
        return np.where(positions < move.at[0], positions + 1, move.visible)

    @property
    def settled(self) -> int:
        return self.working

    @property
    def expected_passes(self) -> int:
        return self.ticks
