"""Megatron's indexed datasets: tokens end to end in a .bin file, and their index in an .idx file.

The index lists sequences, and groups them into documents. A row is a document, as sentence
splitting makes several sequences of one.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scheduler_service.data.formats.rows import CHUNK_ROWS
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import MAX_LENGTH, Chunk, Columns, map_file
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

MAGIC = b"MMIDIDX\0\0"

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document boundaries
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    column = source.column
    if column not in (None, "documents", "sequences"):
        raise InputError(
            f"{path} has no column {column!r}; for Megatron data, --column is documents "
            "(the default) or sequences"
        )
    memory = map_file(path)
    dtype, count, boundary_count = _header(path, memory)
    sizes = np.frombuffer(memory, "<i4", count, _HEADER.size)
    pointers = np.frombuffer(memory, "<i8", count, _HEADER.size + 4 * count)
    boundaries = np.frombuffer(memory, "<i8", boundary_count, _HEADER.size + 12 * count)
    by_document = column != "sequences" and boundary_count > 1
    if by_document and (boundaries[0] != 0 or boundaries[-1] != count):
        raise _damaged(path, "its documents leave out some sequences (try --column sequences)")
    columns = Columns(tokens="documents" if by_document else "sequences")
    rows = boundary_count - 1 if by_document else count
    tokens_file = path.with_suffix(".bin")
    end = 0
    for first in range(0, rows, CHUNK_ROWS):
        stop = min(first + CHUNK_ROWS, rows)
        bounds = boundaries[first : stop + 1] if by_document else np.arange(first, stop + 1)
        if (np.diff(bounds) < 0).any() or bounds[-1] > count:
            raise _damaged(path, "its documents are out of order")
        sequences = slice(bounds[0], bounds[-1])
        ends = np.cumsum(sizes[sequences], dtype=np.int64) * dtype.itemsize
        edges = end + np.concatenate(([0], ends))
        if sizes[sequences].min(initial=0) < 0 or (edges[:-1] != pointers[sequences]).any():
            raise _damaged(path, "its pointers do not follow from its lengths")
        positions = edges[bounds - bounds[0]]
        lengths = np.diff(positions) // dtype.itemsize
        if lengths.max() > MAX_LENGTH:
            raise _damaged(
                path, f"a document has {lengths.max():,} tokens (try --column sequences)"
            )
        used = np.flatnonzero(lengths)
        skipped = len(lengths) - len(used)
        yield Chunk(columns, lengths[used], first + used, skipped, positions[used], dtype)
        advance(int(edges[-1]) - end + len(memory) * len(lengths) // rows)
        end = int(edges[-1])
        memory.madvise(mmap.MADV_DONTNEED)
    if (size := tokens_file.stat().st_size) != end:
        raise InputError(
            f"{tokens_file} has {size:,} bytes, but {path.name} describes {end:,}; "
            "it is cut short or belongs to another index, so copy both again"
        )


def _header(path: Path, memory: mmap.mmap) -> tuple[np.dtype[np.generic], int, int]:
    if path.suffix != ".idx":
        raise InputError(f"{path} is a Megatron index; name it .idx, beside its .bin file")
    if len(memory) < _HEADER.size or memory[: len(MAGIC)] != MAGIC:
        raise _damaged(path, "it does not begin as a memory-mapped Megatron index")
    _, version, type_code, count, boundary_count = _HEADER.unpack_from(memory)
    if version != 1:
        raise _damaged(path, f"it has version {version}, and only version 1 is read")
    if type_code not in _TOKEN_TYPES:
        raise _damaged(path, f"its token type has code {type_code}, which is not an integer type")
    size = _HEADER.size + 12 * count + 8 * boundary_count
    if count and len(memory) == size + count:
        if np.frombuffer(memory, np.int8, count, size).any():
            raise _damaged(path, "it is multimodal, and only text is read")
    elif len(memory) != size:
        raise _damaged(path, f"it has {len(memory):,} bytes where its header calls for {size:,}")
    return np.dtype(_TOKEN_TYPES[type_code]), count, boundary_count


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} cannot be used: {cause}; preprocess or copy the data again")
