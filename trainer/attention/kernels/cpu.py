"""PyTorch's fused flash kernel for CPUs, which takes one document at a time.

The operator checks little: an empty document kills the process, and a last stride other than 1
gives wrong numbers. `Block` and `FusedKernel` rule out both.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..blocks import Block, Rows
from ..layer import AttentionLayer
from .base import FusedKernel, Gradients, masked_out, strips

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_STRIP_HEIGHT = 128  # lower strips waste less masked work, and higher ones need fewer calls


class CpuKernel(FusedKernel):
    name = "cpu"

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype not in _DTYPES:
            raise InputError(f"attention cannot run in {dtype}; use one of {_DTYPES}")

    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        q, k, v = tensors
        scale = layer.score_scale
        if _needs_mask(block, layer):
            out = torch.empty_like(q)
            lse = q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
            for rows, keys, mask in _masked_strips(block, layer, q):
                strip = map(_batched, (q[rows], k[keys], v[keys]))
                results = _FORWARD(*strip, attn_mask=mask, scale=scale)
                out[rows], lse[rows] = map(_unbatched, results)
            return out, lse

        documents = zip(
            _documents(q, block.queries),
            _documents(k, block.keys),
            _documents(v, block.keys),
            strict=True,
        )
        parts = (_FORWARD(*document, 0.0, block.diagonal, scale=scale) for document in documents)
        out, lse = _joined(parts, block.queries, block.queries)
        return out, lse

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, layer: AttentionLayer
    ) -> Gradients:
        dout, q, k, v, out = tensors
        scale = layer.score_scale
        if _needs_mask(block, layer):
            dq = torch.empty_like(q)
            dk, dv = torch.zeros_like(k, dtype=lse.dtype), torch.zeros_like(v, dtype=lse.dtype)
            for rows, keys, mask in _masked_strips(block, layer, q):
                strip = map(_batched, (dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]))
                results = _BACKWARD(*strip, 0.0, False, attn_mask=mask, scale=scale)
                dq[rows], part_dk, part_dv = map(_unbatched, results)
                dk[keys] += part_dk
                dv[keys] += part_dv
            return dq, dk.to(q.dtype), dv.to(q.dtype)

        documents = zip(
            _documents(dout, block.queries),
            _documents(q, block.queries),
            _documents(k, block.keys),
            _documents(v, block.keys),
            _documents(out, block.queries),
            _documents(lse, block.queries),
            strict=True,
        )
        parts = (_BACKWARD(*document, 0.0, block.diagonal, scale=scale) for document in documents)
        dq, dk, dv = _joined(parts, block.queries, block.keys, block.keys)
        return dq, dk, dv


def _needs_mask(block: Block, layer: AttentionLayer) -> bool:
    """The operator has no window, and its own causal mask suits only squares."""
    return block.diagonal and (bool(layer.window) or block.queries.lengths != block.keys.lengths)


def _masked_strips(
    block: Block, layer: AttentionLayer, q: Tensor
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The operator skips no masked work, so it gets only the keys that a strip can see."""
    height = min(_STRIP_HEIGHT, block.queries.longest)
    breadth = min(block.keys.longest, height + (layer.window or block.keys.longest))
    mask = q.new_zeros(height, breadth)
    mask.masked_fill_(masked_out(height, breadth, 0, layer.window, q.device), -torch.inf)
    for rows, keys in strips(block, layer.window, height):
        yield rows, keys, mask[rows.start - rows.stop :, keys.start - keys.stop :]


def _batched(tensor: Tensor) -> Tensor:
    """A view of `[T, H, ...]` as the operator wants it: `[1, H, T, ...]`."""
    return tensor.transpose(0, 1).unsqueeze(0)


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def _documents(tensor: Tensor, rows: Rows) -> tuple[Tensor, ...]:
    return _batched(tensor).split_with_sizes(rows.lengths, dim=2)


def _joined(parts: Iterator[tuple[Tensor, ...]], *rows: Rows) -> list[Tensor]:
    """Undo `_documents` for each of the operator's results.

    Copying them as they come is faster than concatenating at the end, and needs half the memory:
    each document reuses the pages of the one before, while they are still in the cache.
    """
    first = next(parts)
    if len(rows[0].lengths) == 1:
        return list(map(_unbatched, first))
    joined = [
        t.new_empty(sum(r.lengths), t.size(1), *t.shape[3:])
        for t, r in zip(first, rows, strict=True)
    ]
    destinations = zip(*map(_documents, joined, rows), strict=True)
    for destination, part in zip(destinations, itertools.chain([first], parts), strict=True):
        for target, source in zip(destination, part, strict=True):
            target.copy_(source)
    return joined
