"""From a config to a backbone: check every tensor and the memory, then load."""

import hashlib
import logging
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones.base import Backbone
from dlmengine.backbones.families import build
from dlmengine.backbones.weights import Manifest, RandomWeights, Weights
from dlmengine.errors import LoadError, unknown
from dlmengine.io.hashing import digest
from dlmengine.layers.linear import Embedding
from dlmengine.layers.packed import FORMATS
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.device import free_memory
from dlmengine.steering.records import ModelIdentity, sample_embedding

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
            "%s has only %s parameters, and int4 changes a small model's predictions a great "
            "deal. Prefer int8, which is about as fast.",
            checkpoint.id,
            f"{manifest.parameters:,}",
        )
    weights = StoredWeights(checkpoint, device, dtype, tuned, format)
    return build(checkpoint.config, weights), weights.identity()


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


class StoredWeights(Weights):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        tuned: bool,
        format: str | None = None,
    ) -> None:
        super().__init__(device, dtype, tuned, format)
        self.checkpoint = checkpoint
        self.samples: dict[str, list[float]] = {}
        self.columns: dict[str, str] = {}
        self.embedding_sample: tuple[float, ...] | None = None

    def take(self, name: str, *shape: int) -> Tensor:
        # A copy, so that the file's pages are let go at once.
        return self._mapped(name).to(self.device, self.dtype, copy=True).contiguous()

    def exact(self, name: str, *shape: int) -> Tensor:
        return self._mapped(name).to(self.device, torch.float32, copy=True).contiguous()

    def borrow(self, name: str, *shape: int) -> Tensor:
        mapped = self._mapped(name)
        return mapped if self.bits else mapped.to(self.device, self.dtype).contiguous()

    def embedding(self, name: str, vocabulary: int, width: int) -> Embedding:
        self.embedding_sample = sample_embedding(self.checkpoint.read(name))
        return super().embedding(name, vocabulary, width)

    def _mapped(self, name: str) -> Tensor:
        mapped = self.checkpoint.read(name)
        self.samples[name] = mapped.flatten()[:32].bfloat16().tolist()
        self.columns[name] = digest(mapped[..., :1].bfloat16().view(torch.int16))
        return mapped

    def identity(self) -> ModelIdentity:
        """Packs store both fingerprints, so neither may change."""
        return ModelIdentity(
            id=self.checkpoint.id,
            revision=self.checkpoint.revision,
            fingerprint=hashlib.sha256(repr(sorted(self.samples.items())).encode()).hexdigest()[
                :16
            ],
            row_fingerprint=digest(self.columns),
            embedding_sample=self.embedding_sample,
        )
