"""PyTorch's fused flash kernel for CPUs, which takes one document at a time.

The operator checks little: an empty document kills the process, and a last stride other than 1
gives wrong numbers. `Block` and `Kernel` rule out both.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..blocks import Block, Rows
from .base import Gradients, Kernel

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class CpuKernel(Kernel):
    def check(
        self, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
    ) -> None:
        if dtype not in _DTYPES:
            raise InputError(f"attention cannot run in {dtype}; use one of {_DTYPES}")

    def _forward(self, tensors: list[Tensor], block: Block, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = tensors
        documents = zip(
            _documents(q, block.queries),
            _documents(k, block.keys),
            _documents(v, block.keys),
            strict=True,
        )
        parts = (_FORWARD(*document, 0.0, block.causal, scale=scale) for document in documents)
        out, lse = _joined(parts, block.queries, block.queries)
        return out, lse

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        dout, q, k, v, out = tensors
        documents = zip(
            _documents(dout, block.queries),
            _documents(q, block.queries),
            _documents(k, block.keys),
            _documents(v, block.keys),
            _documents(out, block.queries),
            _documents(lse, block.queries),
            strict=True,
        )
        parts = (_BACKWARD(*document, 0.0, block.causal, scale=scale) for document in documents)
        dq, dk, dv = _joined(parts, block.queries, block.keys, block.keys)
        return dq, dk, dv


def _documents(tensor: Tensor, rows: Rows) -> tuple[Tensor, ...]:
    """Views of `[T, H, ...]` as the operator wants them: `[1, H, length, ...]` per document."""
    return tensor.transpose(0, 1).unsqueeze(0).split_with_sizes(rows.lengths, dim=2)


def _joined(parts: Iterator[tuple[Tensor, ...]], *rows: Rows) -> list[Tensor]:
    """Undo `_documents` for each of the operator's results.

    Copying them as they come is faster than concatenating at the end, and needs half the memory:
    each document reuses the pages of the one before, while they are still in the cache.
    """
    first = next(parts)
    if len(rows[0].lengths) == 1:
        return [t.squeeze(0).transpose(0, 1) for t in first]
    joined = [
        t.new_empty(sum(r.lengths), t.size(1), *t.shape[3:])
        for t, r in zip(first, rows, strict=True)
    ]
    places = zip(*map(_documents, joined, rows), strict=True)
    for place, part in zip(places, itertools.chain([first], parts), strict=True):
        for target, source in zip(place, part, strict=True):
            target.copy_(source)
    return joined
