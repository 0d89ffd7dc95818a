"""A checkpoint as a backbone's source of weights."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones.weights import Weights
from dlmengine.io.hashing import digest
from dlmengine.layers.linear import Embedding
from dlmengine.layers.packed import PANEL, Arena, Packed
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.steering.records import ModelIdentity, sample_embedding


class StoredWeights(Weights):
    """`gains` has those of each packed matrix's inputs, in the order that they are made."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        tuned: bool,
        format: str | None = None,
        gains: Iterable[Tensor | None] = (),
    ) -> None:
        super().__init__(device, dtype, tuned, format)
        self.checkpoint, self._gains = checkpoint, iter(gains)
        self.samples: dict[str, list[float]] = {}
        self.columns: dict[str, str] = {}
        self.embedding_sample: tuple[float, ...] | None = None
        self.packed: list[Packed] = []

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

    def _packed(self, parts: Sequence[Tensor]) -> Packed:
        assert self.bits is not None
        packed = Packed.of(parts, self.bits, self.arena, next(self._gains, None))
        self.packed.append(packed.to(self.device))
        return self.packed[-1]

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


class StaleCacheError(Exception):
    pass


class MappedWeights(StoredWeights):
    """Its matrices are already packed, in `arena`. Of each, only the first panel is read from the
    checkpoint, and packed again as a check."""

    def __init__(self, arena: Arena, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.arena = arena

    def _mapped(self, name: str) -> Tensor:
        return self.checkpoint.read(name)

    def _packed(self, parts: Sequence[Tensor]) -> Packed:
        assert self.bits is not None
        kept = Packed.empty(sum(map(len, parts)), parts[0].shape[1], self.bits, self.arena)
        first = torch.cat([part[:PANEL] for part in parts[:PANEL]])[:PANEL]
        again = Packed.of([first], self.bits, gains=kept.gains)
        if not all(map(torch.equal, again.tensors, kept.part(0, len(first)).tensors)):
            raise StaleCacheError
        return kept
