"""A mixture of experts, given each token's route."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Route(NamedTuple):
    experts: Tensor  # [N, k]
    weights: Tensor  # [N, k], in float32


class Experts(nn.Module):
    """Tokens are grouped by expert, so a pass reads each expert's weights once at most."""

    def __init__(self, mlps: Iterable[nn.Module]) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(mlps)

    def forward(self, x: Tensor, route: Route) -> Tensor:
        chosen, (tokens, k) = route.experts.flatten(), route.experts.shape
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=len(self.mlps))
        groups = x.flatten(0, -2).index_select(0, order // k).split(counts.tolist())
        grouped = torch.cat([mlp(g) for mlp, g in zip(self.mlps, groups, strict=True) if len(g)])
        # Put back and summed in a fixed order: `index_add_` on a GPU adds in any.
        outputs = grouped.index_select(0, order.argsort()).view(tokens, k, -1)
        return (route.weights[:, None] @ outputs.float()).to(x.dtype).view(x.shape)
