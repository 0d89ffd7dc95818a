"""The samplers that the four models' authors publish, rewritten here as baselines.

Each does the work that its original does: the head at every position, and at every step a draw
over the whole vocabulary. Where an original makes a passing copy of the logits, or fills in
weights that it then discards, these do not, so they err on the fast side.

Each yields after every forward pass, and returns the finished canvas [B, L].
"""

import math
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.backbones.base import noise_level
from dlmengine.errors import InputError
from dlmengine.layers.devices import float64_device
from dlmengine.sampling import Sampling

LAST_TIME, DREAM_LAST_TIME = 1e-5, 1e-3

Passes = Generator[None, None, Tensor]
Sampler = Callable[[Backbone, Tensor, int, float, torch.Generator], Passes]


def _logits(model: Backbone, x: Tensor, time: float | None = None) -> Tensor:
    sigma = None if time is None else noise_level(torch.full((1,), time, device=x.device))
    logits = model.head(model(model.whole(x, None, sigma)))
    logits[..., model.spec.mask_id] = -math.inf
    return logits


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    """MDLM's and SEDD's: a float32 uniform for every position and token."""
    noise = torch.empty_like(weights).uniform_(generator=generator)
    noise.add_(1e-10).log_().neg_().add_(1e-10)
    return torch.div(weights, noise, out=noise).argmax(-1)


def mdlm(
    model: Backbone, x: Tensor, steps: int, temperature: float, generator: torch.Generator
) -> Passes:
    """`ddpm_cache`: the network runs again only once a token of the batch has changed."""
    mask, dt = model.spec.mask_id, (1 - LAST_TIME) / steps
    weights = None
    for step in range(steps):
        time = 1 - step * dt
        if weights is None:
            weights = _logits(model, x, time).float().softmax(-1).mul_(dt)
            yield
        weights[..., mask] = time - dt
        before, x = x, torch.where(x == mask, _draw(weights, generator), x)
        if model.spec.is_timed or not torch.equal(x, before):
            weights = None
    likeliest = _logits(model, x, LAST_TIME).argmax(-1)
    yield
    return torch.where(x == mask, likeliest, x)


def sedd(
    model: Backbone, x: Tensor, steps: int, temperature: float, generator: torch.Generator
) -> Passes:
    """The analytic predictor, and then noise removal, which also draws."""
    mask, dt = model.spec.mask_id, (1 - LAST_TIME) / steps
    for step in range(steps + 1):
        time = 1 - step * dt
        weights = _logits(model, x, time).float().exp_()
        yield
        if step < steps:
            weights.mul_(dt / time / (model.spec.vocabulary - 1))
            weights[..., mask] = 1 - weights.sum(-1)
        x = torch.where(x == mask, _draw(weights, generator), x)
    return x


def _commit(x: Tensor, drawn: Tensor, confidence: Tensor, count: int) -> Tensor:
    chosen = confidence.topk(count).indices
    return x.scatter(1, chosen, drawn.gather(1, chosen))


def llada(
    model: Backbone, x: Tensor, steps: int, temperature: float, generator: torch.Generator
) -> Passes:
    """Low-confidence remasking in one block, with the authors' float64 Gumbel noise.

    Their code cannot run on a GPU without float64, so there the noise is float32.
    """
    wide = torch.float64 if float64_device(x.device) == x.device else torch.float32
    mask = model.spec.mask_id
    masks = int((x[0] == mask).sum())
    for step in range(steps):
        logits = noisy = _logits(model, x)
        yield
        if temperature:
            noise = torch.empty_like(logits, dtype=wide).uniform_(generator=generator)
            noisy = logits.to(wide, copy=True).exp_().div_(noise.log_().neg_().pow_(temperature))
        drawn = noisy.argmax(-1)
        confidence = logits.softmax(-1).gather(-1, drawn[..., None])[..., 0]
        count = masks // steps + (step < masks % steps)
        x = _commit(x, drawn, confidence.masked_fill_(x != mask, -math.inf), count)
    return x


def dream(
    model: Backbone, x: Tensor, steps: int, temperature: float, generator: torch.Generator
) -> Passes:
    """The entropy order. It draws at masked positions only, but runs steps that reveal nothing."""
    times = torch.linspace(1, DREAM_LAST_TIME, steps + 1)
    for step in range(steps):
        masked = x == model.spec.mask_id
        logits = _logits(model, x)[:, :-1][masked[:, 1:]]  # output p - 1 predicts token p
        yield
        p = (logits.div_(temperature) if temperature else logits).softmax(-1)
        tokens = p.multinomial(1, generator=generator)[:, 0] if temperature else p.argmax(-1)
        confidence = torch.full_like(x, -math.inf, dtype=p.dtype)
        confidence[masked] = (p + 1e-10).log_().mul_(p).sum(-1)
        share = 1 - times[step + 1] / times[step] if step < steps - 1 else 1
        count = int(len(p) // len(x) * share)
        x = _commit(x, x.masked_scatter(masked, tokens), confidence, count)
    return x


# Each family's sampler, and the settings under which the engine's follows the same law.
SAMPLERS: dict[str, tuple[Sampler, dict[str, object]]] = {
    "mdlm": (mdlm, {"sampler": "ancestral", "temperature": 1.0}),
    "sedd": (sedd, {"sampler": "analytic", "temperature": 1.0}),
    "llada": (llada, {"sampler": "confidence", "order": "low_confidence"}),
    "dream": (dream, {"sampler": "confidence", "order": "entropy"}),
}


def sampler_for(family: str, sampling: Sampling) -> Sampler:
    if family not in SAMPLERS:
        raise InputError(f"{family} has no published sampler; {', '.join(SAMPLERS)} have one.")
    sampler, fixed = SAMPLERS[family]
    free = sampling.model_dump(include={"length", "steps", "temperature", "chat"})
    for name, value in Sampling.model_validate(free | fixed):
        if getattr(sampling, name) != value:
            raise InputError(f"The rewrite of {family}'s published sampler needs {name}={value}.")
    return sampler


def expected_passes(model: Backbone, steps: int, masks: int) -> int:
    """For a batch with `masks` masks in all."""
    if model.spec.family == "mdlm" and not model.spec.is_timed:
        return round(steps * (1 - (1 - 1 / steps) ** masks)) + 1
    return steps + (model.spec.family in ("mdlm", "sedd"))
