"""What the running rows keep on the device: their rows of the α table, and their cache."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.errors import InputError
from dlmengine.layers.cache import KVCache
from dlmengine.layers.passes import Tokens, take
from dlmengine.loading.device import free_memory
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.prefixes import PrefixCache
from dlmengine.runtime.rows import Row
from dlmengine.steering.resident import ResidentPack
from dlmengine.steering.schedule import alpha_table

UNSTEERED = -1  # the op leaves alone a row that is not in the table
SPARE_SLOT = 0  # takes the keys of the tokens that only fill out a graph's shape


class Slot(NamedTuple):
    number: int
    ticks: int  # in its row of the α table: 0 if unsteered, and 1 if α never changes
    cache_slots: np.ndarray  # [lanes, length], in the cache
    alpha: np.ndarray | None = None  # its row of the table, on the host


class Slots:
    """Its tensors are made when a row first needs them, and kept. `version` counts those times,
    since a captured graph holds their addresses."""

    def __init__(self, model: Backbone, resident: ResidentPack | None) -> None:
        self.model, self.resident, self.version = model, resident, 0
        self.alpha: Tensor | None = None  # [slots, ticks, layers, attributes]
        self.cache: KVCache | None = None
        self.reset(0, 0)

    def reset(self, rows: int, tokens: int) -> None:
        """Empty it, with space for so many rows and tokens."""
        self.rows, self.tokens = rows, tokens
        self._numbers, self._free_slots = list(range(rows))[::-1], np.arange(1, tokens + 1)
        self._prefixes = PrefixCache()

    def reserve(self, row: Row) -> None:
        """Allocate all that `acquire` will need for it."""
        if row.policy.uses_cache:
            self.reserve_cache()
        if ticks := _ticks(row):
            self.reserve_alpha(self.rows, ticks)

    def acquire(self, row: Row) -> Slot:
        ticks, table = _ticks(row), None
        if ticks:
            assert self.resident is not None
            table = alpha_table(self.resident.pack, [row.task.specs], [ticks])[0]
            self.reserve_alpha(self.rows, ticks)[self._numbers[-1], :ticks] = torch.from_numpy(
                table
            )
        # Every row has cache slots, as all the rows of a pass go through the cache if one does.
        cache_slots, self._free_slots = self._free_slots[: row.size], self._free_slots[row.size :]
        return Slot(self._numbers.pop(), ticks, cache_slots.reshape(row.lanes, -1), table)

    def release(self, slot: Slot) -> None:
        self._numbers.append(slot.number)
        self._free_slots = np.concatenate([slot.cache_slots.ravel(), self._free_slots])

    def sharing(
        self, lanes: list[Lane], rows: Mapping[Any, Slot], is_on: bool
    ) -> AbstractContextManager[list[Lane]]:
        """Around a pass of `rows`: their lanes, less the prefixes that the cache has already."""
        if self.cache is None or self.model.spec.block is None:
            return nullcontext(lanes)
        alphas: list[bytes | None] = []
        owners = [(row, slot) for row, slot in rows.items() for _ in range(row.lanes)]
        for lane, (row, slot) in zip(lanes, owners, strict=True):
            alpha = row.task.cache_salt.encode() + b"\xff"  # which no UTF-8 holds
            if slot.alpha is not None and lane.row != UNSTEERED:
                alpha += slot.alpha[lane.step].tobytes()
            alphas.append(alpha if is_on and row.policy.uses_cache else None)
        return self._prefixes.shared(lanes, alphas, self.cache)

    def edit(self, row: Tensor, step: Tensor, x: Tensor, layer: int, tokens: Tokens) -> None:
        """With its first two arguments given, the tap that steers."""
        assert self.resident is not None and self.alpha is not None
        if (steered := self.resident.layers.get(layer)) is None:
            return
        mask, packing = tokens.steered, tokens.packing
        if packing is None:
            steered.edit(x, self.alpha, row, step, mask)
        elif x.is_cpu or not steered.is_fused:
            # Each token as a row of its own. Only the CUDA kernel needs long rows to be fast.
            lane = packing.places[0] // packing.sources.shape[1]
            mask = None if mask is None else take(mask.flatten(), packing.places.T)
            steered.edit(x.transpose(0, 1), self.alpha, take(row, lane), take(step, lane), mask)
        else:
            lanes = tokens.spread(x)
            steered.edit(lanes, self.alpha, row, step, mask)
            x.copy_(tokens.pack(lanes))

    @torch.inference_mode()
    def reserve_alpha(self, rows: int, ticks: int) -> Tensor:
        assert self.resident is not None
        old, pack = self.alpha, self.resident.pack
        had = (0, 0) if old is None else old.shape[:2]
        if old is not None and rows <= had[0] and ticks <= had[1]:
            return old
        shape = max(rows, had[0]), max(1 << (ticks - 1).bit_length(), had[1])
        shape_of_one = len(pack.layers), len(pack.attributes)
        alpha = torch.zeros(shape + shape_of_one, dtype=torch.float32, device=self.model.device)
        if old is not None:
            alpha[: had[0], : had[1]] = old
        self.alpha, self.version = alpha, self.version + 1
        return alpha

    @torch.inference_mode()
    def reserve_cache(self) -> None:
        if self.cache is not None and self.cache.slots > self.tokens:
            return
        model, self.cache = self.model, None
        needed, free = self.tokens * cache_bytes_per_token(model), free_memory(model.device)
        if needed > free:
            raise InputError(
                f"A cache for {self.tokens:,} tokens needs {needed / 1e9:.1f} GB, but "
                f"{model.device} has {free / 1e9:.1f} GB free. Lower the batch size or the length."
            )
        self.cache = KVCache(model.key_shapes, self.tokens + 1, model.device, model.dtype)
        self.version += 1


def _ticks(row: Row) -> int:
    specs = row.task.specs
    return row.policy.ticks if any(len(spec.alpha) > 1 for spec in specs) else min(len(specs), 1)


def cache_bytes_per_token(model: Backbone) -> int:
    return KVCache.bytes_per_token(model.key_shapes, model.dtype)
