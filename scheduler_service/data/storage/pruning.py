"""What the cache holds, and which of it to remove."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

KINDS = {
    "indexes": "lengths, masks and converted tokens",
    "objects": "files fetched from stores",
    "batches": "ends of batches in tokens",
    "digests": "digests of large files",
}
_ABANDONED_SECONDS = 3600  # a draft or lock untouched for so long has lost its process


class Entry(NamedTuple):
    path: Path
    kind: str
    size: int
    idle_seconds: float  # since it was read or written, as far as the file system notes that

    @property
    def is_leftover(self) -> bool:
        return self.path.suffix in (".tmp", ".lock")


def entries(base: Path) -> Iterator[Entry]:
    """The files of every cache version. Whatever else a user keeps in the folder is left out."""
    now = time.time()
    for path in (*base.glob("v*/*/*"), *base.glob("v*/objects/*/*")):
        version, kind, key, *_ = path.relative_to(base).parts
        if (
            re.fullmatch(r"v[0-9]+", version)
            and kind in KINDS
            and re.match(r"\.?[0-9a-f]{32}", key)
        ):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    status = path.stat()
                    used = max(status.st_atime, status.st_mtime)
                    yield Entry(path, kind, status.st_size, now - used)


def to_prune(found: Iterable[Entry], idle_seconds: float, max_bytes: float) -> Iterator[Entry]:
    """Abandoned leftovers, entries idle for too long, and the least used beyond `max_bytes`."""
    total = 0
    for entry in sorted(found, key=lambda entry: entry.idle_seconds):
        if entry.is_leftover:
            if entry.idle_seconds > _ABANDONED_SECONDS:
                yield entry
            continue
        total += entry.size
        if entry.idle_seconds > idle_seconds or total > max_bytes:
            yield entry


def remove(entry: Entry) -> None:
    entry.path.unlink(missing_ok=True)
    if entry.kind == "objects":
        with contextlib.suppress(OSError):  # its other part is still there
            entry.path.parent.rmdir()
