"""Arrow's two formats: IPC, as files or streams, and Parquet.

Uncompressed IPC tokens are only located, and stay in the data file. Others are decoded once, a
bounded batch at a time, and kept in the index.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from scheduler_service.data.formats.columns import choose_columns, types_of
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.lists import dtype_of
from scheduler_service.data.formats.rows import CHUNK_ROWS, CHUNK_TOKENS, chunk_in_place, chunks_of
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import MAX_LENGTH, ROWS_PER_RUN, Chunk, Columns, map_file
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

FILE_MAGIC = b"ARROW1"

# `dyncp prepare` states the version of its output under this key of the schema's metadata.
PREPARED_KEY = b"dyncp.prepared.version"
PREPARED_VERSION = 2  # with images; text is still written as version 1

_REPORT_BYTES = 1 << 26


class IpcFile:
    """The record batches of an IPC file or stream.

    If `mapped`, they point into `buffer`. Otherwise each is read into memory, which is safe even
    if someone truncates the file meanwhile.
    """

    def __init__(self, path: Path, *, mapped: bool = True) -> None:
        self._path = path
        self._memory = map_file(path) if mapped else None
        self.buffer = pa.py_buffer(self._memory or b"")
        self._input = pa.BufferReader(self.buffer) if mapped else pa.OSFile(str(path))
        self._is_stream = self._input.read(len(FILE_MAGIC)) != FILE_MAGIC
        self._input.seek(0)
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        self._reader = open_reader(self._input, options=pa.ipc.IpcReadOptions(use_threads=False))
        self.schema: pa.Schema = self._reader.schema

    def batches(self, advance: Advance) -> Iterator[pa.RecordBatch]:
        reported = 0
        for batch, done in self._stream_batches() if self._is_stream else self._file_batches():
            yield batch
            if done - reported > _REPORT_BYTES:
                advance(done - reported)
                reported = done
                self.release_pages()
        advance(self._input.size() - reported)

    def release_pages(self) -> None:
        """Takes the pages read so far out of this process's memory."""
        if self._memory:
            self._memory.madvise(mmap.MADV_DONTNEED)

    def _file_batches(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        count, size = self._reader.num_record_batches, self._input.size()
        for number in range(count):
            yield self._reader.get_batch(number), size * (number + 1) // count

    def _stream_batches(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        end = self._input.tell()
        for batch in self._reader:
            end = self._input.tell()
            yield batch, end
        # Arrow takes the end of the file for the end of the stream, and ignores what follows one.
        if self._input.tell() == end:
            raise InputError(
                f"{self._path} lacks the stream's end marker, so it is cut short or still being "
                "written; copy it again, or close its writer"
            )
        if self._input.read(4096).strip(b"\0"):
            raise InputError(
                f"{self._path} goes on after the stream's end marker; keep one stream to a file"
            )


class ParquetFile:
    """The record batches of a Parquet file."""

    def __init__(self, path: Path) -> None:
        self._size = path.stat().st_size
        # Without a buffer size, a column of a whole row group is read into memory at once.
        self._file = pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self.schema: pa.Schema = self._file.schema_arrow

    def batches(
        self, names: Sequence[str], advance: Advance, max_rows: int = CHUNK_ROWS
    ) -> Iterator[pa.RecordBatch]:
        metadata = self._file.metadata
        prefixes = tuple(f"{name}." for name in names)
        paths = [f"{metadata.schema.column(i).path}." for i in range(metadata.num_columns)]
        leaves = [i for i, path in enumerate(paths) if path.startswith(prefixes)]
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            # If a column's metadata is damaged, `group.column` below would abort the process.
            # Reading one row first raises an exception instead.
            next(self._file.iter_batches(1, [number], list(names), use_threads=False), None)
            # num_values counts empty and null rows too, so it serves as an estimate alone.
            values = max((group.column(i).num_values for i in leaves), default=0)
            size = min(max(CHUNK_TOKENS * group.num_rows // max(values, 1), 1), max_rows)
            rows = 0
            for batch in self._file.iter_batches(size, [number], list(names), use_threads=False):
                yield batch
                rows += len(batch)
                advance(self._size * len(batch) // max(metadata.num_rows, 1))
            if rows != group.num_rows:
                raise pa.ArrowInvalid(f"row group {number} has {rows} of {group.num_rows} rows")


def read_parquet(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    file = ParquetFile(path)
    columns = choose_columns(path, types_of(path, file.schema), source)
    first = 0
    for batch in file.batches(columns.read, advance):
        arrays = {name: batch.column(name) for name in columns.read}
        origin = Origin(path, "row", range(first, first + len(batch)))
        yield from chunks_of(arrays, columns, origin, source)
        first += len(batch)


def read_ipc(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    file = IpcFile(path)
    _check_prepared_version(path, file.schema)
    prepared = PREPARED_KEY in (file.schema.metadata or {})
    columns = choose_columns(path, types_of(path, file.schema), source, prepared=prepared)
    names = columns.read
    gathered = _SmallBatches(path, columns, file)
    first = 0
    for batch in file.batches(advance):
        if not gathered.take(batch, first):
            yield from gathered.flush()
            arrays = {name: batch.column(name) for name in names}
            for array in arrays.values():
                array.validate()
            origin = Origin(path, "row", range(first, first + len(batch)))
            chunks = chunks_of(arrays, columns, origin, source, file.buffer)
            for number, chunk in enumerate(chunks):
                yield chunk
                if number % 4 == 3:
                    file.release_pages()
                    advance(0)
        elif gathered.rows >= CHUNK_ROWS:
            yield from gathered.flush()
        first += len(batch)
    yield from gathered.flush()


def _check_prepared_version(path: Path, schema: pa.Schema) -> None:
    version = (schema.metadata or {}).get(PREPARED_KEY, b"1").decode(errors="replace")
    if not version.isdecimal() or int(version) > PREPARED_VERSION:
        raise InputError(
            f"{path} was written by a newer `dyncp prepare` (format {version}; this release reads "
            f"up to {PREPARED_VERSION}); upgrade dyncp, or prepare the data again"
        )


class _SmallBatches:
    """Gathers the lengths of plain token lists, to treat many batches in one pass.

    Hugging Face writes batches of 1,000 rows, for which NumPy's cost per call would dominate.
    """

    def __init__(self, path: Path, columns: Columns, file: IpcFile) -> None:
        self._path, self._columns = path, columns
        self._start, self._size = file.buffer.address, file.buffer.size
        self._index = file.schema.get_field_index(columns.read[0])
        type = file.schema.field(self._index).type
        self._plain = isinstance(type, pa.ListType | pa.LargeListType) and not columns.companions
        self._dtype = dtype_of(type.value_type if self._plain else pa.int8())
        self._offset_type = np.dtype("i8" if isinstance(type, pa.LargeListType) else "i4")
        self._lengths: list[NDArray[Any]] = []
        self._runs: list[tuple[int, int]] = []  # the first row in the file, and its byte
        self.rows = 0

    def take(self, batch: pa.RecordBatch, first: int) -> bool:
        """False for a batch that is large, has nulls, or is not stored as it is used."""
        count = len(batch)
        if not self._plain or not 0 < count < CHUNK_ROWS:
            return False
        lists = batch.column(self._index)
        lists.validate()
        null_rows, offset_buffer, null_tokens, tokens = lists.buffers()
        byte = -1 if tokens is None else tokens.address - self._start
        if null_rows is not None or null_tokens is not None or not 0 <= byte < self._size:
            return False
        offsets = np.frombuffer(offset_buffer, self._offset_type, count + 1)
        self._lengths.append(offsets[1:] - offsets[:-1])
        for row in range(0, count, ROWS_PER_RUN):
            self._runs.append((first + row, byte + offsets.item(row) * self._dtype.itemsize))
        self.rows += count
        return True

    def flush(self) -> Iterator[Chunk]:
        if not self.rows:
            return
        lengths, dtype = np.concatenate(self._lengths), self._dtype
        if (shortest := lengths.min()) < 0:
            raise pa.ArrowInvalid("a list's offsets are out of order")
        source_rows, positions = np.array(self._runs, np.int64).T
        first = int(source_rows[0])
        firsts = source_rows - first
        self._lengths, self._runs, self.rows = [], [], 0
        if shortest > 0 and lengths.max() <= MAX_LENGTH:
            yield Chunk(self._columns, lengths, source_rows, 0, positions, dtype, firsts=firsts)
            return
        # Empty rows break the runs, so every row needs its position.
        before = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
        before += np.repeat(positions - before[firsts], np.diff(firsts, append=len(lengths)))
        origin = Origin(self._path, "row", range(first, first + len(lengths)))
        yield chunk_in_place(lengths, before, dtype, self._columns, origin)
