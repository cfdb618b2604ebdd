"""The file formats. Each reader turns a file into chunks of usable rows for its index."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from scheduler_service.data.formats import arrow, jsonl, lengths, megatron
from scheduler_service.data.formats.text import line_blocks
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.cache import is_deletion
from scheduler_service.data.storage.discovery import format_by_name
from scheduler_service.data.storage.index import Chunk
from scheduler_service.data.storage.progress import Advance, ignore_progress
from scheduler_service.data.storage.trees import parts_of
from scheduler_service.errors import InputError


@dataclass(frozen=True)
class Format:
    name: str
    row_word: str
    read: Callable[[Path, DataSource, Advance], Iterator[Chunk]]

    def chunks(self, path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
        with explaining_damage(path, self):
            yield from self.read(path, source, advance)


ARROW = Format("Arrow IPC", "row", arrow.read_ipc)
PARQUET = Format("Parquet", "row", arrow.read_parquet)
MEGATRON = Format("Megatron", "row", megatron.read)
NPY = Format("NumPy", "row", lengths.read_npy)
JSONL = Format("JSON Lines", "line", jsonl.read)
CSV = Format("CSV", "line", lengths.read_csv)

_BY_MAGIC = {
    arrow.FILE_MAGIC: ARROW,
    b"\xff\xff\xff\xff": ARROW,
    b"PAR1": PARQUET,
    megatron.MAGIC: MEGATRON,
    b"\x93NUMPY": NPY,
}
_BINARY_BY_NAME = {"arrow": ARROW, "parquet": PARQUET, "megatron": MEGATRON, "npy": NPY}


def detect(path: Path) -> Format:
    """A file's format, by its content where that tells, and else by its name."""
    for part in reversed(parts_of(path)):
        with part.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{part} is a Git LFS pointer, not the data; run `git lfs pull`")
    for magic, format in _BY_MAGIC.items():
        if head.startswith(magic):
            return format
    if head.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a workbook; unpack it, or save it as CSV")
    named = format_by_name(path)
    if named in _BINARY_BY_NAME:
        if not head:
            raise InputError(f"{path} is empty, so it was never fully written; copy it again")
        return _BINARY_BY_NAME[named]
    if named is not None:
        return CSV if named == "csv" else JSONL
    with explaining_damage(path, CSV):
        _, lines = next(line_blocks(path, ignore_progress), (0, []))
    text = "".join(lines)
    if "\0" in text:
        raise InputError(
            f"{path} is binary, in no format that is read; use Arrow IPC, Parquet, "
            "Megatron .bin/.idx, .npy, or text as JSON Lines or CSV"
        )
    return JSONL if text.lstrip().startswith(("{", "[")) else CSV


@contextlib.contextmanager
def explaining_damage(path: Path, format: Format) -> Iterator[None]:
    """Turns what a library says about a damaged file into a message that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_deletion(error):
            raise
        cause = " ".join(str(error).split())
        raise InputError(
            f"{path} cannot be read as {format.name}: it is corrupt, cut short or in another "
            f"format ({cause}); write or copy it again"
        ) from None
