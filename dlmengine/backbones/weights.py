"""Where a backbone's constructor gets its tensors: a checkpoint, random numbers, or nowhere."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.errors import LoadError
from dlmengine.layers.attention import Attention
from dlmengine.layers.linear import Embedding, Linear, onednn_serves


class Weights:
    def __init__(self, device: torch.device, dtype: torch.dtype, tuned: bool = True) -> None:
        self.device, self.dtype, self.tuned = device, dtype, tuned
        self.repacks = tuned and onednn_serves(torch.empty(0, device=device, dtype=dtype))

    def take(self, name: str, *shape: int) -> Tensor:
        raise NotImplementedError

    def borrow(self, name: str, *shape: int) -> Tensor:
        """For a tensor about to be repacked or merged: a passing copy would fragment the heap."""
        return self.take(name, *shape)

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = True,
        gelu: Literal["none", "tanh"] | None = None,
    ) -> Linear:
        weight = (self.borrow if self.repacks else self.take)(f"{name}.weight", outputs, inputs)
        return self.linear_of(weight, self.take(f"{name}.bias", outputs) if bias else None, gelu)

    def embedding(self, name: str, vocabulary: int, width: int) -> Embedding:
        return Embedding(self.take(name, vocabulary, width))

    def head(self, name: str, width: int, vocabulary: int, bias: bool) -> Linear:
        return self.linear(name, width, vocabulary, bias)

    def tied_head(self, embedding: Embedding, bias: Tensor | None) -> Linear:
        return self.linear_of(embedding.table, bias, shared=True)

    def linear_of(
        self,
        weight: Tensor,
        bias: Tensor | None,
        gelu: Literal["none", "tanh"] | None = None,
        shared: bool = False,
    ) -> Linear:
        """Every linear map of every backbone is made here."""
        return Linear(weight, bias, self.tuned, gelu, shared)

    def borrow_all(
        self, outputs: Mapping[str, int], inputs: int, bias: bool
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        """The weights and biases of maps that read one input, given their names and widths."""
        weights = [self.borrow(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = [self.take(f"{name}.bias", n) for name, n in outputs.items()] if bias else None
        return weights, biases

    def merged(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None) -> Linear:
        """Several maps as one product."""
        return self.linear_of(torch.cat(list(weights)), torch.cat(list(biases)) if biases else None)

    def attention(
        self,
        qkv: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        heads: int,
        layer: int,
        is_last: bool,
    ) -> Attention:
        if len(qkv[0]) % heads:
            raise LoadError(f"config.json: {heads} heads do not divide {len(qkv[0])} channels.")
        size, first = len(qkv[0]) // heads, int(is_last)
        query = self.merged(qkv[:1], biases and biases[:1]) if is_last else None
        project = self.merged(qkv[first:], biases and biases[first:])
        return Attention(project, query, heads, len(qkv[1]) // size, size, layer)


class Manifest(Weights):
    """A dry run on the meta device, which notes the name and shape of all that is asked for."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"), torch.float32)
        self.shapes: dict[str, tuple[int, ...]] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device="meta")

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


class StoredWeights(Weights):
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__(device, dtype, tuned)
        self.checkpoint = checkpoint
        self.samples: dict[str, list[float]] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        # A copy, so that the file's pages are let go at once.
        return self._read(name, copy=True)

    def borrow(self, name: str, *shape: int) -> Tensor:
        return self._read(name, copy=False)

    def _read(self, name: str, copy: bool) -> Tensor:
        mapped = self.checkpoint.read(name)
        self.samples[name] = mapped.flatten()[:32].bfloat16().tolist()
        return mapped.to(self.device, self.dtype, copy=copy).contiguous()

    def fingerprint(self) -> str:
        """Names the weights whatever their folder, sharding or dtype. Packs store it: keep it."""
        return hashlib.sha256(repr(sorted(self.samples.items())).encode()).hexdigest()[:16]


class RandomWeights(Weights):
    """Scaled so that states stay near unit size, as denormals or NaN would distort a timing."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tuned: bool, seed: int) -> None:
        super().__init__(device, dtype, tuned)
        self.generator = torch.Generator(device).manual_seed(seed)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        if len(shape) == 1 and name.endswith("weight"):
            return tensor.fill_(1)
        bound = math.sqrt(3 / shape[1]) if len(shape) == 2 else 0.02
        return tensor.uniform_(-bound, bound, generator=self.generator)
