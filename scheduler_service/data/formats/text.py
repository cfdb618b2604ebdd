"""Lines of a text file, however it was saved: any Unicode encoding, line end or compression."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from scheduler_service.data.digests import Advance

_BLOCK_CHARACTERS = 1 << 21
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\x04\x22\x4d\x18": "lz4",
}
_ENCODINGS = {  # UTF-32's marks begin like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def line_blocks(path: Path, advance: Advance) -> Iterator[tuple[int, list[str]]]:
    """Blocks of whole lines, each with the number of its first line, counting from 1.

    Bytes that are not UTF-8 become lone surrogates: they matter only in a field that is used.
    """
    with pa.OSFile(str(path)) as raw:
        head = raw.read_at(4, 0)
        raw.seek(0)
        codec = next((c for magic, c in _COMPRESSIONS.items() if head.startswith(magic)), None)
        content = io.BufferedReader(raw if codec is None else pa.CompressedInputStream(raw, codec))
        text = io.TextIOWrapper(content, _encoding(content.peek(4)), "surrogateescape")
        number, done = 1, 0
        while lines := text.readlines(_BLOCK_CHARACTERS):
            yield number, lines
            number += len(lines)
            advance(raw.tell() - done)
            done = raw.tell()


def trimmed(line: str) -> str:
    """Without white space, the mark that `cat` carries over, and the end marker of DOS."""
    return line.strip().strip("\ufeff\x1a").strip()


def _encoding(head: bytes) -> str:
    for mark, encoding in _ENCODINGS.items():
        if head.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in head[:4]]
    if zeros in ([True, False] * 2, [False, True] * 2):  # ASCII in UTF-16, with no mark
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8-sig"
