"""What some sentences' states have that others' lack: as a direction, or as an SAE's features."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dlmengine.sae import SAE

DAMPING = 2.0  # a direction is halved if plain text varies this many times the average along it
FEATURES_PER_LAYER = 50

States = Mapping[int, Tensor]  # by layer, [N, d]


def directions(
    examples: Iterable[States], against: Iterable[States], plain: list[States]
) -> dict[int, Tensor]:
    """The difference of the means, damped along the directions in which `plain` text varies most.

    A few sentences differ from any others along those by chance. Left in, they make text loop.
    """
    first, second = _moments(examples), _moments(against)
    return {
        n: damped(first[n][0] - second[n][0], torch.cat([states[n] for states in plain]).double())
        for n in first
    }


def damped(vector: Tensor, x: Tensor) -> Tensor:
    """λ(XᵀX + λ)⁻¹ · vector, solved among X's tokens or its coordinates, whichever are fewer."""
    is_tall, ridge = len(x) > len(vector), len(x) * DAMPING * x.var(0).mean()
    gram = x.T @ x if is_tall else x @ x.T
    gram.diagonal().add_(ridge)
    if is_tall:
        return ridge * torch.linalg.solve(gram, vector)
    return vector - torch.linalg.solve(gram, x @ vector) @ x


def features(
    examples: Iterable[States], against: Iterable[States], saes: Mapping[int, SAE]
) -> dict[int, dict[int, float]]:
    """Those with the largest Cohen's d, each with the difference of its mean ReLU activations."""
    first, second = (
        _moments({n: saes[n].scores(x).relu() for n, x in states.items()} for states in batches)
        for batches in (examples, against)
    )
    found = {}
    for n, (mean, variance) in first.items():
        difference, spread = mean - second[n][0], (variance + second[n][1]).clamp(min=1e-12).sqrt()
        ids = (difference.abs() / spread).argsort(descending=True, stable=True)[:FEATURES_PER_LAYER]
        shifts = zip(ids.tolist(), difference[ids].tolist(), strict=True)
        found[n] = {feature: shift for feature, shift in shifts if shift}
    return found


def _moments(batches: Iterable[States]) -> dict[int, tuple[Tensor, Tensor]]:
    """Each layer's mean and variance over all tokens."""
    sums: dict[int, Tensor] = {}
    for states in batches:
        for n, values in states.items():
            x = values.double()
            own = torch.stack([torch.full_like(x[0], len(x)), x.sum(0), x.square().sum(0)])
            sums[n] = own + sums.get(n, 0)
    return {n: (a / count, b / count - (a / count) ** 2) for n, (count, a, b) in sums.items()}
