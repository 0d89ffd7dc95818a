"""The sampler of LLaDA 2.0 and 2.1, SDAR and dllm's BD3LM."""

from itertools import count

import numpy as np
from torch import Tensor

from dlmengine.samplers import tokens
from dlmengine.samplers.blockwise import Blockwise
from dlmengine.samplers.confidence import draw_ranked, even_counts, rounded_counts
from dlmengine.samplers.policy import Move, Moves, SampledTokens


class Block(Blockwise):
    """Each pass reveals the block's quota of its most confident masks, or all that pass the
    threshold if those are more. With `edit_threshold` it also rewrites what it had revealed."""

    working = 0  # where the block that is being written has its first mask

    def moves(self) -> Moves:
        threshold, edits = self.sampling.threshold, self.sampling.edit_threshold
        passes, done = count(), 0
        for own, end in self.blocks():
            self.working, quotas = int(own[0]), iter(self._quotas(len(own)))
            final, reviews = max(int(self.block_of(own[0])), 0), self._reviews
            while len(left := own[self.canvas[own] == self.spec.mask_id]) or reviews:
                at, reviews = left if edits is None else own, reviews - (not len(left))
                clock, time = min(done, self.ticks - 1), 1 - done / self.ticks
                sampled = yield Move(
                    at, at, next(passes), clock, end, time, self.window(final, end)
                )

                is_open = self.canvas[at] == self.spec.mask_id
                best = np.argsort(-sampled.scores, kind="stable")  # ties go leftmost first
                best = best[is_open[best]]
                sure = 0 if threshold is None else int((sampled.scores[best] > threshold).sum())
                changed = best[: max(next(quotas, 0), sure)]
                done += len(changed)
                self.reveal(at, sampled, changed)
                edited = 0 if edits is None else self._edit(at, sampled, ~is_open, edits)
                if not len(changed) and not edited:
                    break
        self.working = len(self.canvas)

    def _edit(self, at: np.ndarray, sampled: SampledTokens, among: np.ndarray, least: float) -> int:
        """Replace the tokens that the model is now sure are others, and return how many."""
        is_edit = among & (sampled.scores > least) & (sampled.tokens != self.canvas[at])
        count = 0
        for position, token in zip(at[is_edit], sampled.tokens[is_edit], strict=True):
            if self.allow is None or self.allow(self.canvas, position, token):
                self.canvas[position], count = token, count + 1
        return count

    def draw(self, logits: Tensor, draws: tokens.Draws) -> tuple[Tensor, ...]:
        return draw_ranked(self, logits, draws)

    @property
    def settled(self) -> int:
        return super().settled if self.sampling.edit_threshold is None else self.working

    @property
    def expected_passes(self) -> int:
        masks = np.unique(self.block_of(self.masks), return_counts=True)[1].tolist()
        return sum(min(len(self._quotas(n)), n) + self._reviews for n in masks)

    @property
    def _reviews(self) -> int:
        return 0 if self.sampling.edit_threshold is None else self.rules.reviews

    def _quotas(self, masks: int) -> list[int]:
        steps, asked = self.sampling.steps, int(self.generated.sum())
        if steps is None:
            return [1] * masks
        if self.rules.counts == "rounded":  # dllm's steps are those of all the blocks
            return list(filter(None, rounded_counts(masks, -(-steps // -(-asked // self.size)))))
        steps = min(steps, asked if self.rules.steps_within_length else steps, self.size)
        return even_counts(self.size, steps)
