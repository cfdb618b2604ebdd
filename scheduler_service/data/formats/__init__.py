"""The file formats. Each reader turns a file into chunks of usable rows for its index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from scheduler_service.data.digests import Advance
from scheduler_service.data.formats import arrow
from scheduler_service.data.index import Chunk
from scheduler_service.errors import InputError


@dataclass(frozen=True)
class Format:
    name: str
    row_word: str
    read: Callable[[Path, str | None, Advance], Iterator[Chunk]]


ARROW = Format("Arrow IPC", "row", arrow.read)


def detect(path: Path) -> Format:
    return ARROW


def read_chunks(
    format: Format, path: Path, column: str | None, advance: Advance
) -> Iterator[Chunk]:
    try:
        yield from format.read(path, column, advance)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is corrupt or incomplete ({error}); copy it again") from None
