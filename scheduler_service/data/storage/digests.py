"""Digests of whole files, remembered for as long as a file stays untouched."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import xxhash

from scheduler_service.data.storage.cache import Cache
from scheduler_service.data.storage.progress import Advance, ignore_progress
from scheduler_service.errors import InputError

_BLOCK_BYTES = 1 << 18
_WORTH_REMEMBERING_BYTES = 1 << 20


class Stamp(NamedTuple):
    """Changes when a file is written. A program can set mtime back, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = os.stat(path)  # noqa: PTH116  (on the path of every row that is read)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(
    path: Path, cache: Cache, advance: Advance = ignore_progress, *, skip_last: int = 0
) -> tuple[str, Stamp]:
    """The digest of all but the `skip_last` bytes of a file, and the stamp it holds for."""
    stamp = Stamp.of(path)
    size = stamp.size - skip_last
    if stamp.size < _WORTH_REMEMBERING_BYTES:
        return _hash(path, stamp, size, advance), stamp
    memo = _memo(path, stamp, cache)

    def build() -> str:
        digest = _hash(path, stamp, size, advance)
        remember(path, stamp, digest, cache)
        return digest

    return cache.once(memo, lambda: _recall(memo), build, lambda: advance(0)), stamp


def remember(path: Path, stamp: Stamp, digest: str, cache: Cache) -> None:
    """Spares later openings a pass over the file. A read-only cache merely loses that."""
    if stamp.size >= _WORTH_REMEMBERING_BYTES:
        with contextlib.suppress(InputError), cache.writing(_memo(path, stamp, cache)) as file:
            file.write(digest.encode())


def check_not_written(path: Path, stamp: Stamp) -> None:
    if Stamp.of(path) != stamp:
        raise InputError(f"{path} is still being written; try again once it is complete")


def _memo(path: Path, stamp: Stamp, cache: Cache) -> Path:
    return cache.entry("digests", os.path.realpath(path), *stamp)


def _recall(memo: Path) -> str | None:
    try:
        text = memo.read_text("latin-1")
    except OSError:
        return None
    return text if re.fullmatch(r"[0-9a-f]{32}", text) else None


def _hash(path: Path, stamp: Stamp, size: int, advance: Advance) -> str:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 1.0 if stamp.ctime_ns % 10**9 == 0 else 0.01
    age = time.time() - stamp.ctime_ns / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    state = xxhash.xxh3_128()
    block = memoryview(bytearray(min(_BLOCK_BYTES, max(size, 0))))
    with path.open("rb", buffering=0) as file:
        while size > 0 and (count := file.readinto(block[:size])):
            state.update(block[:count])
            size -= count
            advance(count)
    check_not_written(path, stamp)
    return state.hexdigest()
