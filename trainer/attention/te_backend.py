"""Transformer Engine's `DotProductAttention`, with the group as an argument of each call.

Arguments go by keyword, since their positions differ between releases.
"""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..device import upload
from ..groups import CpGroup
from .blocks import running_sum
from .layout import PackLayout, shard_indices

DEVICE_TYPE = "cuda"
BATCHED_SENDS = "NVTE_BATCH_MHA_P2P_COMM"
_OLDEST_VERSION = (2, 9)


@dataclass(frozen=True)
class _Pack:
    """A layout in Transformer Engine's terms."""

    cu_seqlens: Tensor
    cu_seqlens_padded: Tensor
    # Its own guess misses padding after the last document up to 2.17, and from 2.18 assumes
    # padding wherever it is given two tensors.
    pad_between_seqs: bool
    padding_rows: Tensor | None  # among this rank's rows


class _ZeroGradientRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.rows = rows
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_fill(0, ctx.rows, 0), None


class TeBackend:
    """Imports Transformer Engine, and raises whatever that raises."""

    name = "te"

    def __init__(self, device: torch.device) -> None:
        self.version = str(importlib.import_module("transformer_engine").__version__)
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _OLDEST_VERSION:
            raise InputError(
                f"version {self.version} is older than {'.'.join(map(str, _OLDEST_VERSION))}"
            )
        self.reason = f"Transformer Engine {self.version} matched our ring at start-up"
        self._module_type = importlib.import_module(
            "transformer_engine.pytorch"
        ).DotProductAttention
        self._modules: dict[tuple[float, ...], Any] = {}  # they have no weights, so layers share
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()

    def _prepare(self, layout: PackLayout) -> _Pack:
        padded = np.array(layout.padded_lengths, dtype=np.int64)
        # A document of nothing but padding passes as text: not all its kernels take a length of 0.
        real = np.where(layout.lengths, layout.lengths, padded)[padded > 0]
        padded = padded[padded > 0]
        offsets = running_sum(padded)
        cu_seqlens_padded = upload(offsets.astype(np.int32), layout.device)
        if np.array_equal(real, padded):
            return _Pack(cu_seqlens_padded, cu_seqlens_padded, False, None)

        group = layout.group
        ends = np.repeat(offsets[:-1] + real, padded // group.size)
        rows = np.flatnonzero(shard_indices(padded, group.size, group.index) >= ends)
        cu_seqlens = upload(running_sum(real).astype(np.int32), layout.device)
        padding_rows = upload(rows, layout.device) if rows.size else None
        return _Pack(cu_seqlens, cu_seqlens_padded, True, padding_rows)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, scale: float) -> Tensor:
        pack: _Pack = layout._prepared
        q, k, v = map(_plain, (q, k, v))
        # It may leave the rows of padding unwritten, and one NaN there would reach every weight.
        if pack.padding_rows is not None:
            guard: Callable[[Tensor, Tensor], Tensor] = _ZeroGradientRows.apply
            q, k, v = (guard(t, pack.padding_rows) for t in (q, k, v))
        with self._bound(self._module(q, v, scale), layout.group) as module:
            out: Tensor = module(
                query_layer=q,
                key_layer=k,
                value_layer=v,
                cu_seqlens_q=pack.cu_seqlens,
                cu_seqlens_kv=pack.cu_seqlens,
                cu_seqlens_q_padded=pack.cu_seqlens_padded,
                cu_seqlens_kv_padded=pack.cu_seqlens_padded,
                max_seqlen_q=layout.max_seqlen,
                max_seqlen_kv=layout.max_seqlen,
                pad_between_seqs=pack.pad_between_seqs,
            )
        if pack.padding_rows is not None:
            out = out.index_fill(0, pack.padding_rows, 0)
        return out.view(-1, q.size(1), v.size(2))

    def _module(self, q: Tensor, v: Tensor, scale: float) -> Any:
        (heads, head_dim), (kv_heads, value_dim) = q.shape[1:], v.shape[1:]
        key = heads, head_dim, kv_heads, value_dim, scale
        if key not in self._modules:
            self._modules[key] = self._module_type(
                num_attention_heads=heads,
                kv_channels=head_dim if head_dim == value_dim else (head_dim, value_dim),
                num_gqa_groups=kv_heads,
                attention_dropout=0.0,
                qkv_format="thd",
                attn_mask_type="padding_causal",
                softmax_scale=scale,
            )
        return self._modules[key]

    @contextlib.contextmanager
    def _bound(self, module: Any, group: CpGroup) -> Iterator[Any]:
        """Bind for one forward. Backward keeps its own copy, and recompute binds again."""
        try:
            if group.process_group is not None:
                module.set_context_parallel_group(
                    cp_group=group.process_group,
                    cp_global_ranks=list(group.ranks),
                    cp_stream=self._stream,
                    cp_comm_type="p2p",
                )
            yield module
        finally:
            module.set_context_parallel_group(cp_group=None, cp_global_ranks=None, cp_stream=None)


def _plain(tensor: Tensor) -> Tensor:
    """Transformer Engine guesses a layout from offsets and strides, and refuses most.

    Being contiguous is not enough: that allows any offset, and any stride for a single head.
    """
    if tensor.storage_offset():
        tensor = tensor.clone()
    return tensor.view(-1).view(tensor.shape)
