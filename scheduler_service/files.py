"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that becomes `path` in one step if the block ends well, and else vanishes.

    If `durable`, its content is on disk before it takes the name. Faults are OSErrors.
    """
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex[:12]}.tmp"
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def drafts_of(path: Path) -> list[Path]:
    """What writers of `path` are filling, or left behind when they were killed."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.*.tmp"))
