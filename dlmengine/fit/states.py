"""The model's states on texts that are partly masked, a batch at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmengine.backbones.base import noise_level
from dlmengine.engine import Engine
from dlmengine.errors import NumericError
from dlmengine.fit.memory import batch_tokens
from dlmengine.layers.batching import like_lengths
from dlmengine.sae.sinks import ordinary_tokens


class States(NamedTuple):
    """The tokens of several texts, end to end, without padding or framing tokens."""

    text: Tensor  # [N]: the index of each token's text
    position: Tensor  # [N]
    by_layer: dict[int, Tensor]  # [N, d], in float32


def tokenized(engine: Engine, texts: Sequence[str], most_tokens: int) -> list[Tensor]:
    return [torch.tensor(engine.codec.framed(text, most_tokens)) for text in texts]


def masked(engine: Engine, ids: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    spec = engine.model.spec
    hidden = torch.rand(len(ids), generator=generator) < rate
    if spec.frame is not None:
        hidden[[0, -1]] = False
    return spec.noised(ids, hidden, generator)


@torch.no_grad()
def states_of(
    engine: Engine,
    rows: Sequence[Tensor],
    times: Sequence[float],
    layers: Collection[int],
    block: int | None = None,
) -> Iterator[States]:
    """Run rows of token ids, each at its own time (its mask rate), with like lengths together."""
    model, device = engine.model, engine.device
    spec = model.spec
    framing = int(spec.frame is not None)
    for chosen in like_lengths([len(row) for row in rows], batch_tokens(spec, len(layers), device)):
        ids = pad_sequence([rows[i] for i in chosen], True, spec.pad_id).to(device)
        lengths = torch.tensor([len(rows[i]) for i in chosen], device=device)[:, None]
        sigma = noise_level(torch.tensor([times[i] for i in chosen], device=device))
        position = torch.arange(ids.shape[1], device=device)
        found = model.states(model.whole(ids, position < lengths, sigma, block), layers)
        row, column = ((position >= framing) & (position < lengths - framing)).nonzero().T
        by_layer = {layer: x[row, column].float() for layer, x in found.items()}
        if not all(x.sum().isfinite() for x in by_layer.values()):
            raise NumericError(f"The model's states are not finite in {engine.dtype}.")
        yield States(torch.tensor(chosen, device=device)[row], column, by_layer)


def noised_states(
    engine: Engine,
    rows: Sequence[Tensor],
    rate: float | None,
    layers: Collection[int],
    generator: torch.Generator,
) -> Iterator[States]:
    """A `rate` of None draws each row's mask rate uniformly, as SAE training wants."""
    drawn = torch.rand(len(rows), generator=generator).tolist()
    rates = drawn if rate is None else [rate] * len(rows)
    noised = [masked(engine, ids, r, generator) for ids, r in zip(rows, rates, strict=True)]
    return states_of(engine, noised, rates, layers)


def without_sinks(states: States) -> States:
    kept = ordinary_tokens(states.by_layer.values())
    for layer, x in states.by_layer.items():
        states.by_layer[layer] = x[kept]  # in place, so that the batch is not held twice
    return States(states.text[kept], states.position[kept], states.by_layer)


def text_means(text: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The texts in a batch, and the mean of `values` [N, ...] over each one's tokens."""
    texts, place, counts = text.unique_consecutive(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(texts), values.shape[1]).index_add_(0, place, values)
    return texts, sums / counts[:, None]
