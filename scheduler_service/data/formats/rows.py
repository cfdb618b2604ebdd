"""Turns Arrow columns, from whatever file, into chunks of usable rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scheduler_service.data.formats.documents import Origin, TokenRows, find_documents
from scheduler_service.data.formats.lists import Lists, dtype_of, to_numpy, validity
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import MAX_LENGTH, Chunk, Columns

CHUNK_ROWS = 1 << 16
CHUNK_TOKENS = 1 << 20


def chunks_of(
    arrays: Mapping[str, pa.Array],
    columns: Columns,
    origin: Origin,
    source: DataSource,
    file: pa.Buffer | None = None,
) -> Iterator[Chunk]:
    """Chunks of bounded size. Tokens that lie in `file`, a map of the data file, stay there."""
    if len(origin.rows) == 0:
        return
    if columns.lengths is not None:
        numbers = arrays[columns.lengths]
        for start in range(0, len(numbers), CHUNK_ROWS):
            part, where = numbers[start : start + CHUNK_ROWS], origin.slice(start, CHUNK_ROWS)
            yield chunk_of_lengths(to_numpy(part), validity(part), columns, where)
        return
    tokens = Lists.of(arrays[columns.tokens or ""])
    companions = {name: Lists.of(arrays[name]) for name in columns.companions}
    byte = byte_in_file(tokens.values, file)
    reads_values = byte is None or bool(companions) or tokens.values.null_count > 0
    start = 0
    while start < len(origin.rows):
        offsets = tokens.offsets[start : start + CHUNK_ROWS + 1]
        count = len(offsets) - 1
        if reads_values and int(offsets[-1]) - int(offsets[0]) > CHUNK_TOKENS:
            count = max(int(offsets.searchsorted(offsets[0] + CHUNK_TOKENS)) - 1, 1)
        beside = {name: lists.slice(start, start + count) for name, lists in companions.items()}
        part = tokens.slice(start, start + count)
        yield _chunk_of_tokens(part, beside, columns, origin.slice(start, count), source, byte)
        start += count


def byte_in_file(values: pa.Array, file: pa.Buffer | None) -> int | None:
    """Where the first value lies in the file; None if it was decompressed or byte-swapped."""
    data = values.buffers()[1]
    if file is None or data is None or not 0 <= data.address - file.address < file.size:
        return None
    return int(data.address - file.address + values.offset * dtype_of(values.type).itemsize)


def chunk_of_lengths(
    lengths: NDArray[Any], valid: NDArray[np.bool_] | None, columns: Columns, origin: Origin
) -> Chunk:
    """Whole numbers of any type. Zero, null and NaN (pandas' null) are skipped."""
    usable = (lengths != 0) & (lengths == lengths)
    if valid is not None:
        usable &= valid
    wrong = (lengths < 0) | (lengths >= np.float64(MAX_LENGTH + 1))
    if lengths.dtype.kind == "f":
        wrong |= lengths != np.floor(lengths)
    if (wrong := wrong & usable).any():
        row = int(wrong.argmax())
        raise origin.error(
            row,
            f"the length is {lengths[row]}; lengths are whole numbers from 0 to {MAX_LENGTH:,}. "
            "Correct it, or pass another --column",
        )
    kept = lengths[usable].astype(np.int32)
    return Chunk(columns, kept, origin.numbers()[usable], len(lengths) - len(kept))


def chunk_in_place(
    lengths: NDArray[np.int64],
    positions: NDArray[np.int64],
    dtype: np.dtype[Any],
    columns: Columns,
    origin: Origin,
) -> Chunk:
    """Whole rows that start at `positions`, in bytes of the data file. Empty ones are skipped."""
    _check_not_too_long(lengths, origin)
    skipped = len(lengths) - int(np.count_nonzero(lengths))
    used = lengths > 0 if skipped else slice(None)
    return Chunk(columns, lengths[used], origin.numbers()[used], skipped, positions[used], dtype)


def _check_not_too_long(lengths: NDArray[np.int64], origin: Origin) -> None:
    if lengths.max() > MAX_LENGTH:
        raise origin.error(
            int(lengths.argmax()), f"{lengths.max():,} tokens exceed {MAX_LENGTH:,}; split the row"
        )


def _chunk_of_tokens(
    tokens: Lists,
    beside: Mapping[str, Lists],
    columns: Columns,
    origin: Origin,
    source: DataSource,
    byte: int | None,
) -> Chunk:
    lengths = tokens.lengths()
    dtype = dtype_of(tokens.values.type)
    if byte is not None and not beside and tokens.values.null_count == 0:
        positions = byte + tokens.offsets[:-1].astype(np.int64) * dtype.itemsize
        return chunk_in_place(lengths, positions, dtype, columns, origin)

    _check_not_too_long(lengths, origin)
    rows = TokenRows(columns.tokens or "", tokens, origin)
    found = find_documents(rows, beside, columns.named_masks, source.renumber_positions)
    chunk = Chunk(
        columns,
        found.lengths,
        source_rows=origin.numbers()[found.rows],
        skipped_rows=len(lengths) - int(np.count_nonzero(np.diff(found.rows, prepend=-1))),
        targets=found.targets,
        padding_tokens=len(rows.values) - int(found.lengths.sum()),
        corrected=found.unmarked_padding,
    )
    if byte is None or found.starts is None:
        return replace(chunk, tokens=rows.values if found.kept is None else rows.values[found.kept])
    positions = byte + (tokens.offsets[found.rows] + found.starts) * dtype.itemsize
    return replace(chunk, positions=positions, dtype=dtype)
