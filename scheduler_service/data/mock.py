"""Mock data: real or drawn lengths, filled with made-up tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset, Row
from scheduler_service.data.order import mix
from scheduler_service.data.source import DatasetRef

_DRAWN_ROWS = 1_000_000


def draw_lengths(config: Mapping[str, Any]) -> NDArray[np.int32]:
    """Lognormal lengths whose mean, before clipping, is the config's."""
    sigma = config["lognormal_sigma"]
    mu = math.log(config["mean_seq_len"]) - sigma**2 / 2
    # NumPy promises that the legacy generator's stream never changes; the newer ones may.
    drawn = np.random.RandomState(0).lognormal(mu, sigma, _DRAWN_ROWS)
    lengths = np.asarray(drawn.clip(config["min_seq_len"], config["max_seq_len"]).round(), np.int32)
    lengths.flags.writeable = False
    return lengths


class MockDataset(Dataset):
    """Each row counts upwards modulo 256 from a start of its own, so a model can learn it."""

    has_tokens = True
    format = "mock"
    columns = ()

    def __init__(
        self, ref: DatasetRef, lengths: NDArray[np.int32], origin: Dataset | None = None
    ) -> None:
        self.ref = ref
        self.skipped_rows = 0 if origin is None else origin.skipped_rows
        self._lengths, self._origin = lengths, origin

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def locate(self, row: int) -> str:
        return f"mock data, row {row}" if self._origin is None else self._origin.locate(row)

    def read(self, row: int, start: int = 0, length: int | None = None) -> Row:
        row = self._checked_row(row)
        length = self._checked_length(row, int(self._lengths[row]), start, length)
        first = int(mix(np.array([row + 1], np.uint64))[0]) % 256 + int(start)
        return Row(np.arange(first, first + length) % 256, None)

    def check_unchanged(self) -> None:
        if self._origin is not None:
            self._origin.check_unchanged()
