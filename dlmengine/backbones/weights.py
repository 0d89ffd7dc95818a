"""Where a backbone's constructor gets its tensors: a checkpoint, random numbers, or nowhere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dlmengine.errors import LoadError
from dlmengine.layers.attention import Attention
from dlmengine.layers.experts import Experts, GroupedLinear
from dlmengine.layers.linear import Embedding, Linear, onednn_serves
from dlmengine.layers.mlp import GatedMLP
from dlmengine.layers.packed import FLOATS, FORMATS, PANEL, Arena, Packed, interleaved, packed_bytes
from dlmengine.layers.product import SERVES_FLOATS, Gelu


class Weights:
    """With a `format`, every linear map and embedding is rounded to it as it is made."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        tuned: bool = True,
        format: str | None = None,
    ) -> None:
        self.device, self.dtype, self.tuned = device, dtype, tuned
        self.arena = Arena() if device.type == "cpu" else None
        self.uses_kernel = tuned and device.type == "cpu"
        packs_floats = self.uses_kernel and dtype == torch.float32 and SERVES_FLOATS
        self.bits = FORMATS[format] if format else FLOATS if packs_floats else None
        is_onednn = tuned and onednn_serves(torch.empty(0, device=device, dtype=dtype))
        self.repacks = is_onednn or self.bits is not None

    def take(self, name: str, *shape: int) -> Tensor:
        raise NotImplementedError

    def exact(self, name: str, *shape: int) -> Tensor:
        """As `take`, but in float32 whatever the dtype."""
        return self.take(name, *shape).float()

    def borrow(self, name: str, *shape: int) -> Tensor:
        """For a matrix about to be repacked or merged: a passing copy would fragment the heap.

        One that will be packed may come in any dtype, and on any device.
        """
        return self.take(name, *shape)

    def linear(
        self, name: str, inputs: int, outputs: int, bias: bool = True, gelu: Gelu = None
    ) -> Linear:
        weight = (self.borrow if self.repacks else self.take)(f"{name}.weight", outputs, inputs)
        return self.linear_of([weight], self.take(f"{name}.bias", outputs) if bias else None, gelu)

    def embedding(self, name: str, vocabulary: int, width: int) -> Embedding:
        if self.bits is None:
            return Embedding(self.take(name, vocabulary, width), self.device, self.dtype)
        table = self._packed([self.borrow(name, vocabulary, width)])
        return Embedding(table, self.device, self.dtype)

    def head(self, name: str, width: int, vocabulary: int, bias: bool) -> Linear:
        return self.linear(name, width, vocabulary, bias)

    def tied_head(self, embedding: Embedding, bias: Tensor | None) -> Linear:
        return Linear(embedding.table, bias, self.tuned, shared=True)

    def linear_of(self, parts: Sequence[Tensor], bias: Tensor | None, gelu: Gelu = None) -> Linear:
        """Every map with weights of its own is made here, from its rows in one or more parts."""
        if self.bits is not None:
            return Linear(self._packed(parts), bias, self.tuned, gelu)
        return Linear(torch.cat(list(parts)) if parts[1:] else parts[0], bias, self.tuned, gelu)

    def gated_mlp(self, gate: Tensor, up: Tensor, down: Tensor, gelu: Gelu = None) -> GatedMLP:
        """From borrowed matrices. The gate takes SiLU unless there is a `gelu`."""
        if self.bits and self.uses_kernel:
            both = replace(self._packed(interleaved(gate, up)), gated=len(gate))
            gated = Linear(both, None, True, gelu)
            return GatedMLP(gated, None, self.merged([down], None))
        first, second, third = (self.merged([matrix], None) for matrix in (gate, up, down))
        return GatedMLP(first, second, third, gelu)

    def experts(self, mlps: Sequence[Sequence[Tensor]], gelu: Gelu = None) -> Experts:
        """From each one's arguments of `gated_mlp`."""
        count, (width, wide) = len(mlps), mlps[0][2].shape
        gated, down = self._stacked_experts(mlps)
        return Experts(
            GroupedLinear(gated, count, wide, self.tuned, gelu, gated=True),
            GroupedLinear(down, count, width, self.tuned, None, gated=False),
        )

    def borrow_all(
        self, outputs: Mapping[str, int], inputs: int, bias: bool
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        """The weights and biases of maps that read one input, given their names and widths."""
        weights = [self.borrow(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = [self.take(f"{name}.bias", n) for name, n in outputs.items()] if bias else None
        return weights, biases

    def merged(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None) -> Linear:
        """Several maps as one product."""
        # Where nothing is repacked, a borrowed matrix must not outlive the loading.
        parts = weights if self.repacks else [torch.cat(list(weights))]
        return self.linear_of(parts, torch.cat(list(biases)) if biases else None)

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

    def _stacked_experts(self, mlps: Sequence[Sequence[Tensor]]) -> list[Tensor | Packed]:
        first = mlps[0][2]
        filler = first.new_zeros(-len(first) % PANEL, first.shape[1])
        gated = [part for gate, up, _ in mlps for part in interleaved(gate, up)]
        downs = [part for *_, down in mlps for part in (down, filler)]
        return [self._packed(parts) if self.bits else torch.cat(parts) for parts in (gated, downs)]

    def _packed(self, parts: Sequence[Tensor]) -> Packed:
        assert self.bits is not None
        return Packed.of(parts, self.bits, self.arena).to(self.device)


class Manifest(Weights):
    """A dry run with meta tensors, which notes the name and shape of all that is asked for.

    Arithmetic on those makes torch import its compiler, which takes seconds. So they are only cut
    into views, and the little that a constructor computes by itself is on the CPU.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, tuned=False)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.matrices: list[tuple[int, int]] = []  # those that a format would round

    def take(self, name: str, *shape: int) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device="meta")

    def embedding(self, name: str, vocabulary: int, width: int) -> Embedding:
        self.matrices.append((vocabulary, width))
        table = self.take(name, vocabulary, width)
        return Embedding(table, table.device, self.dtype)

    def linear_of(self, parts: Sequence[Tensor], bias: Tensor | None, gelu: Gelu = None) -> Linear:
        self.matrices.append((sum(map(len, parts)), parts[0].shape[1]))
        return Linear(torch.empty(self.matrices[-1], device="meta"), None, False, gelu)

    def merged(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None) -> Linear:
        return self.linear_of(weights, None)

    def gated_mlp(self, gate: Tensor, up: Tensor, down: Tensor, gelu: Gelu = None) -> GatedMLP:
        mlp = super().gated_mlp(gate, up, down, gelu)
        self.matrices[-3:-1] = [(len(gate) + len(up), gate.shape[1])]  # they share their panels
        return mlp

    def _stacked_experts(self, mlps: Sequence[Sequence[Tensor]]) -> list[Tensor | Packed]:
        width, wide = mlps[0][2].shape
        self.matrices += [(2 * wide, width), (width, wide)] * len(mlps)
        return [torch.empty(len(mlps), 1, device="meta")] * 2

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def bytes(self, dtype: torch.dtype, format: str | None = None) -> int:
        if format is None:
            return self.parameters * dtype.itemsize
        floats = self.parameters - sum(map(math.prod, self.matrices))
        rounded = sum(packed_bytes(*shape, FORMATS[format]) for shape in self.matrices)
        return floats * dtype.itemsize + rounded


class RandomWeights(Weights):
    """Scaled so that states stay near unit size, as denormals or NaN would distort a timing."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        tuned: bool,
        seed: int,
        format: str | None = None,
    ) -> None:
        super().__init__(device, dtype, tuned, format)
        self.generator = torch.Generator(device).manual_seed(seed)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        if len(shape) == 1 and name.endswith("weight"):
            return tensor.fill_(1)
        bound = math.sqrt(3 / shape[1]) if len(shape) == 2 else 0.02
        return tensor.uniform_(-bound, bound, generator=self.generator)
