"""The model under test: real or random weights, a pack, and an unpacked copy for baselines."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.backbones.families import parsed
from dlmengine.bench.hooks import random_pack
from dlmengine.engine import Engine, random_engine
from dlmengine.errors import InputError, NumericError, unknown
from dlmengine.hosted import Hosted
from dlmengine.io.files import reading
from dlmengine.layers.linear import Linear, onednn_serves
from dlmengine.limits import whole_number
from dlmengine.loading.backbone import load_backbone, random_backbone
from dlmengine.loading.device import choose_device, choose_dtype
from dlmengine.loading.opening import open_checkpoint
from dlmengine.loading.recipe import Recipe, load_recipe, locate, recipe_names
from dlmengine.steering import Pack

IN_TRANSFORMERS = {
    **dict.fromkeys(("roberta", "modernbert", "modernbert-chat"), "AutoModelForMaskedLM"),
    "causal": "AutoModelForCausalLM",
}
DEPTH_KEYS = ("num_hidden_layers", "n_layers", "n_blocks")


@dataclass(frozen=True)
class Setup:
    engine: Engine
    pack: Pack
    label: str  # says so if the weights are random or the model is cut down
    has_random_pack: bool
    load_unpacked: Callable[[], Backbone]
    folder: Path | None = None  # of the checkpoint, if transformers can load it

    @property
    def hook_kinds(self) -> list[str]:
        """Those that can stand in for this pack, the one that equals it first."""
        pack = self.pack
        vector = [] if any(a.holds for a in pack.attributes.values()) else ["vector"]
        is_plain = all(layer.normalization == "none" for layer in pack.layers.values())
        return (
            ["columns", "dictionary", *vector]
            if pack.gate == "relu" and is_plain
            else vector * is_plain
        )

    @cached_property
    def in_transformers(self) -> Engine:
        """Our sampler on transformers' forward pass, in floats."""
        import transformers

        engine, spec = self.engine, self.engine.model.spec
        kind = getattr(transformers, IN_TRANSFORMERS[spec.family])
        with reading(f"{self.label} with transformers"):
            model = kind.from_pretrained(self.folder, dtype=engine.dtype, trust_remote_code=False)
        hosted = Hosted(model.to(engine.device).requires_grad_(False), spec)
        return Engine(hosted, engine.identity, engine.tokenizer, chat=engine.sampling.chat)

    @property
    def steer(self) -> list[str]:
        """Up to three attributes, at their recommended strengths."""
        return [attribute.poles[0].name for attribute in self.pack.attributes.values()][:3]

    @cached_property
    def unpacked(self) -> Engine:
        """The same weights on `F.linear`. If quantised, or without oneDNN, there is one copy."""
        engine = self.engine
        is_onednn = onednn_serves(torch.empty(0, device=engine.device, dtype=engine.dtype))
        if not is_onednn or "weights" in engine.loading:
            return engine
        other = Engine(self.load_unpacked(), engine.identity, engine.tokenizer)
        ours, theirs = (e.logits(half_masked(engine.model)).float() for e in (engine, other))
        if not (ours - theirs).norm() <= max(1e-4, 8 * torch.finfo(other.dtype).eps) * ours.norm():
            raise NumericError("The baseline's copy of the model gives other logits than ours.")
        return other


def load_setup(
    model: str | None = None,
    pack: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    *,
    revision: str | None = None,
    graphs: bool = False,
    random_weights: bool = False,
    depth: int | None = None,
    **options: Any,
) -> Setup:
    """`options` are any others of `Engine.load`."""
    if depth is not None and not random_weights:
        raise InputError("A reduced depth needs --random-weights.")
    if revision is not None and random_weights:
        raise InputError("Random weights have no revision.")
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    if graphs and place.type != "cuda":
        raise InputError(f"CUDA graphs need a CUDA device, not {place}.")
    given = None if pack is None else Pack.load(pack)
    overrides = [options.get(name) for name in ("recipe", "mask_id", "block_size", "base")]

    folder = None
    if random_weights:
        config, label = _random_config(model, depth, *overrides)
        engine = random_engine(config, place, precision, graphs, options.get("weights"))
        engine.pack = engine.checked_pack(given and given.for_any_model())
        offset = log_mean_score(engine) if engine.model.spec.family == "sedd" else 0
        _shift_logits(engine.model, offset)

        def load_unpacked() -> Backbone:
            return _shift_logits(random_backbone(config, place, precision, tuned=False), offset)

    else:
        engine = Engine.load(
            model, given, place, precision, revision=revision, graphs=graphs, **options
        )
        label = engine.identity.id
        checkpoint = open_checkpoint(model, engine.identity.revision, *overrides)[0]
        if engine.model.spec.family in IN_TRANSFORMERS and checkpoint.base is checkpoint:
            folder = checkpoint.folder

        def load_unpacked() -> Backbone:
            return load_backbone(checkpoint, place, precision, tuned=False)[0]

    spec = engine.model.spec
    chosen = engine.pack or random_pack(spec.width, steered_layers(engine.recipe, spec.depth))
    return Setup(engine, chosen, label, engine.pack is None, load_unpacked, folder)


def steered_layers(recipe: Recipe, depth: int) -> list[int]:
    """The recipe's; or at another depth the same share of the blocks, and at least one."""
    layers, full = recipe.fit["layers"], recipe.spec.depth
    if depth == full:
        return list(layers)
    count = max(1, round(len(layers) * depth / full))
    return [(i + 1) * (depth - 1) // (count + 1) for i in range(count)]


def half_masked(model: Backbone) -> Tensor:
    """A short input [1, L] of arbitrary tokens."""
    spec = model.spec
    ids = torch.arange(min(16, spec.max_length), device=model.device) * 7919 % spec.vocabulary
    return spec.noised(ids, ids.new_ones(len(ids)).cumsum(0) % 2 == 0, torch.Generator())[None]


def log_mean_score(engine: Engine) -> float:
    """SEDD reveals at dt/t times the mean of exp(logit), which training brings near 1.

    Random weights give about 1.6. Masks would then run out early, and only our sampler would gain.
    """
    logits = engine.logits(half_masked(engine.model))[0, 1::2, :-1].float().flatten()
    return float(logits.logsumexp(0)) - math.log(len(logits))


def _shift_logits(model: Backbone, offset: float) -> Backbone:
    if offset:
        assert isinstance(model.head, Linear) and model.head.bias is not None
        model.head.bias.sub_(offset)
    return model


def _random_config(
    model: str | None, depth: int | None, *overrides: Any
) -> tuple[dict[str, Any], str]:
    """The config for random weights, and its label."""
    source = str(locate(model))
    recipes = {each.model: each for each in map(load_recipe, recipe_names())}
    if Path(source).expanduser().is_dir():
        checkpoint = open_checkpoint(source, None, *overrides)[0]
        name, config = checkpoint.id, checkpoint.config
    elif source in recipes:
        if any(each is not None for each in overrides):
            raise InputError("With random weights, name the recipe as the model.")
        name, config = recipes[source].name, copy.deepcopy(recipes[source].config)
    else:
        raise unknown("model for random weights", model, recipe_names())

    full = parsed(config).spec().depth
    if depth is None or whole_number("depth", depth, 1, full) == full:
        return config, f"{name} with random weights"
    sizes = config.get("text_config") or config.get("model") or config  # Gemma and SEDD nest them
    sizes.update({key: depth for key in DEPTH_KEYS if key in sizes})
    return config, f"{name} with random weights, cut to {depth} of {full} blocks"
