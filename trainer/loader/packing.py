"""Turns a microbatch's documents into the tensors that one rank of its group trains on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from scheduler_service.data import Row
from scheduler_service.planning import Prefixes, Topology

from ..attention import Backend, PackLayout
from ..device import upload
from ..groups import CpGroup
from .borrowing import require_common_rows
from .fields import Fields
from .microbatch import IGNORED, HostCopy, PackedMicrobatch, locate_shard
from .visuals import Map, PackedVisuals

__all__ = ["IGNORED", "PackedMicrobatch", "Packer"]


@dataclass(frozen=True)
class Packer:
    """Pads documents exactly as the planner counted them.

    Attributes:
        map_decoding: Like `map`. A thread pool's decodes a microbatch's images side by side.
    """

    topology: Topology
    device: torch.device
    backend: Backend | None = None
    mtp_depths: int = 0
    map_decoding: Map = field(default=map, kw_only=True)

    def pack(
        self, rows: Sequence[Row], group: CpGroup, prefixes: Prefixes | None = None
    ) -> PackedMicrobatch:
        """This rank's shard of the packed rows. Without rows, the microbatch is all padding."""
        lengths, padded = self._lengths(rows, group.size, sum(prefixes.shared) if prefixes else 0)
        if prefixes:
            require_common_rows(rows, prefixes)
            if len(lengths) > len(rows):  # a document of padding follows
                prefixes = Prefixes((*prefixes.order, len(rows)), (*prefixes.shared, 0))
        return self._shard(rows, lengths, padded, group, prefixes)

    def _shard(
        self,
        rows: Sequence[Row],
        lengths: NDArray[np.int64],
        padded: NDArray[np.int64],
        group: CpGroup,
        prefixes: Prefixes | None = None,
    ) -> PackedMicrobatch:
        layout = PackLayout(lengths, padded, group, self.device, self.backend, prefixes=prefixes)
        documents, positions = locate_shard(layout.sharding, group.index)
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
        sent = upload(np.vstack([positions, documents, inputs]), self.device)
        # The labels are uploaded separately. Views share a version counter, so an in-place edit of
        # the tokens would otherwise invalidate the labels' host copy.
        sent_labels = upload(labels, self.device)
        own_labels, future_labels = sent_labels[0], sent_labels[1:]
        has_visuals = any(row.visuals for row in rows)
        return PackedMicrobatch(
            tokens=sent[2],
            positions=sent[0],
            labels=own_labels,
            padding_mask=upload(remaining <= 0, self.device),
            documents=sent[1],
            layout=layout,
            future_tokens=sent[3:],
            future_labels=future_labels,
            visuals=PackedVisuals(rows, layout, self.map_decoding) if has_visuals else None,
            _fields=Fields.of(rows),
            _host_labels=(HostCopy(own_labels, labels[0]), HostCopy(future_labels, labels[1:])),
        )

    def _lengths(
        self, rows: Sequence[Row], cp_size: int, borrowed: int = 0
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        lengths = [len(row.tokens) for row in rows]
        padded = [self.topology.padded_length(length, cp_size) for length in lengths]
        computed = sum(padded) - borrowed
        if filler := self.topology.pack_length([computed or 1], cp_size) - computed:
            lengths.append(0)
            padded.append(filler)
        return np.array(lengths, np.int64), np.array(padded, np.int64)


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
