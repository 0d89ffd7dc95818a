"""One denoising step, shared by all samplers. It reads and writes nothing but its Batch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.backbones import Backbone, Edit
from dlmengine.samplers import tokens
from dlmengine.samplers.batch import Batch, Shape
from dlmengine.samplers.random import Purpose, uniform
from dlmengine.samplers.settings import Sampling
from dlmengine.steering import Steering

# Bounds the logits held at once: 64 MB, and twice that in float64.
LOGITS_AT_ONCE = 1 << 24
LEAST_CONFIDENT = -1e30


class View(NamedTuple):
    """What the model is shown in one step, for the rows still running."""

    ids: Tensor  # [B, L]
    real: Tensor | None
    sigma: Tensor  # [B]
    step: Tensor  # [B, 1]
    quota: Tensor  # [B, 1]: the most tokens to reveal
    rate: Tensor  # [B, 1]
    at: Tensor  # [B, C]: the candidate positions from left to right, then distinct filler
    is_candidate: Tensor  # [B, C]


@dataclass(frozen=True)
class Stepper:
    """With `may_sync` false no value is read back to the host, so the step can be captured."""

    model: Backbone
    sampling: Sampling
    steering: Steering | None
    batch: Batch
    may_sync: bool

    @torch.inference_mode()
    def step(self, shape: Shape) -> tuple[View, Tensor, Tensor]:
        """Return, for those who measure it: the view, its features, and what was revealed."""
        view = self.view(shape)
        features = self.features(view, self.steering)
        drawn, score = self.propose(view, features)
        revealed = view.is_candidate & (score > -torch.inf)
        if self.sampling.sampler == "confidence":
            # A stable sort breaks ties leftmost first.
            rank = score.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            revealed &= rank < view.quota
        canvas = self.batch.canvas[: shape.rows]
        canvas.scatter_(1, view.at, torch.where(revealed, drawn, canvas.gather(1, view.at)))
        self.batch.tick.add_(1)
        return view, features, revealed

    def view(self, shape: Shape) -> View:
        batch, spec, rows = self.batch, self.model.spec, shape.rows
        step, count, visible = batch.moves.index_select(0, batch.tick)[0, :, :rows]
        sigma, rate = batch.clock.index_select(0, batch.tick)[0, :, :rows]
        ids = batch.canvas[:rows, : shape.length]
        is_open = (ids == spec.mask_id) & (batch.opens[:rows, : shape.length] <= batch.tick)
        at = (~is_open).byte().argsort(dim=1, stable=True)[:, : shape.candidates]
        position = torch.arange(shape.length, device=ids.device)
        if spec.frame is not None:
            ids = ids.masked_fill(position == visible - 1, spec.frame[1])
        real = position < visible if shape.is_padded else None
        return View(ids, real, sigma[:, 0], step, count, rate, at, is_open.gather(1, at))

    def features(self, view: View, steering: Steering | None) -> Tensor:
        """The head's input at the candidates: [B, C, d]."""
        batch, spec, sampling = self.batch, self.model.spec, self.sampling
        rows, length = view.ids.shape
        generated = batch.generated[:rows, :length]
        if spec.frame is not None:
            generated = generated & (view.ids != spec.frame[1])

        def both(x: Tensor) -> Tensor:
            return torch.cat([x, x]) if sampling.guidance else x

        ids = view.ids
        if sampling.guidance:
            kept = generated
            for framing in spec.frame or ():
                kept = kept | (ids == framing)
            ids = torch.cat([ids, ids.masked_fill(~kept, spec.mask_id)])
        real = None if view.real is None else both(view.real)

        edit = None
        if steering is not None:
            mask = real
            if sampling.positions != "all":
                only = generated if sampling.positions == "generated" else view.ids == spec.mask_id
                mask = both(only) if real is None else both(only) & real
            # Noise removal uses the last step's α.
            step = torch.minimum(view.step, batch.last_step[:rows])[:, 0]
            edit = Edit(steering, both(batch.table_row[:rows]), both(step), mask)

        at = (view.at - spec.shift).clamp_(min=0) if spec.shift else view.at
        features = self.model(ids, real, both(view.sigma), both(at), edit)
        if sampling.guidance:
            # The head is affine, so guiding its input guides the logits, in one product, not two.
            features = features[rows:].lerp(features[:rows], 1 + sampling.guidance)
        if spec.is_rotary and sampling.sampler == "confidence":
            # In a row of nothing but masks all positions tie. Rounding must not break that tie.
            is_given = view.ids != spec.mask_id
            is_given = is_given if view.real is None else is_given & view.real
            features = features.where(is_given.any(1)[:, None, None], features[:, :1])
        return features

    def propose(self, view: View, features: Tensor) -> tuple[Tensor, Tensor]:
        """A token and a score for each candidate [B, C]. A score of -inf means "not now"."""
        rows, width = view.at.shape
        device = features.device
        drawn = torch.zeros(rows * width, dtype=torch.int64, device=device)
        score = torch.full((rows * width,), -torch.inf, dtype=torch.float64, device=device)
        is_finite = torch.ones(rows * width, dtype=torch.bool, device=device)
        slots = torch.arange(rows * width, device=device)
        if self.may_sync:
            slots = slots[view.is_candidate.flatten()]
        for slot in slots.split(max(LOGITS_AT_ONCE // self.model.spec.vocabulary, 1)):
            logits = self.model.head(features.flatten(0, 1)[slot]).float()
            is_finite[slot] = logits.sum(1).isfinite()
            drawn[slot], score[slot] = self._choose(view, slot, self.bar(logits))
        is_broken = ~is_finite.view(rows, width) & view.is_candidate
        self.batch.is_broken[:rows] |= is_broken.any(1)
        score = score.view(rows, width).masked_fill_(~view.is_candidate, -torch.inf)
        return drawn.view(rows, width), score

    def bar(self, logits: Tensor) -> Tensor:
        spec = self.model.spec
        for token in spec.barred_ids + spec.end_ids[: self.sampling.ban_eos]:
            logits[:, token].fill_(-torch.inf)
        return logits

    def _choose(self, view: View, slot: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        sampling, row = self.sampling, slot // view.at.shape[1]
        key, step, position = self.batch.key[row, 0], view.step[row, 0], view.at.flatten()[slot]
        luck = uniform(key, Purpose.TOKEN, step, position)
        is_noise_removal = step > self.batch.last_step[row, 0]

        if sampling.sampler == "ancestral":
            is_needed = not self.may_sync or bool(is_noise_removal.any())
            greedy = is_noise_removal if is_needed else None
            return tokens.draw(logits, luck, greedy, sampling, self.may_sync)

        if sampling.sampler == "analytic":
            chance = tokens.reveal_probability(logits, view.rate[row, 0])
            fires = (uniform(key, Purpose.REVEAL, step, position) < chance) | is_noise_removal
            some = fires if self.may_sync else slice(None)
            drawn = torch.zeros_like(slot)
            drawn[some] = tokens.draw(logits[some], luck[some], None, sampling, self.may_sync)[0]
            return drawn, fires.double().log()

        drawn, score = tokens.draw(logits, luck, None, sampling, self.may_sync)
        last = self.model.spec.end_ids if sampling.eos_last else ()
        for token in last:
            logits[:, token].fill_(-torch.inf)
        if sampling.order == "low_confidence":
            score = tokens.plain_probability(logits, drawn)
        elif sampling.order == "random":
            score = uniform(key, Purpose.ORDER, step, position)
        if sampling.order_temperature and sampling.order != "random":
            # Gumbel top-k: the same law as drawing without replacement from softmax(score / τ).
            gumbel = -(-uniform(key, Purpose.ORDER, step, position).log()).log()
            score = score + sampling.order_temperature * gumbel
        for token in last:
            score = score.masked_fill(drawn == token, LEAST_CONFIDENT)
        return drawn, score
