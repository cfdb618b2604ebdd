"""Attention in plain tensor operations, for layers that the flash operators do not cover.

It builds the scores one tile at a time, in float32 or better, so its memory is linear too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..blocks import Block
from ..layer import AttentionLayer
from .base import Gradients, masked_out, strips

# Queries and keys in a tile. A CPU's tile fits its cache; a GPU's is large, for fewer launches.
_CPU_TILE, _GPU_TILE = (128, 512), (1024, 2048)


class UnfusedKernel:
    name = "unfused"
    document_counts: tuple[int, ...] = ()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(*q.shape[:2], v.size(2), dtype=dtype)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=dtype)
        with torch.autocast(q.device.type, enabled=False):
            for rows, keys, mask in _tiles(block, layer, q.device):
                scores = _scores(q[rows].to(dtype), k[keys].to(dtype), layer)
                if mask is not None:
                    scores.masked_fill_(mask, -torch.inf)
                total = torch.logaddexp(lse[rows], _by_row(scores.logsumexp(-1)))
                weights = scores.sub_(_by_head(total, layer).unsqueeze(-1)).exp_()
                out[rows] *= (lse[rows] - total).exp().unsqueeze(-1)
                out[rows] += _over_keys(weights, v[keys].to(dtype))
                lse[rows] = total
        return out.to(q.dtype), lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block: Block,
        layer: AttentionLayer,
    ) -> Gradients:
        dq, dk, dv = (torch.zeros_like(t, dtype=lse.dtype) for t in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            delta = (dout.to(lse.dtype) * out).sum(-1, keepdim=True)  # FlashAttention's D
            for rows, keys, mask in _tiles(block, layer, q.device):
                tile = dout[rows], q[rows], k[keys], v[keys]
                tile_dout, tile_q, tile_k, tile_v = (t.to(lse.dtype) for t in tile)
                scores = _scores(tile_q, tile_k, layer)
                weights = (scores - _by_head(lse[rows], layer).unsqueeze(-1)).exp_()
                if mask is not None:
                    weights.masked_fill_(mask, 0)
                dscores = _products(tile_dout, tile_v, layer).sub_(_by_head(delta[rows], layer))
                dscores.mul_(weights).mul_(layer.score_scale)
                if layer.softcap:
                    dscores.mul_(1 - scores.div_(layer.softcap).square_())
                dq[rows] += _over_keys(dscores, tile_k)
                dk[keys] += _over_queries(dscores, tile_q, layer)
                dv[keys] += _over_queries(weights, tile_dout, layer)
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _tiles(
    block: Block, layer: AttentionLayer, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, keys and mask. A strip's nearest keys come first, so no row's lse stays -inf."""
    height, breadth = _CPU_TILE if device.type == "cpu" else _GPU_TILE
    for rows, keys in strips(block, layer.window, height):
        for stop in range(keys.stop, keys.start, -breadth):
            start, lag, mask = max(stop - breadth, keys.start), keys.stop - stop, None
            if block.diagonal and (layer.window or not lag):
                mask = masked_out(rows.stop - rows.start, stop - start, lag, layer.window, device)
            yield rows, slice(start, stop), mask


# Scores are `[kv_heads, heads // kv_heads, queries, keys]`, so that no key head is repeated.
def _by_head(rows: Tensor, layer: AttentionLayer) -> Tensor:
    return rows.unflatten(1, (layer.kv_heads, -1)).movedim(0, 2)  # type: ignore[no-any-return]


def _by_row(heads: Tensor) -> Tensor:
    return heads.movedim(2, 0).flatten(1, 2)


def _products(queries: Tensor, keys: Tensor, layer: AttentionLayer) -> Tensor:
    return torch.einsum("hgqd,khd->hgqk", _by_head(queries, layer), keys)


def _scores(q: Tensor, k: Tensor, layer: AttentionLayer) -> Tensor:
    scores = _products(q * layer.score_scale, k, layer)
    return scores.div_(layer.softcap).tanh_().mul_(layer.softcap) if layer.softcap else scores


def _over_keys(weights: Tensor, keys: Tensor) -> Tensor:
    return _by_row(torch.einsum("hgqk,khd->hgqd", weights, keys))


def _over_queries(weights: Tensor, queries: Tensor, layer: AttentionLayer) -> Tensor:
    return torch.einsum("hgqk,hgqd->khd", weights, _by_head(queries, layer))
