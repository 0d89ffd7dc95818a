"""A pole from the difference of two sets' mean states, scaled to the recipe's KL."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmengine.backbones.base import noise_level
from dlmengine.errors import InputError, NumericError
from dlmengine.io.progress import progress
from dlmengine.layers.batching import like_lengths
from dlmengine.layers.devices import double
from dlmengine.layers.passes import Pass, Tokens
from dlmengine.learning.examples import rendered_ids
from dlmengine.learning.neutral import NEUTRAL
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.sae import SAE
from dlmengine.sae.sinks import ordinary_tokens
from dlmengine.steering import Pack, Steering

RATES = (0.0, 0.25, 0.5)  # of hidden tokens: generation sees them all
TOKENS_AT_ONCE = 1024
DAMPING = 2.0  # a direction is halved if plain text varies this many times the average along it
FEATURES_PER_LAYER = 50
KL_SENTENCES, KL_HIDDEN = 12, 0.4
MOST_SEARCHES, TOLERANCE, LONGEST_STRIDE = 8, 0.05, 4.0

States = Mapping[int, Tensor]  # by layer, [N, d]


class Noised(NamedTuple):
    run: Pass
    own: Tensor  # [B, L]: the texts' tokens, without framing, padding or position 0
    hidden: Tensor  # [B, L]


def difference(
    engine: EngineProtocol,
    pole: str,
    wanted: list[str],
    others: list[str],
    saes: dict[int, SAE] | None,
) -> Pack:
    """With no `others`, neutral sentences stand in."""
    pack = _unscaled(engine, pole, wanted, others, saes)
    kl_at, factor = kl_meter(engine, pack), 3 / len(pack.layers)
    for _ in range(MOST_SEARCHES):
        ratio = engine.recipe.learned_kl / max(kl_at(factor), 1e-12)
        if abs(math.log(ratio)) < TOLERANCE:
            break
        # KL grows with the square of a small edit, and somewhat faster after that.
        factor *= min(max(ratio**0.42, 1 / LONGEST_STRIDE), LONGEST_STRIDE)
    return scaled(pack, factor)


def eraser(engine: EngineProtocol, pole: str, wanted: list[str], others: list[str]) -> Pack:
    """At each layer it moves the states, along the difference of the means, to the others' mean."""
    sides = tokenized(engine, wanted), tokenized(engine, others) or neutral(engine)
    with progress("Reading", sum(map(len, sides)), "sentences") as advance:
        own, rest = (_moments(_states(engine, rows, _layers(engine), advance)) for rows in sides)
    vectors = {n: own[n][0] - rest[n][0] for n in own}
    return Pack.from_vectors({pole: vectors}, erase=True, mean={n: rest[n][0] for n in own})


def _layers(engine: EngineProtocol) -> list[int]:
    first, last = (int(share * engine.model.spec.depth) for share in engine.recipe.learned_depths)
    return list(range(first, last + 1))


def scaled(pack: Pack, factor: float) -> Pack:
    attributes = {
        name: replace(attribute, delta={n: factor * delta for n, delta in attribute.delta.items()})
        for name, attribute in pack.attributes.items()
    }
    return replace(pack, attributes=attributes)


def _unscaled(
    engine: EngineProtocol,
    pole: str,
    wanted: list[str],
    others: list[str],
    saes: dict[int, SAE] | None,
) -> Pack:
    model, parts = (
        engine.model,
        [neutral(engine), tokenized(engine, wanted), tokenized(engine, others)],
    )
    layers = list(saes or _layers(engine))
    with progress("Reading", sum(map(len, parts)), "sentences") as advance:
        plain = list(_states(engine, parts[0], layers, advance))
        examples = _states(engine, parts[1], layers, advance)
        against = _states(engine, parts[2], layers, advance) if others else plain
        if not saes:
            return Pack.from_vectors({pole: directions(examples, against, plain)})
        placed = {n: sae.to(model.device) for n, sae in saes.items()}
        return Pack.from_features(saes, {pole: features(examples, against, placed)})


def _states(
    engine: EngineProtocol,
    rows: Sequence[Tensor],
    layers: Sequence[int],
    advance: Callable[[int], None],
) -> Iterator[States]:
    """Of the texts' own tokens, hidden or not, but for attention sinks."""
    rates, shown = RATES[:1] if engine.model.spec.noise == "none" else RATES, 0
    for run, own, _ in noised(engine, rows, rates):
        states = {n: x[own].float() for n, x in engine.model.states(run, layers).items()}
        if not all(x.isfinite().all() for x in states.values()):
            raise NumericError(f"The model's states are not finite in {engine.model.dtype}.")
        kept = ordinary_tokens(states.values())
        advance((shown + len(own)) // len(rates) - shown // len(rates))
        shown += len(own)
        yield {n: x[kept] for n, x in states.items()}


def directions(
    examples: Iterable[States], against: Iterable[States], plain: list[States]
) -> dict[int, Tensor]:
    """The difference of the means, damped along the directions in which `plain` text varies most.

    A few sentences differ from any others along those by chance. Left in, they make text loop.
    """
    first, second = _moments(examples), _moments(against)
    return {
        n: damped(first[n][0] - second[n][0], double(torch.cat([states[n] for states in plain])))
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
            x = double(values)
            own = torch.stack([torch.full_like(x[0], len(x)), x.sum(0), x.square().sum(0)])
            sums[n] = own + sums.get(n, 0)
    return {n: (a / count, b / count - (a / count) ** 2) for n, (count, a, b) in sums.items()}


def kl_meter(engine: EngineProtocol, pack: Pack) -> Callable[[float], float]:
    """The mean KL of the steered predictions from the plain ones, by strength."""
    model, steering = engine.model, Steering(pack).to(engine.model.device)
    batches = list(noised(engine, neutral(engine)[:KL_SENTENCES], [KL_HIDDEN]))

    def edit(x: Tensor, layer: int, tokens: Tokens) -> None:
        steering(x, layer)

    def log_probabilities(strength: float) -> Tensor:
        steering.update({pack.poles[0]: strength})
        features = [
            model(run._replace(taps=[edit]))[hidden.roll(-model.spec.shift, 1)]
            for run, _, hidden in batches
        ]
        logits = model.head(torch.cat(features)).float()
        logits[:, list(model.spec.barred_ids)] = -1e9
        return logits.log_softmax(1)

    plain = log_probabilities(0)

    def kl_at(strength: float) -> float:
        steered = log_probabilities(strength)
        # An edit that overflows is far too strong.
        return float((steered.exp() * (steered - plain)).sum(1).mean().nan_to_num(1e9))

    return kl_at


def tokenized(engine: EngineProtocol, texts: Sequence[str]) -> list[Tensor]:
    codec, limit, rows = engine.codec, engine.model.spec.max_length, []
    for text in texts:
        ids = rendered_ids(codec, text) or codec.encode(text, chat=False, gaps=False).ids
        ids = ids + codec.closing
        if len(ids) > limit:
            raise InputError(
                f"{text!r:.40}… has {len(ids):,} tokens, past the model's limit of {limit:,}. "
                "Put each sentence on a line of its own."
            )
        if len(ids) - len(codec.closing) < 2:  # position 0 is not read
            ids = codec.plain_ids("\n")[:1] + ids
        rows.append(torch.tensor(ids, device="cpu"))
    return rows


def neutral(engine: EngineProtocol) -> list[Tensor]:
    limit = engine.model.spec.max_length
    return [torch.tensor(engine.codec.framed(text, limit), device="cpu") for text in NEUTRAL]


def noised(
    engine: EngineProtocol, rows: Sequence[Tensor], rates: Sequence[float]
) -> Iterator[Noised]:
    """Every row at every rate of hiding, in batches. The noise is the same in every call."""
    model, spec, generator = engine.model, engine.model.spec, torch.Generator().manual_seed(0)
    device = model.device
    every = [(row, rate) for rate in rates for row in rows]
    for chosen in like_lengths([len(row) for row, _ in every], TOKENS_AT_ONCE):
        ids = pad_sequence([every[i][0] for i in chosen], True, spec.pad_id)
        lengths = ids.new_tensor([len(every[i][0]) for i in chosen])[:, None]
        rate = torch.tensor([every[i][1] for i in chosen], dtype=torch.float32, device="cpu")
        position = torch.arange(ids.shape[1], device="cpu")
        # Position 0 opens the text or, in a model with no such token, is an attention sink.
        own = (position > 0) & (position < lengths - len(engine.codec.closing))
        hidden = own & (torch.rand(ids.shape, generator=generator, device="cpu") < rate[:, None])
        seen, real = spec.noised(ids, hidden, generator), position < lengths
        run = model.whole(seen.to(device), real.to(device), noise_level(rate).to(device))
        yield Noised(run, own.to(device), hidden.to(device))
