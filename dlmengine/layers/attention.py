"""Attention, up to but not including the output projection."""

from torch import Tensor, nn

from dlmengine.layers.backends import attend
from dlmengine.layers.passes import Context, Pass, take
from dlmengine.layers.rotation import rotate


class Attention(nn.Module):
    """`project` gives Q, K and V in one product. The last block needs few queries, so there it
    gives K and V, and `query` the rest."""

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

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries = context.queries
        projected = self.project(x).unflatten(-1, (-1, self.size))  # [B, L, heads, D]
        turned, v = projected[:, :, : -self.key_heads], projected[:, :, -self.key_heads :]
        if context.rotation is not None:
            turned = rotate(turned, context.rotation)
        q, k = turned[:, :, : self.heads], turned[:, :, -self.key_heads :]
        if self.query is not None:
            q = self.query(queries.pick(x)).unflatten(-1, (-1, self.size))
            if context.rotation is not None:
                q = rotate(q, queries.pick(context.rotation))
        k, v = self._keys_and_values(k, v, context.run)
        return queries.pack(grouped_attention(queries.spread(q), k, v, queries.sees))

    def _keys_and_values(self, k: Tensor, v: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
        """All that each lane attends to, given this pass's own."""
        if run.cached is None:
            return run.shown.spread(k), run.shown.spread(v)
        cache, written, read = run.cached
        keys, values = cache.layers[self.layer]
        keys.index_copy_(0, written.flatten(), k.flatten(0, 1))
        values.index_copy_(0, written.flatten(), v.flatten(0, 1))
        return take(keys, read), take(values, read)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None) -> Tensor:
    """From [B, L, heads, D] to [B, L, heads · D], where several heads may share a key head.

    Those go in as more queries of that head. Repeating the keys would copy them, and `enable_gqa`
    with a mask would send CUDA to its slow, unfused attention.
    """
    batch, length, heads, size = q.shape
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if heads != k.shape[1]:
        q = q.reshape(batch, k.shape[1], -1, size)
    return attend(q, k, v, sees).reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
