"""A NumPy array of lengths."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import CHUNK_ROWS, chunk_of_lengths
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import Chunk, Columns
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

_FIX = "save one length per row with numpy.save; tokens belong in Arrow or Parquet"


def read(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    column = source.column
    if column not in (None, "length"):
        raise InputError(f"{path} is one array of lengths, with no {column!r}; leave --column out")
    try:
        array = np.lib.format.open_memmap(path, "r")  # never unpickles
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a whole array of numbers ({error}); {_FIX}") from None
    if array.dtype.kind not in "iuf" or array.ndim == 0 or array.size != len(array):
        raise InputError(f"{path} holds {array.dtype} in shape {array.shape}; {_FIX}")
    origin = Origin(path, "row", range(len(array)))
    for start in range(0, len(array), CHUNK_ROWS):
        part = np.asarray(array[start : start + CHUNK_ROWS]).reshape(-1)
        yield chunk_of_lengths(
            part, None, Columns(lengths="length"), origin.slice(start, len(part))
        )
        advance(part.nbytes)
