"""An opened dataset: its lengths, and its rows by number."""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.shard import Row, Shard
from scheduler_service.data.source import DatasetRef
from scheduler_service.errors import InputError

__all__ = ["Dataset", "FileDataset", "Row"]


class Dataset(abc.ABC):
    """Rows are numbered from 0 and leave out empty and null ones. Thread-safe."""

    ref: DatasetRef
    skipped_rows: int
    has_tokens: bool
    format: str  # for people to read
    columns: tuple[str, ...]  # those in use: tokens or lengths, then any masks and boundaries

    @property
    @abc.abstractmethod
    def lengths(self) -> NDArray[np.int32]:
        """Tokens in each row; read-only. Widen to int64 before squaring."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def locate(self, row: int) -> str:
        """Where a row lies, for messages: "part-2.arrow, row 17"."""

    @abc.abstractmethod
    def read(self, row: int, start: int = 0, length: int | None = None) -> Row:
        """A copy of `length` tokens of a row from `start`; by default, up to its end."""

    @abc.abstractmethod
    def check_unchanged(self) -> None:
        """Raises InputError, naming the file, if the data has changed. One stat per file."""

    def _checked_row(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise InputError(f"there is no row {row}; the data has rows 0 to {len(self) - 1}")
        return int(row)

    def _checked_length(self, row: int, row_length: int, start: int, length: int | None) -> int:
        length = row_length - start if length is None else length
        if start < 0 or length < 0 or start + length > row_length:
            raise InputError(
                f"{self.locate(row)} has {row_length} tokens, "
                f"so tokens {start} to {start + length} cannot be read"
            )
        return int(length)


class FileDataset(Dataset):
    def __init__(self, ref: DatasetRef, shards: Sequence[Shard]) -> None:
        self.ref = ref
        self._shards = shards
        self._first_rows = [0, *itertools.accumulate(shard.summary.rows for shard in shards)]
        self.skipped_rows = sum(shard.summary.skipped_rows for shard in shards)
        used = [shard.summary for shard in shards if shard.summary.rows]
        self.has_tokens = all(summary.columns.tokens is not None for summary in used)
        self.format = ", ".join(dict.fromkeys(summary.format for summary in used))
        names = (name for summary in used for name in summary.columns.read)
        self.columns = tuple(dict.fromkeys(names))

    @functools.cached_property
    def lengths(self) -> NDArray[np.int32]:
        # Made on first use: ranks that only read rows never hold it.
        lengths = np.empty(len(self), "<i4")
        for shard, first in zip(self._shards, self._first_rows, strict=False):
            shard.copy_lengths(lengths[first : first + shard.summary.rows])
        lengths.flags.writeable = False
        return lengths

    def __len__(self) -> int:
        return self._first_rows[-1]

    def locate(self, row: int) -> str:
        shard, row_in_shard = self._find(row)
        return shard.locate(row_in_shard)

    def read(self, row: int, start: int = 0, length: int | None = None) -> Row:
        if not self.has_tokens:
            raise InputError(
                f"{self.ref.source.path} holds only lengths, which serve to plan but not to train; "
                "use tokenized data, or mock tokens with --sft-mock-dataset-config-json"
            )
        shard, row_in_shard = self._find(row)
        length = self._checked_length(row, shard.length(row_in_shard), start, length)
        return shard.read(row_in_shard, int(start), length)

    def check_unchanged(self) -> None:
        for shard in self._shards:
            for part in shard.parts:
                part.check_unchanged()

    def _find(self, row: int) -> tuple[Shard, int]:
        row = self._checked_row(row)
        number = bisect.bisect_right(self._first_rows, row) - 1
        return self._shards[number], row - self._first_rows[number]
