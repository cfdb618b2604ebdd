"""Microbatches as the dictionaries that Megatron's forward step reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes

from ..attention.layout import require_whole_documents
from ..device import upload
from ..groups import CpGroup
from ..loader.packing import IGNORED, PackedMicrobatch, Packer

Batch = dict[str, Any]

_RESULT_KEYS = (
    *("tokens", "labels", "loss_mask", "attention_mask", "position_ids"),
    *("packed_seq_params", "padding_mask"),
)


def get_batch(data_iterator: Iterator[Batch] | None) -> tuple[Any, ...]:
    """Stands in for Megatron's `get_batch_on_this_rank_for_sequence_packing`.

    Returns (tokens, labels, loss_mask, None, position_ids, packed_seq_params, padding_mask), with
    no broadcast and no wait for the device.
    """
    batch = {} if data_iterator is None else next(data_iterator)
    if "packed_seq_params" not in batch:
        raise InputError(
            "get_batch needs the data_iterator of a step from MegatronLoader(sharded=True); "
            "with sharded=False, keep Megatron's own function"
        )
    return tuple(batch[key] for key in _RESULT_KEYS)


@dataclass(eq=False, kw_only=True)
class MegatronMicrobatch(PackedMicrobatch):
    batch: Batch


@dataclass(frozen=True, kw_only=True)
class MegatronPacker(Packer):
    """Adds Megatron's dictionary to each microbatch.

    Attributes:
        sharded: Describe this rank's shard, and not the whole pack.
        cp_groups: Megatron's group of each size; empty when the CP size is fixed.
        tp_cp_groups: The same times the tensor group; empty without sequence parallelism.
        params_type: Megatron's `PackedSeqParams`.
    """

    sharded: bool
    cp_groups: Mapping[int, dist.ProcessGroup]
    tp_cp_groups: Mapping[int, dist.ProcessGroup]
    params_type: Callable[..., Any]

    def pack(
        self, rows: Sequence[Row], group: CpGroup, prefixes: Prefixes | None = None
    ) -> MegatronMicrobatch:
        if visuals := [visual for row in rows for visual in row.visuals]:
            raise InputError(
                f"Megatron's batches hold only text, and this one has {visuals[0].source}; train "
                "on images with a Hugging Face model"
            )
        shard = super().pack(rows, group, prefixes)
        require_whole_documents(shard.layout, "Megatron's attention")
        batch = self._shard_batch(shard) if self.sharded else self._whole_batch(rows, group.size)
        return MegatronMicrobatch(**vars(shard), batch=batch)

    def _shard_batch(self, shard: PackedMicrobatch) -> Batch:
        batch = {key: values[None] for key, values in _token_tensors(shard).items()}
        return batch | {
            "attention_mask": None,
            "packed_seq_params": self._params(shard),
            "padding_mask": shard.padding_mask[None],
        }

    def _params(self, shard: PackedMicrobatch) -> Any:
        layout, size = shard.layout, shard.layout.group.size
        padded = layout.padded_lengths
        # Like Megatron, pass a trailing filler off as a real document: that keeps the kernels
        # that allow no gaps, and the masks still hide it.
        real = tuple(length or full for length, full in zip(layout.lengths, padded, strict=True))
        starts, padded_starts = (
            torch.tensor((0, *each)).cumsum(0).int() for each in (real, padded)
        )
        # Made on the host, since the constructor would wait for the device to build `seq_idx`.
        params = self.params_type(
            qkv_format="thd",
            cu_seqlens_q_padded=padded_starts,
            max_seqlen_q=layout.max_seqlen,
            max_seqlen_kv=layout.max_seqlen,
            local_cp_size=size if self.cp_groups else None,
            cp_group=self.cp_groups.get(size),
            tp_cp_group=self.tp_cp_groups.get(size),
            total_tokens=sum(padded),
            pad_between_seqs=real != padded,
        )
        params.cu_seqlens_q = params.cu_seqlens_kv = upload(starts, self.device)
        params.cu_seqlens_q_padded = params.cu_seqlens_kv_padded = layout.cu_seqlens_padded
        params.seq_idx = upload(params.seq_idx, self.device)
        return params

    def _whole_batch(self, rows: Sequence[Row], cp_size: int) -> Batch:
        # Megatron derives the padding mask from the boundaries, so a filler cannot pass as a real
        # document here. To spare the kernels empty documents, it joins the last sample's padding,
        # and an idle rank gets one token, which has no target.
        rows = rows or [Row(np.zeros(1, np.int64), None)]
        lengths, padded = self._lengths(rows, cp_size)
        padded[len(rows) - 1] += padded[len(rows) :].sum()
        alone = CpGroup((dist.get_rank(),), 0, None)
        whole = self._shard(rows, lengths[: len(rows)], padded[: len(rows)], alone)
        batch: Batch = _token_tensors(whole)
        batch |= {
            "cu_seqlens": whole.layout.cu_seqlens,
            "cu_seqlens_padded": whole.layout.cu_seqlens_padded,
            "max_seqlen": whole.layout.max_seqlen,
        }
        if self.cp_groups:
            batch["local_cp_size"] = cp_size
        return batch


def _token_tensors(microbatch: PackedMicrobatch) -> dict[str, Tensor]:
    """Megatron masks the loss, and not the labels, and wants zeros on padding."""
    return {
        "tokens": microbatch.tokens,
        "labels": microbatch.labels.clamp(min=0),
        "loss_mask": (microbatch.labels != IGNORED).float(),
        "position_ids": microbatch.positions.masked_fill(microbatch.padding_mask, 0),
    }
