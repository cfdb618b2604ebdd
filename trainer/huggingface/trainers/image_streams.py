"""Reads a stream that may have images. Each row of such a stream is collated by one rank."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from ...agreement import Agreement
from .shared_rows import Collated, SharedRows
from .stream_reader import Examples
from .streams import Position, SampleReader, StreamBatch, StreamBatches, stream_batch

if TYPE_CHECKING:
    from .image_rows import ImageRows


class TowerNeeded(Exception):
    """All ranks raise it for the same batch, the first with images in a run set up for text."""


class ImageReader(SampleReader):
    """Reads as for text until it meets an image, and then shares the rows out among the ranks.

    Attributes:
        has_tower: Without one, `read` raises `TowerNeeded` in place of returning a batch with
            images. The next `read` returns that batch.
    """

    _rows: ImageRows
    has_tower = True
    _held: StreamBatch | None = None

    def __init__(
        self, batches: StreamBatches, start: Position, lock: Any, agreement: Agreement
    ) -> None:
        self._rank, self._ranks = agreement.rank, agreement.size
        super().__init__(batches, start, lock, agreement)

    def read(self, agreement: Agreement) -> StreamBatch | None:
        batch, self._held = self._held or self._read_and_share(agreement), None
        if batch and batch.lengths.images is not None and not self.has_tower:
            self._held = batch
            raise TowerNeeded
        return batch

    def _read_and_share(self, agreement: Agreement) -> StreamBatch | None:
        prepared: Any = super().read(agreement)
        if prepared is None or isinstance(prepared, StreamBatch):
            return prepared
        (first_row, examples, own), shared = prepared, SharedRows(self._rows)
        collated = shared.share(agreement, lambda: own)
        samples = [collated[key] for key in sorted(collated)]
        return stream_batch(first_row, examples, samples)._replace(shared=shared)

    def _prepare(self, first_row: int, examples: Examples) -> tuple[Any, str]:
        """A whole batch of text, or else this rank's share of the rows, with what they are from."""
        rows, own = self._rows, Collated()
        flat = list(itertools.chain.from_iterable(examples))
        indices = range(self._rank, len(flat), self._ranks)
        if rows.has_images:
            hashed = xxhash.xxh3_64()
            _hash_into(hashed, flat)
            digest = hashed.hexdigest()
            own = {(index,): rows.samples_in(first_row + index, flat[index]) for index in indices}
        else:
            batch, digest = super()._prepare(first_row, examples)
            if batch.lengths.images is None:
                return batch, digest
            rows.has_images, own = True, {(index,): batch.samples[index] for index in indices}
        # The examples may hold decoded images, which the steps that wait their turn must not keep.
        return (first_row, [[None] * len(each) for each in examples], own), digest


def _hash_into(hashed: Any, value: Any) -> None:
    """Hashes what shows that ranks have read the same rows: texts, tokens and files' sizes.

    Pixels are left out, since each rank may have augmented them differently.
    """
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.tolist() if str(value.dtype).endswith(("int32", "int64")) else None
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and set(map(type, value)) != {int}:
        for each in value:
            _hash_into(hashed, each)
    elif isinstance(value, str | int | bytes | list | tuple):
        hashed.update(ascii(len(value) if isinstance(value, bytes) else value).encode())
