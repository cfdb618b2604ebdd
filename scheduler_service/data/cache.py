"""The cache folder. Anything in it can be rebuilt, and many processes may fill it at once."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from scheduler_service.errors import InputError

# Raise this whenever an entry's layout or meaning changes. Each version has a folder of its own,
# so releases that share a cache never read each other's entries.
CACHE_VERSION = 1

_LOCK_PATIENCE_SECONDS = 120.0
_log = logging.getLogger(__name__)

CacheDir = str | os.PathLike[str] | None


class Cache:
    def __init__(self, folder: CacheDir = None) -> None:
        chosen = folder or os.environ.get("DYNCP_CACHE_DIR")
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        base = Path(os.path.expanduser(chosen or Path(home, "dyncp")))  # noqa: PTH111
        self.folder = base.absolute() / f"v{CACHE_VERSION}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not chosen and not os.access(self.folder, os.W_OK):
                raise PermissionError
        except OSError as error:
            if chosen:
                raise self._unwritable(error) from None
            self.folder = _temporary_folder(base)

    def entry(self, kind: str, *key: object) -> Path:
        """Where the entry for a key of JSON values lies, whether or not it exists."""
        return self.folder / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def writing(self, entry: Path) -> Iterator[BinaryIO]:
        """A file that becomes `entry` in one step if the block ends well, and else vanishes."""
        draft = entry.with_name(f"{entry.name}.{uuid.uuid4().hex}.tmp")
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
            draft.replace(entry)
        except OSError as error:
            raise self._unwritable(error) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    @contextlib.contextmanager
    def turn(self, entry: Path, on_wait: Callable[[], None]) -> Iterator[None]:
        """Waits while another process builds `entry`, so that the work is done once.

        The lock only saves work: writes are atomic without it. So this goes on without the lock
        where the file system has none, or when its holder has stopped making progress.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                entry.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(entry.with_suffix(".lock").open("ab"))
                if _acquire(lock, entry, on_wait):
                    for draft in _abandoned_drafts(entry):
                        draft.unlink()
            yield

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write to the cache in {self.folder.parent}: {error.strerror}; "
            "choose another folder with --cache-dir or DYNCP_CACHE_DIR"
        )


def _acquire(lock: BinaryIO, entry: Path, on_wait: Callable[[], None]) -> bool:
    deadline, written = time.monotonic() + _LOCK_PATIENCE_SECONDS, 0
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            on_wait()
        if time.monotonic() > deadline:
            before, written = written, sum(draft.stat().st_size for draft in _drafts(entry))
            if written == before:
                return False
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        time.sleep(0.02)


def _drafts(entry: Path) -> list[Path]:
    return list(entry.parent.glob(f"{entry.name}.*.tmp"))


def _abandoned_drafts(entry: Path) -> list[Path]:
    """Left by killed processes. Age decides, as locks may be local to each machine."""
    if not entry.with_suffix(".lock").stat().st_mtime < time.time() - 3600:
        return []  # spares a listing of the folder for each new entry
    return [draft for draft in _drafts(entry) if draft.stat().st_mtime < time.time() - 3600]


@functools.cache
def _temporary_folder(unwritable: Path) -> Path:
    folder = tempfile.mkdtemp(prefix="dyncp-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _log.warning(
        "%s is not writable, so the data will be indexed again at each start; "
        "set --cache-dir or DYNCP_CACHE_DIR to keep the index",
        unwritable,
    )
    return Path(folder)
