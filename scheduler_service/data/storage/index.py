"""One file's index: each row's length, and where its tokens and its loss mask lie.

An index is a single file in the cache:

    payload   tokens that cannot be mapped where they are, and loss masks as bits
    lengths   int32, one per usable row
    runs      RUN records
    summary   JSON, then its size as 8 bytes
    digest    of all the above, as 32 hex digits

A run is a stretch of rows that lie one after another, so positions cost next to nothing and the
index takes about four bytes a row.
"""

from __future__ import annotations

import bisect
import itertools
import json
import mmap
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from scheduler_service.data.storage.cache import Cache, Stamp

RUN = np.dtype(
    [
        ("row", "<i8"),  # the run's first row, counting only usable rows
        ("source_row", "<i8"),  # the same row, counting empty and null rows too
        ("token_byte", "<i8"),
        ("mask_bit", "<i8"),  # in the payload; -1 when every token is a target
        ("dtype", "S3"),
        ("converted", "?"),  # whether token_byte is in the payload, or in the data file
    ]
)
MAX_LENGTH = 2**31 - 1

# Raise this whenever an index's layout or the reading of some file changes. It is part of the keys
# of indexes and of batch boundaries, so that no cache brings back an earlier reading.
INDEX_VERSION = 2

ROWS_PER_RUN = 1024  # a read adds up this many lengths at most
_DIGEST_BYTES = 32
_COPY_ROWS = 1 << 23


@dataclass(frozen=True)
class Columns:
    """What was read from a file. With `lengths` set, `tokens` is named but left unread."""

    tokens: str | None = None
    lengths: str | None = None
    companions: tuple[str, ...] = ()  # masks, and boundaries of packed documents
    named_masks: tuple[str, ...] = ()  # those of the companions that only --mask-column made so
    ignored: tuple[str, ...] = ()  # those that would be companions but for --ignore-column
    rejected: str | None = None  # the other half of each preference pair
    passed_over: tuple[str, ...] = field(default=(), compare=False)

    @property
    def read(self) -> tuple[str, ...]:
        """The columns whose values are used, the main one first."""
        return (self.lengths,) if self.lengths else (self.tokens or "", *self.companions)


@dataclass(frozen=True)
class Chunk:
    """Consecutive usable rows, as a format's reader hands them over.

    Tokens are given either by `positions` and `dtype`, in bytes of the data file, or as
    `tokens`, end to end. A source of lengths gives neither. A reader that knows its runs lists
    their first rows in `firsts`, and gives `source_rows` and `positions` for those alone.
    """

    columns: Columns
    lengths: NDArray[np.integer[Any]]  # each from 1 to MAX_LENGTH
    source_rows: NDArray[np.int64]
    skipped_rows: int
    positions: NDArray[np.int64] | None = None
    dtype: np.dtype[Any] | None = None
    tokens: NDArray[np.integer[Any]] | None = None
    targets: NDArray[np.bool_] | None = None  # end to end
    firsts: NDArray[np.int64] | None = None
    padding_tokens: int = 0
    corrected: bool = False  # release 0.1 found other rows here, so the fingerprint must differ


@dataclass(frozen=True)
class Summary:
    format: str
    row_word: str  # what messages call a source row: "row", "line" or "document"
    columns: Columns
    rows: int
    skipped_rows: int
    payload_bytes: int
    runs: int
    padding_tokens: int
    corrected: bool
    lengths_digest: str


def read_summary(entry: Path, cache: Cache) -> tuple[Summary, Stamp] | None:
    found = read_footer(entry, cache)
    return (_summary_of(found[0]), found[1]) if found else None


def read_footer(entry: Path, cache: Cache) -> tuple[dict[str, Any], Stamp] | None:
    """The footer and stamp of a sound entry; None for one that is absent, cut short or corrupt."""
    try:
        digest, stamp = cache.digest(entry, skip_last=_DIGEST_BYTES)
        with map_file(entry) as memory:
            is_sound = memory[-_DIGEST_BYTES:] == digest.encode()
            return (footer_in(memory), stamp) if is_sound else None
    except (OSError, ValueError):
        return None


def footer_in(memory: mmap.mmap) -> dict[str, Any]:
    """What `DigestedOutput.finish` was given."""
    end = len(memory) - _DIGEST_BYTES - 8
    return dict(json.loads(memory[end - int.from_bytes(memory[end : end + 8], "little") : end]))


def _summary_of(fields: dict[str, Any]) -> Summary:
    columns = fields["columns"]
    columns |= {key: tuple(value) for key, value in columns.items() if isinstance(value, list)}
    return Summary(**{**fields, "columns": Columns(**columns)})


class MappedIndex:
    """An index that `read_summary` has found sound."""

    def __init__(self, entry: Path) -> None:
        self.memory = map_file(entry)
        summary = _summary_of(footer_in(self.memory))
        self.lengths = np.frombuffer(self.memory, "<i4", summary.rows, summary.payload_bytes)
        runs_byte = summary.payload_bytes + self.lengths.nbytes
        self._runs = np.frombuffer(self.memory, RUN, summary.runs, runs_byte)
        self._first_rows = self._runs["row"]

    def run_of(self, row: int) -> tuple[int, int, int, int, bytes, bool]:
        """The fields of the RUN that holds a row."""
        # np.searchsorted would first copy the whole strided column.
        record = self._runs[bisect.bisect_right(self._first_rows, row) - 1]
        return cast("tuple[int, int, int, int, bytes, bool]", record.item())

    def run_rows(self) -> Iterable[tuple[int, int]]:
        """Each run's first row, and the row after its last."""
        return itertools.pairwise([*self._first_rows.tolist(), len(self.lengths)])

    def source_rows(self) -> NDArray[np.int64]:
        """The number that each usable row has in the file."""
        rows = np.diff(self._first_rows, append=len(self.lengths))
        skipped = np.repeat(self._runs["source_row"] - self._first_rows, rows)
        return np.asarray(skipped + np.arange(len(self.lengths)), np.int64)

    def copy_lengths(self, out: NDArray[np.int32]) -> None:
        """Lets go of mapped pages as it goes, so as not to hold the lengths twice."""
        for start in range(0, len(out), _COPY_ROWS):
            out[start : start + _COPY_ROWS] = self.lengths[start : start + _COPY_ROWS]
            self.memory.madvise(mmap.MADV_DONTNEED)


def map_file(path: Path) -> mmap.mmap:
    """A read-only map, which closes when the last reference to it goes."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def write_index(
    entry: Path, cache: Cache, chunks: Iterable[Chunk], format: str, row_word: str
) -> tuple[Summary, Stamp]:
    """Writes the index of a file's chunks, holding only lengths and runs in memory."""
    with cache.writing(entry) as file:
        output = DigestedOutput(file)
        lengths: list[NDArray[np.int32]] = []
        runs: list[NDArray[np.void]] = []
        passed_over: dict[str, None] = {}
        columns, lengths_digest = Columns(), xxhash.xxh3_128()
        rows, skipped_rows, padding_tokens, corrected = 0, 0, 0, False
        for chunk in chunks:
            columns = chunk.columns
            passed_over |= dict.fromkeys(columns.passed_over)
            skipped_rows += chunk.skipped_rows
            padding_tokens += chunk.padding_tokens
            corrected |= chunk.corrected
            if len(chunk.lengths):
                runs.append(_store(chunk, rows, output))
                lengths.append(np.ascontiguousarray(chunk.lengths, "<i4"))
                lengths_digest.update(lengths[-1].data)
                rows += len(chunk.lengths)
        summary = Summary(
            format=format,
            row_word=row_word,
            columns=replace(columns, passed_over=tuple(passed_over)),
            rows=rows,
            skipped_rows=skipped_rows,
            payload_bytes=output.size,
            runs=sum(map(len, runs)),
            padding_tokens=padding_tokens,
            corrected=corrected,
            lengths_digest=lengths_digest.hexdigest(),
        )
        for array in (*lengths, *runs):
            output.write(array)
        digest = output.finish(asdict(summary))
    stamp = Stamp.of(entry)
    cache.remember_digest(entry, stamp, digest)
    return summary, stamp


def _store(chunk: Chunk, first_row: int, output: DigestedOutput) -> NDArray[np.void]:
    """Writes a chunk's share of the payload, and returns its runs."""
    firsts = _run_firsts(chunk) if chunk.firsts is None else chunk.firsts
    given = firsts if chunk.firsts is None else slice(None)
    tokens_before = np.zeros(len(firsts), np.int64)
    if chunk.tokens is not None or chunk.targets is not None:
        tokens_before[1:] = np.add.reduceat(chunk.lengths, firsts, dtype=np.int64)[:-1].cumsum()

    runs = np.zeros(len(firsts), RUN)
    runs["row"] = first_row + firsts
    runs["source_row"] = chunk.source_rows[given]
    runs["mask_bit"] = -1
    if chunk.positions is not None and chunk.dtype is not None:
        runs["token_byte"], runs["dtype"] = chunk.positions[given], chunk.dtype.str
    elif chunk.tokens is not None:
        tokens = _narrowed(chunk.tokens)
        runs["token_byte"] = output.write(tokens) + tokens_before * tokens.itemsize
        runs["dtype"], runs["converted"] = tokens.dtype.str, True
    if chunk.targets is not None and not chunk.targets.all():
        runs["mask_bit"] = 8 * output.write(np.packbits(chunk.targets)) + tokens_before
    return runs


def _run_firsts(chunk: Chunk) -> NDArray[np.int64]:
    starts_run = np.empty(len(chunk.lengths), np.bool_)
    np.not_equal(np.diff(chunk.source_rows), 1, out=starts_run[1:])
    if chunk.positions is not None and chunk.dtype is not None:
        row_bytes = np.multiply(chunk.lengths[:-1], chunk.dtype.itemsize, dtype=np.int64)
        starts_run[1:] |= np.diff(chunk.positions) != row_bytes
    starts_run[::ROWS_PER_RUN] = True
    return np.flatnonzero(starts_run)


def _narrowed(tokens: NDArray[np.integer[Any]]) -> NDArray[np.integer[Any]]:
    """Most writers store 64-bit ids, of which half or a quarter is enough."""
    least, most = int(tokens.min()), int(tokens.max())
    for dtype in (np.uint8, np.uint16, np.int32):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return tokens.astype(dtype, copy=False)
    return tokens


class DigestedOutput:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._state = xxhash.xxh3_128()
        self.size = 0

    def write(self, array: NDArray[Any], align: int = 4) -> int:
        """Appends an array, pads to a multiple of `align` bytes, and says where it began."""
        start = self.size
        for data in (np.ascontiguousarray(array).view(np.uint8).data, bytes(-array.nbytes % align)):
            self._file.write(data)
            self._state.update(data)
            self.size += len(data)
        return start

    def finish(self, footer: dict[str, Any]) -> str:
        """Appends a footer of JSON and the digest of everything, which it returns."""
        text = json.dumps(footer).encode()
        self.write(np.frombuffer(text + len(text).to_bytes(8, "little"), np.uint8), align=1)
        digest = self._state.hexdigest()
        self._file.write(digest.encode())
        self._file.flush()
        if self.size > 1 << 19:  # a large index is not digested again, so it must survive a crash
            os.fsync(self._file.fileno())
        return digest
