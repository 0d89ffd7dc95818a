"""From a config to a backbone: check every tensor and the memory, then load."""

import logging
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import torch

from dlmengine.backbones.base import Backbone
from dlmengine.backbones.families import build
from dlmengine.backbones.weights import Manifest, RandomWeights
from dlmengine.errors import LoadError, unknown
from dlmengine.layers.packed import FORMATS
from dlmengine.loading import cache
from dlmengine.loading.balance import input_gains
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.device import free_memory
from dlmengine.loading.stored import MappedWeights, StaleCacheError, StoredWeights
from dlmengine.steering.records import ModelIdentity

logger = logging.getLogger(__name__)

LEAST_FOR_INT4 = 10**9  # a rule of thumb: docs/models.md has the cost for smaller models


def choose_format(weights: str | None) -> str | None:
    if weights is not None and str(weights) not in FORMATS:
        raise unknown("format of weights", weights, FORMATS)
    return weights


def dry_run(config: dict[str, Any]) -> tuple[Backbone, Manifest]:
    """The backbone on the meta device, and the tensors that it needs."""
    manifest = Manifest()
    return build(config, manifest), manifest


def load_backbone(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    tuned: bool = True,
    format: str | None = None,
) -> tuple[Backbone, ModelIdentity]:
    outline, manifest = dry_run(checkpoint.config)
    check_memory(checkpoint.id, manifest, device, dtype, format)
    check_tensors(checkpoint.id, manifest, checkpoint.shapes, outline.unused_tensors)
    checkpoint.check_ties(outline.ties)
    if format == "int4" and manifest.parameters < LEAST_FOR_INT4:
        logger.warning(
            "%s has only %s parameters, and int4 changes a small model's predictions far more "
            "than int8 does. Prefer int8, which is about as fast.",
            checkpoint.id,
            f"{manifest.parameters:,}",
        )
    weights = partial(StoredWeights, checkpoint, device, tuned=tuned, format=format)
    stored, size = weights(dtype), manifest.bytes(dtype, format)
    # A GPU would have to copy the weights anyway.
    is_packed = stored.uses_kernel and stored.bits is not None
    cached = cache.file_for(checkpoint, format, size) if is_packed else None
    if cached and (found := cached.open()):
        try:
            mapped = MappedWeights(found[0], checkpoint, device, dtype, tuned, format)
            return build(checkpoint.config, mapped), found[1]
        except StaleCacheError:
            logger.warning("%s differs from its source, and is made again.", cached.path)
    if format is not None:
        logger.info("Rounding the weights of %s to %s", checkpoint.id, format)
        stored = weights(dtype, gains=_gains(checkpoint, weights(torch.float32)))
    model, identity = build(checkpoint.config, stored), stored.identity()
    if cached:
        cached.write(stored.packed, identity)
    return model, identity


def _gains(checkpoint: Checkpoint, trial: StoredWeights) -> list[torch.Tensor | None]:
    """From a copy that is rounded without any, since the floats may not fit in memory."""
    return input_gains(build(checkpoint.config, trial), trial.packed)


def random_backbone(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    tuned: bool = True,
    seed: int = 0,
    format: str | None = None,
) -> Backbone:
    check_memory("This model", dry_run(config)[1], device, dtype, format)
    return build(config, RandomWeights(device, dtype, tuned, seed, format))


def check_tensors(
    model: str, manifest: Manifest, stored: Mapping[str, tuple[int, ...]], unused: Container[str]
) -> None:
    faults = [f"{name} is missing" for name in manifest.shapes if name not in stored]
    for name, shape in stored.items():
        if name not in manifest.shapes and name not in unused:
            faults.append(f"{name} is not expected")
        elif manifest.shapes.get(name, shape) != shape:
            faults.append(f"{name} is {list(shape)}, not {list(manifest.shapes[name])}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise LoadError(f"{model} does not match its config: {'; '.join(faults[:5])}{more}.")


def check_memory(
    model: str,
    manifest: Manifest,
    device: torch.device,
    dtype: torch.dtype,
    format: str | None = None,
) -> None:
    needed, free = manifest.bytes(dtype, format), free_memory(device)
    if needed <= free:
        return
    sizes = {"--dtype bfloat16": manifest.bytes(torch.bfloat16)}
    sizes |= {f"--weights {name}": manifest.bytes(dtype, name) for name in FORMATS}
    fitting = [f"{flag} ({size / 1e9:.1f} GB)" for flag, size in sizes.items() if size <= free]
    least = min(sizes.values()) / 1e9
    hint = f"It fits with {' or '.join(fitting)}" if fitting else f"Even int4 needs {least:.1f} GB"
    raise LoadError(
        f"{model} needs {needed / 1e9:.1f} GB in {format or str(dtype).removeprefix('torch.')}, "
        f"but {device} has {free / 1e9:.1f} GB free. {hint}."
    )
