"""Arrow IPC files and streams. Uncompressed tokens are never read, only located."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from scheduler_service.data.digests import Advance
from scheduler_service.data.formats.columns import choose_columns
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import chunks_of
from scheduler_service.data.index import Chunk
from scheduler_service.data.shard import map_file
from scheduler_service.errors import InputError

FILE_MAGIC = b"ARROW1"


class IpcFile:
    """The record batches of a mapped IPC file or stream."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = map_file(path)
        self.buffer = pa.py_buffer(self._memory)
        self._input = pa.BufferReader(self.buffer)
        self._is_stream = self._memory[: len(FILE_MAGIC)] != FILE_MAGIC
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        self._reader = open_reader(self._input, options=pa.ipc.IpcReadOptions(use_threads=False))
        self.schema: pa.Schema = self._reader.schema

    def batches(self, advance: Advance) -> Iterator[pa.RecordBatch]:
        if not self._is_stream:
            count = self._reader.num_record_batches
            for number in range(count):
                yield self._reader.get_batch(number)
                advance(self.buffer.size // count)
            return
        end = self._input.tell()
        for batch in self._reader:
            start, end = end, self._input.tell()
            yield batch
            advance(end - start)
        # Arrow takes the end of the file for the end of the stream, and ignores what follows one.
        if self._input.tell() == end:
            raise InputError(
                f"{self._path} lacks the stream's end marker, so it is cut short or still being "
                "written; copy it again, or close its writer"
            )
        if self._memory[self._input.tell() : self._input.tell() + 4096].strip(b"\0"):
            raise InputError(
                f"{self._path} goes on after the stream's end marker; keep one stream to a file"
            )

    def release_pages(self) -> None:
        """Takes the pages read so far out of this process's memory."""
        self._memory.madvise(mmap.MADV_DONTNEED)


def read(path: Path, column: str | None, advance: Advance) -> Iterator[Chunk]:
    file = IpcFile(path)
    columns = choose_columns(path, {field.name: field.type for field in file.schema}, column)
    names = [columns.lengths or columns.tokens or "", *columns.companions]
    first = 0
    for batch in file.batches(advance):
        arrays = {name: batch.column(name) for name in names}
        for array in arrays.values():
            array.validate()
        origin = Origin(path, "row", range(first, first + len(batch)))
        first += len(batch)
        for chunk in chunks_of(arrays, columns, origin, file.buffer):
            yield chunk
            file.release_pages()
