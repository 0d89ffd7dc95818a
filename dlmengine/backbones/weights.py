"""Where a backbone's constructor gets its tensors: a checkpoint, random numbers, or nowhere."""

import hashlib
import math
from typing import Literal

import torch
from torch import Tensor

from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.backbones.layers import Attention
from dlmengine.layers.linear import Linear, onednn_serves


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
        return Linear(
            weight, self.take(f"{name}.bias", outputs) if bias else None, self.tuned, gelu
        )

    def attention(
        self, outputs: dict[str, int], inputs: int, bias: bool, heads: int, is_last: bool
    ) -> Attention:
        """`outputs` has the names and widths of the query, key and value maps."""
        weights = [self.borrow(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = [self.take(f"{name}.bias", n) for name, n in outputs.items()] if bias else None
        return Attention(weights, biases, heads, is_last, self.tuned)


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
