"""TopK SAE training (the paper's C.1), with a backward pass that touches active features only."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dlmengine.sae.model import SAE

AUXILIARY_WEIGHT = 1 / 32


@dataclass(frozen=True)
class Training:
    features: int
    k: int
    steps: int
    learning_rate: float
    dead_after: int  # steps without firing
    precision: torch.dtype = torch.float32  # of the dense products only


def _sum_rows(ids: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(ids, rows, per_sample_weights=weights, mode="sum")


class Trainer(nn.Module):
    """Works on states divided by their spread, so that one learning rate suits every layer."""

    spread: Tensor
    idle: Tensor
    done: Tensor

    def __init__(self, sample: Tensor, training: Training, generator: torch.Generator) -> None:
        super().__init__()
        self.training_plan = training
        count, width = training.features, sample.shape[1]
        centre = sample.mean(0)
        spread = (sample - centre).square().mean().sqrt().clamp(min=1e-12)
        self.register_buffer("spread", spread)
        self.register_buffer("idle", torch.zeros(count, dtype=torch.int64, device=sample.device))
        self.register_buffer("done", torch.zeros((), dtype=torch.int64))

        # Features start near real states, so that few of them are born dead.
        picked = sample[torch.randint(len(sample), (count,), generator=generator)]
        noise = torch.randn(count, width, generator=generator).to(sample.device)
        rows = F.normalize((picked - centre) / spread + noise)
        x = (sample[:1024] - centre) / spread
        values, ids = (x @ rows.T).topk(training.k)
        guess = _sum_rows(ids, rows, values)
        self.w_enc = nn.Parameter(rows * (x * guess).sum() / guess.square().sum().clamp(min=1e-12))
        self.b_enc = nn.Parameter(torch.zeros_like(rows[:, 0]))
        self.w_dec = nn.Parameter(rows)
        self.b_dec = nn.Parameter(centre / spread)
        self.optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0, fused=True)

    @torch.enable_grad()
    def step(self, states: Tensor) -> float:
        """Learn from a batch [N, d], and return the share of its variance left unexplained."""
        plan, x = self.training_plan, states / self.spread
        centred = x - self.b_dec
        with torch.no_grad():
            scores = self._dense(centred, self.w_enc).add_(self.b_enc)
            values, ids = scores.topk(plan.k, sorted=False)
            del scores
        values.requires_grad_()
        error = x - self.b_dec - _sum_rows(ids, self.w_dec, values.relu())
        loss = error.square().mean()
        self.optimizer.zero_grad()
        (loss + AUXILIARY_WEIGHT * self._revival_loss(centred.detach(), error.detach())).backward()

        # The chain rule through the kept scores, as a sum of k rows rather than a dense product.
        assert values.grad is not None
        through_rows = (_sum_rows(ids, self.w_enc, values.grad) * centred).sum()
        (through_rows + (self.b_enc[ids] * values.grad).sum()).backward()

        with torch.no_grad():
            # Decoder rows keep unit length, so only the part of a gradient across them counts.
            gradient = self.w_dec.grad
            assert gradient is not None
            along = torch.linalg.vecdot(gradient, self.w_dec)[:, None]
            gradient.addcmul_(along, self.w_dec, value=-1)
            self.optimizer.param_groups[0]["lr"] = self._learning_rate()
            self.optimizer.step()
            self.w_dec.div_(self.w_dec.norm(dim=1, keepdim=True))
            self.idle.add_(1)[ids[values > 0]] = 0
            self.done.add_(1)
        return loss.item()

    def finished(self, layer: int) -> SAE:
        w_enc, w_dec = self.w_enc.detach().clone(), self.w_dec.detach().clone()
        b_enc, b_dec = self.b_enc.detach() * self.spread, self.b_dec.detach() * self.spread
        return SAE(w_enc, b_enc - w_enc @ b_dec, w_dec, b_dec, layer, self.training_plan.k)

    def checkpoint(self) -> dict[str, Any]:
        return {"weights": self.state_dict(), "optimizer": self.optimizer.state_dict()}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint["weights"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])

    def _revival_loss(self, centred: Tensor, error: Tensor) -> Tensor:
        """Dead features learn to rebuild what the living ones miss."""
        dead = (self.idle > self.training_plan.dead_after).nonzero()[:, 0]
        if len(dead) == 0:
            return error.new_zeros(())
        scores = self._dense(centred, self.w_enc[dead]) + self.b_enc[dead]
        values, ids = scores.topk(min(max(error.shape[1] // 2, 1), len(dead)), sorted=False)
        kept = torch.zeros_like(scores).scatter_(1, ids, values.relu())
        del scores
        return (self._dense(kept, self.w_dec[dead].T) - error).square().mean()

    def _dense(self, x: Tensor, weight: Tensor) -> Tensor:
        precision = self.training_plan.precision
        return F.linear(x.to(precision), weight.to(precision)).float()

    def _learning_rate(self) -> float:
        """A short warm-up, then a cosine down to a tenth."""
        plan, done = self.training_plan, int(self.done)
        warm = min((done + 1) / (plan.steps / 50), 1)
        return plan.learning_rate * warm * (0.55 + 0.45 * math.cos(math.pi * done / plan.steps))
