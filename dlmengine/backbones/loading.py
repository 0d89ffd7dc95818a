"""From a config to a backbone: check every tensor and the memory, then load."""

from collections.abc import Collection, Mapping
from typing import Any

import psutil
import torch

from dlmengine.backbones.base import Backbone
from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.backbones.families import builder_for
from dlmengine.backbones.weights import Manifest, RandomWeights, StoredWeights
from dlmengine.errors import LoadError


def dry_run(config: dict[str, Any]) -> tuple[Backbone, Manifest]:
    """The backbone on the meta device, and the tensors that it needs."""
    manifest = Manifest()
    return builder_for(config)(config, manifest), manifest


def load_backbone(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, tuned: bool = True
) -> tuple[Backbone, str]:
    """Return the backbone and its weights' fingerprint."""
    outline, manifest = dry_run(checkpoint.config)
    check_memory(checkpoint.id, manifest, device, dtype)
    stored = {name: shape for name, (_, shape) in checkpoint.contents.items()}
    check_tensors(checkpoint.id, manifest, stored, outline.unused_tensors)
    weights = StoredWeights(checkpoint, device, dtype, tuned)
    return builder_for(checkpoint.config)(checkpoint.config, weights), weights.fingerprint()


def random_backbone(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    tuned: bool = True,
    seed: int = 0,
) -> Backbone:
    check_memory("This model", dry_run(config)[1], device, dtype)
    return builder_for(config)(config, RandomWeights(device, dtype, tuned, seed))


def check_tensors(
    model: str, manifest: Manifest, stored: Mapping[str, tuple[int, ...]], unused: Collection[str]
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


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def check_memory(model: str, manifest: Manifest, device: torch.device, dtype: torch.dtype) -> None:
    needed, free = manifest.parameters * dtype.itemsize, free_memory(device)
    if needed > free:
        hint = " In bfloat16 it needs half." if dtype == torch.float32 else ""
        raise LoadError(
            f"{model} needs {needed / 1e9:.1f} GB in {str(dtype).removeprefix('torch.')}, "
            f"but {device} has {free / 1e9:.1f} GB free.{hint}"
        )
