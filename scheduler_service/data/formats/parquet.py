"""Parquet. Its tokens are encoded, so they are decoded once, a bounded batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scheduler_service.data.digests import Advance
from scheduler_service.data.formats.columns import choose_columns, types_of
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import CHUNK_ROWS, CHUNK_TOKENS, chunks_of
from scheduler_service.data.index import Chunk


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
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            # num_values counts empty and null rows too, so it serves as an estimate alone.
            values = max(group.column(i).num_values for i in range(group.num_columns))
            rows = min(max(CHUNK_TOKENS * group.num_rows // max(values, 1), 1), max_rows)
            for batch in self._file.iter_batches(rows, [number], list(names), use_threads=False):
                yield batch
                advance(self._size * len(batch) // metadata.num_rows)


def read(path: Path, column: str | None, advance: Advance) -> Iterator[Chunk]:
    file = ParquetFile(path)
    columns = choose_columns(path, types_of(path, file.schema), column)
    first = 0
    for batch in file.batches(columns.read, advance):
        arrays = {name: batch.column(name) for name in columns.read}
        yield from chunks_of(arrays, columns, Origin(path, "row", range(first, first + len(batch))))
        first += len(batch)
