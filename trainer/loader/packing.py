"""Turns a microbatch's documents into the tensors that one rank of its group trains on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.data import Row, Samples
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology

from ..attention import Backend, PackLayout, shard_indices
from ..device import upload
from ..groups import CpGroup
from .owners import keep_rows, require_rows, to_owner

IGNORED = -100  # the label that cross_entropy skips


@dataclass(eq=False)
class PackedMicrobatch:
    """This rank's zigzag shard of a pack, in THD order. Tensors are `[local tokens]`.

    Attributes:
        tokens: Token ids; 0 on padding.
        positions: Each token's position in its own document.
        labels: Each token's target, already shifted; -100 where it has none.
        padding_mask: True on padding.
        documents: Which document of the pack each token belongs to.
        layout: Boundaries and group; what `attention` takes.
        future_tokens, future_labels: `[depths, local tokens]`, for multi-token prediction.
            Row d holds `tokens` and `labels` from d + 1 places later in the document.
        samples: The datasets and rows in the whole pack; None on a zero-weight microbatch.
        loss_scale: Multiply the summed loss by this, if gradients are averaged over ranks.
        is_last: This rank's last microbatch of the step, so reduce gradients in its backward.
        may_overlap: Reducing in this backward keeps one order of collectives on all ranks.
    """

    tokens: Tensor
    positions: Tensor
    labels: Tensor
    padding_mask: Tensor
    documents: Tensor
    layout: PackLayout
    future_tokens: Tensor
    future_labels: Tensor
    samples: Samples | None = None
    round: int = 0
    loss_scale: float = 0.0
    is_last: bool = False
    may_overlap: bool = False

    def sum_per_sample(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Sum `[local tokens, ...]` over each whole sample, into `[owned samples, ...]`.

        The group's first rank owns the pack's samples, and the others get no rows. Differentiable,
        and collective over the group. Only rows in `where` count: by default those with a label,
        and never padding. Floats add up in float32 or wider, and the rest in int64.
        """
        require_rows("sum_per_sample", values, len(self.tokens), "local token")
        where = self.labels != IGNORED if where is None else where
        if where.shape != self.tokens.shape or where.dtype != torch.bool:
            raise InputError(
                f"`where` is {where.dtype} of shape {list(where.shape)}; "
                f"give torch.bool of shape {list(self.tokens.shape)}"
            )
        inexact = values.is_floating_point() or values.is_complex()
        wide = torch.promote_types(values.dtype, torch.float32) if inexact else torch.int64
        counted = keep_rows(values.to(wide), where & ~self.padding_mask)
        sums = counted.new_zeros(len(self.layout.lengths), *values.shape[1:])
        sums = sums.index_add(0, self.documents, counted)[: self._pack_samples]
        return sums if self.layout.group.size == 1 else to_owner(sums, self.layout.group)

    @property
    def _pack_samples(self) -> int:
        return 0 if self.samples is None else len(self.samples)


@dataclass(frozen=True)
class Packer:
    """Pads documents exactly as the planner counted them."""

    topology: Topology
    device: torch.device
    backend: Backend | None = None
    mtp_depths: int = 0

    def pack(self, rows: Sequence[Row], group: CpGroup) -> PackedMicrobatch:
        """This rank's shard. No rows make a microbatch of padding alone."""
        return self._shard(rows, *self._lengths(rows, group.size), group)

    def _shard(
        self,
        rows: Sequence[Row],
        lengths: NDArray[np.int64],
        padded: NDArray[np.int64],
        group: CpGroup,
    ) -> PackedMicrobatch:
        documents, positions = locate_shard(padded, group.size, group.index)
        remaining = lengths[documents] - positions  # real tokens from here to the document's end

        tokens, targets = _concatenate(rows)
        source = (np.cumsum(lengths) - lengths)[documents] + positions

        def shifted(values: NDArray[np.int64], by: int, fill: int) -> NDArray[np.int64]:
            result = np.full(len(positions), fill, np.int64)
            inside = remaining > by
            result[inside] = values[source[inside] + by]
            return result

        depths = range(self.mtp_depths + 1)
        inputs = np.stack([shifted(tokens, depth, 0) for depth in depths])
        labels = np.stack([shifted(targets, depth + 1, IGNORED) for depth in depths])
        sent = upload(np.vstack([positions, documents, inputs, labels]), self.device)
        sent_inputs, sent_labels = sent[2:].chunk(2)
        return PackedMicrobatch(
            tokens=sent_inputs[0],
            positions=sent[0],
            labels=sent_labels[0],
            padding_mask=upload(remaining <= 0, self.device),
            documents=sent[1],
            layout=PackLayout(lengths, padded, group, self.device, self.backend),
            future_tokens=sent_inputs[1:],
            future_labels=sent_labels[1:],
        )

    def _lengths(
        self, rows: Sequence[Row], cp_size: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        lengths = [len(row.tokens) for row in rows]
        padded = [self.topology.padded_length(length, cp_size) for length in lengths]
        if filler := self.topology.pack_length(lengths or [1], cp_size) - sum(padded):
            lengths.append(0)
            padded.append(filler)
        return np.array(lengths, np.int64), np.array(padded, np.int64)


def locate_shard(
    padded_lengths: Sequence[int] | NDArray[np.int64], cp_size: int, cp_rank: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token that a rank holds, its document and its position in that document."""
    ends = np.cumsum(padded_lengths)
    held = shard_indices(padded_lengths, cp_size, cp_rank)
    documents = np.searchsorted(ends, held, side="right")
    return documents, held - (ends - padded_lengths)[documents]


def _concatenate(rows: Sequence[Row]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows' tokens end to end, and the same with -100 on those that are not targets."""
    tokens = np.empty(sum(len(row.tokens) for row in rows), np.int64)
    supervised = np.ones(len(tokens), bool)
    start = 0
    for row in rows:
        span = slice(start, start + len(row.tokens))
        tokens[span] = row.tokens
        if row.loss_mask is not None:
            supervised[span] = row.loss_mask
        start = span.stop
    return tokens, np.where(supervised, tokens, IGNORED)
