"""Divides overlong stretches of rows into samples, never through an image."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.errors import InputError

Ints = NDArray[np.int64]


class Spans(NamedTuple):
    rows: Ints
    starts: Ints
    lengths: Ints

    def where(self, chosen: NDArray[Any]) -> Spans:
        """Those that a mask or a list of indices chooses."""
        return Spans(self.rows[chosen], self.starts[chosen], self.lengths[chosen])


def first_lengths(dataset: Dataset, spans: Spans, limit: int) -> Ints:
    """The most tokens from each span's start that are within the limit and end outside an image."""
    lengths = np.minimum(spans.lengths, limit)
    if dataset.visual_index is None:
        return lengths
    lengths = dataset.visual_index.cuts(spans.rows, spans.starts + lengths) - spans.starts
    for row in spans.rows[lengths == 0][:1].tolist():
        raise InputError(
            f"{dataset.locate(row)} has an image or video of more tokens than --seq-length "
            f"{limit}, which cannot be cut; raise that, or pass --overlong drop"
        )
    return lengths


class UnevenPieces:
    """The samples of those stretches that have images. All others are cut at multiples of a limit.

    Attributes:
        stretches: Their numbers, ascending.
        counts: The samples that each makes.
    """

    def __init__(self, dataset: Dataset, stretches: Spans, limit: int) -> None:
        assert dataset.visual_index is not None
        self.stretches = np.flatnonzero(np.isin(stretches.rows, dataset.visual_index.rows()))
        owners, rest = self.stretches, stretches.where(self.stretches)
        found = [np.empty((3, 0), np.int64)]
        while len(owners):
            taken = first_lengths(dataset, rest, limit)
            found.append(np.stack([owners, rest.starts, taken]))
            rest = Spans(rest.rows, rest.starts + taken, rest.lengths - taken)
            owners, rest = owners[rest.lengths > 0], rest.where(rest.lengths > 0)
        pieces = np.concatenate(found, axis=1)
        self._owners, self._starts, self._lengths = pieces[:, np.argsort(pieces[0], kind="stable")]
        self.counts = np.unique(self._owners, return_counts=True)[1]

    def correct(self, spans: Spans, where: Ints, stretches: Ints, numbers: Ints) -> None:
        """Edits the `spans` at `where`, each the piece with that number of that stretch."""
        is_uneven = np.isin(stretches, self.stretches)
        own = self._owners.searchsorted(stretches[is_uneven]) + numbers[is_uneven]
        spans.starts[where[is_uneven]] = self._starts[own]
        spans.lengths[where[is_uneven]] = self._lengths[own]
