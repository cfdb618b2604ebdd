"""Parquet. Its tokens are encoded, so they are decoded once, a bounded batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scheduler_service.data.formats.columns import choose_columns, types_of
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import CHUNK_ROWS, CHUNK_TOKENS, chunks_of
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import Chunk
from scheduler_service.data.storage.progress import Advance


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
            # Reading raises on damaged column metadata, where looking at it aborts the process.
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


def read(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    file = ParquetFile(path)
    columns = choose_columns(path, types_of(path, file.schema), source)
    first = 0
    for batch in file.batches(columns.read, advance):
        arrays = {name: batch.column(name) for name in columns.read}
        origin = Origin(path, "row", range(first, first + len(batch)))
        yield from chunks_of(arrays, columns, origin, source)
        first += len(batch)
