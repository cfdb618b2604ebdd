"""An opened dataset: its lengths, and its rows by number."""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from scheduler_service.data.shard import Row, Shard
from scheduler_service.data.source import DatasetRef
from scheduler_service.data.storage.discovery import NOT_DATA
from scheduler_service.data.stored_visuals import COLUMN, StoredVisual, VisualIndex, keys_of
from scheduler_service.errors import InputError
from scheduler_service.text import listed, plain


@dataclass(frozen=True)
class PassedOver:
    """What lies beside the data and was not used. Iterating gives printable lines about it."""

    path: str = ""
    files: Mapping[str, str] = field(default_factory=dict)  # the reason, by relative name
    columns: Sequence[str] = ()
    named_like_held_out: Sequence[str] = ()  # files and folders that were used all the same

    def __iter__(self) -> Iterator[str]:
        topics: dict[str, list[str]] = {}
        for name, reason in self.files.items():
            if reason != NOT_DATA:
                topics.setdefault(f"files passed over ({reason})", []).append(name)
        topics["columns passed over"] = list(self.columns)
        topics["used, as these names are not a split's"] = list(self.named_like_held_out)
        for topic, names in topics.items():
            if names:
                yield plain(f"{self.path}: {topic}: {listed(names, 5)}")


class Dataset(abc.ABC):
    """Rows are numbered from 0 and leave out empty and null ones. Thread-safe."""

    ref: DatasetRef
    skipped_rows: int
    has_tokens: bool
    format: str  # for people to read
    columns: tuple[str, ...]  # those in use: tokens or lengths, then any masks and boundaries
    padding_tokens = 0  # that the files held, and that were removed from the rows
    passed_over = PassedOver()
    paired = False  # if so, row 2i is the chosen side of a preference pair and 2i + 1 the rejected
    processor_record: Mapping[str, Any] | None = None  # of data that was prepared with images

    @property
    def visual_index(self) -> VisualIndex | None:
        """Internal. None if no row has an image or a video."""
        return None

    def stored_visuals(self, row: int) -> list[StoredVisual]:
        """Internal. The row's images and videos, as `dyncp prepare` recorded them."""
        return []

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

    def outline(self) -> list[tuple[str, int, str]]:
        """For each file: its name, its count of rows, and a digest of their lengths."""
        return [("the data", len(self), xxhash.xxh3_128_hexdigest(self.lengths.tobytes()))]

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
        self.padding_tokens = sum(shard.summary.padding_tokens for shard in shards)
        used = [shard.summary for shard in shards if shard.summary.rows]
        self.has_tokens = all(summary.columns.tokens is not None for summary in used)
        self.format = ", ".join(dict.fromkeys(summary.format for summary in used))
        names = (name for summary in used for name in summary.columns.read)
        self.columns = tuple(dict.fromkeys(names))
        self.processor_record = _common_record(ref, shards)
        self.columns += (COLUMN,) if self.processor_record else ()

    @functools.cached_property
    def visual_index(self) -> VisualIndex | None:
        parts = [
            (keys_of(rows, own["start"]), keys_of(rows, own["stop"]), own["pieces"], own["patches"])
            for shard, first in zip(self._shards, self._first_rows, strict=False)
            if (own := shard.visual_arrays()) and len(rows := first + own["row"])
        ]
        return VisualIndex(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def stored_visuals(self, row: int) -> list[StoredVisual]:
        shard, row_in_shard = self._find(row)
        return shard.stored_visuals(row_in_shard)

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
                f"{plain(self.ref.source.path)} holds only lengths, which serve to plan but not to "
                "train; use tokenized data, or mock tokens with --sft-mock-dataset-config-json"
            )
        shard, row_in_shard = self._find(row)
        return shard.read(
            row_in_shard, int(start), lambda whole: self._checked_length(row, whole, start, length)
        )

    def check_unchanged(self) -> None:
        for shard in self._shards:
            shard.check_unchanged()

    def outline(self) -> list[tuple[str, int, str]]:
        return [
            (each.name, each.summary.rows, each.summary.lengths_digest) for each in self._shards
        ]

    def _find(self, row: int) -> tuple[Shard, int]:
        row = self._checked_row(row)
        number = bisect.bisect_right(self._first_rows, row) - 1
        return self._shards[number], row - self._first_rows[number]


class PairDataset(Dataset):
    """Preference pairs, from two columns of the same files.

    Attributes:
        files: For each file, its chosen and its rejected side.
    """

    paired = True

    def __init__(self, ref: DatasetRef, chosen: Sequence[Shard], rejected: Sequence[Shard]) -> None:
        self.ref, self.files = ref, list(zip(chosen, rejected, strict=True))
        for sides in self.files:
            _check_pairs(*sides)
        self._sides = first, second = FileDataset(ref, chosen), FileDataset(ref, rejected)
        self.skipped_rows, self.has_tokens, self.format = first.skipped_rows, True, first.format
        self.columns = first.columns + second.columns
        self.padding_tokens = first.padding_tokens + second.padding_tokens

    @functools.cached_property
    def lengths(self) -> NDArray[np.int32]:
        lengths = np.stack([side.lengths for side in self._sides], axis=1).reshape(-1)
        lengths.flags.writeable = False
        return lengths

    def __len__(self) -> int:
        return 2 * len(self._sides[0])

    def locate(self, row: int) -> str:
        pair, side = divmod(self._checked_row(row), 2)
        return f"{self._sides[side].locate(pair)} ({('chosen', 'rejected')[side]})"

    def read(self, row: int, start: int = 0, length: int | None = None) -> Row:
        pair, side = divmod(self._checked_row(row), 2)
        return self._sides[side].read(pair, start, length)

    def check_unchanged(self) -> None:
        self._sides[0].check_unchanged()

    def outline(self) -> list[tuple[str, int, str]]:
        sides = zip(*(side.outline() for side in self._sides), strict=True)
        return [(name, 2 * rows, one + other) for (name, rows, one), (_, _, other) in sides]


def _common_record(ref: DatasetRef, shards: Sequence[Shard]) -> Mapping[str, Any] | None:
    """The processor's, of the files that have one."""
    records = [(shard.name, record) for shard in shards if (record := shard.processor_record())]
    for name, record in records[1:]:
        if record != records[0][1]:
            raise InputError(
                f"{ref.source.path}: {records[0][0]} and {name} were prepared with different "
                "processors or --max-pixels; open them as two datasets"
            )
    return records[0][1] if records else None


def _check_pairs(chosen: Shard, rejected: Shard) -> None:
    one, other = chosen.source_rows(), rejected.source_rows()
    packed = np.concatenate([rows[1:][np.diff(rows) == 0] for rows in (one, other)])
    for rows, fault in (
        (packed, "a side is packed"),
        (np.setxor1d(one, other), "one side is empty"),
    ):
        if len(rows):
            raise InputError(
                f"{chosen.name}, {chosen.summary.row_word} {rows.min()}: {fault}; "
                "give each pair one chosen and one rejected sample, or remove it"
            )
