"""Attention, up to but not including the output projection."""

import torch
from torch import Tensor, nn

from dlmengine.layers.backends import attend
from dlmengine.layers.passes import Context, Pass, Tokens, take
from dlmengine.layers.ragged import Layout, ragged_attention
from dlmengine.layers.rotation import rotate
from dlmengine.layers.varlen import has_varlen, varlen_attention
from dlmengine.steering.op import is_fusable

# Under a mask of their own. All at once, a long prompt's mask would outgrow the model.
QUERIES_AT_ONCE = 1024


class Attention(nn.Module):
    """`project` gives Q, K and V in one product. The last block needs few queries, so there it
    gives K and V, and `query` the rest."""

    scale: float | None = None  # of the scores; None is 1 / √size
    window: int | None = None  # how far back from its anchor a query sees, the anchor included

    def __init__(
        self,
        project: nn.Module,
        query: nn.Module | None,
        heads: int,
        key_heads: int,
        size: int,
        layer: int,
    ) -> None:
        super().__init__()
        self.project, self.query = project, query
        self.heads, self.key_heads, self.size, self.layer = heads, key_heads, size, layer
        self.norms: list[nn.Module] = []  # if any, for each head of Q, of K and perhaps of V

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries, norms = context.queries, self.norms
        projected = self.project(x).unflatten(-1, (-1, self.size))  # [B, L, heads, D]
        turned, v = projected[:, :, : -self.key_heads], projected[:, :, -self.key_heads :]
        if norms:
            q, k = turned[:, :, : -self.key_heads], turned[:, :, -self.key_heads :]
            turned = norms[1](k) if self.query else torch.cat([norms[0](q), norms[1](k)], 2)
            v = norms[2](v) if len(norms) > 2 else v
        if context.rotation is not None:
            turned = rotate(turned, context.rotation)
        q, k = turned[:, :, : self.heads], turned[:, :, -self.key_heads :]
        if self.query is not None:
            q = self.query(queries.pick(x)).unflatten(-1, (-1, self.size))
            q = norms[0](q) if norms else q
            if context.rotation is not None:
                q = rotate(q, queries.pick(context.rotation))
        k, v, read = self._keys_and_values(k, v, context.run)
        if all(map(is_fusable, (q, k, v))):
            return self._ragged(q, k, v, read, queries)
        if queries.varlen and self._takes_varlen(q, k, queries):
            mixed = varlen_attention(q.flatten(0, 1), k, v, queries.varlen, self._scale)
            return mixed.view(*q.shape[:2], -1)
        k, v = (t.unflatten(0, x.shape[:2]) if read is None else take(t, read) for t in (k, v))
        return self._padded(q, k, v, queries)

    @property
    def _scale(self) -> float:
        return self.scale or self.size**-0.5

    def _takes_varlen(self, q: Tensor, k: Tensor, queries: Tokens) -> bool:
        is_plain = queries.reach is None and not (q.requires_grad or k.requires_grad)
        return is_plain and has_varlen(q.device, q.dtype, self.size)

    def _ragged(
        self, q: Tensor, k: Tensor, v: Tensor, read: Tensor | None, queries: Tokens
    ) -> Tensor:
        places, first, (lanes, length) = None, None, q.shape[:2]
        if queries.packing is not None:
            places, (lanes, length) = queries.packing.places, queries.packing.sources.shape
        if self.window is not None:
            assert queries.anchor is not None
            first = queries.anchor - (self.window - 1)
        sees = None if queries.sees is None else queries.sees.flatten(1)
        layout = Layout(lanes, length, places, read, sees, first, queries.reach)
        mixed = ragged_attention(q.flatten(0, 1), k, v, layout, self._scale)
        return mixed.view(*q.shape[:2], -1)

    def _padded(self, q: Tensor, k: Tensor, v: Tensor, queries: Tokens) -> Tensor:
        """In plain torch, for GPUs, other dtypes and gradients. k and v are [B, keys, heads, D]."""
        if queries.reach is None:
            return queries.pack(
                grouped_attention(queries.spread(q), k, v, queries.sees, self.scale)
            )
        if queries.lanes is None:
            return queries.pack(self._within_reach(queries.spread(q), k, v, queries))
        parts, counts = [], [count for count, _ in queries.lanes]
        for b, (own, (count, keys)) in enumerate(
            zip(q.split(counts, 1), queries.lanes, strict=True)
        ):
            anchor = None if queries.anchor is None else queries.anchor[b, None, :count]
            lane = queries._replace(reach=queries.reach[b, None, :count], anchor=anchor)
            parts.append(self._within_reach(own, k[b, None, :keys], v[b, None, :keys], lane))
        return torch.cat(parts, 1)

    def _within_reach(self, q: Tensor, k: Tensor, v: Tensor, queries: Tokens) -> Tensor:
        """Each query has its own mask, so shared keys are repeated rather than the masks."""
        assert queries.reach is not None
        keys, shared = torch.arange(k.shape[1], device=k.device), self.heads // self.key_heads
        k, v = (t.repeat_interleave(shared, 2).transpose(1, 2) for t in (k, v))
        parts = []
        for first in range(0, q.shape[1], QUERIES_AT_ONCE):
            some = slice(first, first + QUERIES_AT_ONCE)
            sees = keys < queries.reach[:, None, some, None]
            if self.window is not None:
                assert queries.anchor is not None
                sees &= keys > queries.anchor[:, None, some, None] - self.window
            if queries.sees is not None:
                sees &= queries.sees
            parts.append(attend(q[:, some].transpose(1, 2), k, v, sees, self.scale).transpose(1, 2))
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(2)

    def _keys_and_values(
        self, k: Tensor, v: Tensor, run: Pass
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Given this pass's own: all of them end to end, and where each lane's are, [B, keys]."""
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        if run.cached is None:
            return k, v, None if run.shown.packing is None else run.shown.packing.sources
        cache, written, read = run.cached
        keys, values = cache.layers[self.layer]
        keys.index_copy_(0, written.flatten(), k)
        values.index_copy_(0, written.flatten(), v)
        return keys, values, read


def grouped_attention(
    q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None, scale: float | None = None
) -> Tensor:
    """From [B, L, heads, D] to [B, L, heads · D], where several heads may share a key head.

    Those go in as more queries of that head. Repeating the keys would copy them, and `enable_gqa`
    with a mask would send CUDA to its slow, unfused attention.
    """
    batch, length, heads, size = q.shape
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if heads != k.shape[1]:
        q = q.reshape(batch, k.shape[1], -1, size)
    mixed = attend(q, k, v, sees, scale)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
