"""Lines of a text file, however it was saved: any Unicode encoding, line end or compression."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from scheduler_service.data.storage.progress import Advance

_BLOCK_CHARACTERS = 1 << 21
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\x04\x22\x4d\x18": "lz4",
}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[tuple[TextIO, Callable[[], int]]]:
    """The text, and a function that says how many bytes of the file have been read.

    Bytes that are not UTF-8 become lone surrogates: they matter only in a field that is used.
    """
    with path.open("rb") as raw:
        head = raw.read(4)
        raw.seek(0)
        codec = next((c for magic, c in _COMPRESSIONS.items() if head.startswith(magic)), None)
        content = io.BufferedReader(pa.input_stream(raw, codec))
        encoding = json.detect_encoding(content.peek(4))
        yield io.TextIOWrapper(content, encoding, "surrogateescape"), raw.tell


def line_blocks(path: Path, advance: Advance) -> Iterator[tuple[int, list[str]]]:
    """Blocks of whole lines, each with the number of its first line, counting from 1."""
    with open_text(path) as (text, bytes_read):
        number, done = 1, 0
        while lines := text.readlines(_BLOCK_CHARACTERS):
            yield number, lines
            number += len(lines)
            advance(bytes_read() - done)
            done = bytes_read()


def trimmed(line: str) -> str:
    """Without white space, the mark that `cat` carries over, and the end marker of DOS."""
    return line.strip().strip("\ufeff\x1a").strip()
