"""The cache folder. Anything in it can be rebuilt, and many processes may fill it at once."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock

from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write, drafts_of

# Of the folder's layout. Each version has a folder of its own, so releases can share a cache.
CACHE_VERSION = 1

_LOCK_PATIENCE_SECONDS = 120.0
_log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
CacheDir = str | os.PathLike[str] | None


def cache_base(folder: CacheDir = None) -> Path:
    """The folder that holds every version's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dyncp")
    chosen = folder or os.environ.get("DYNCP_CACHE_DIR") or default
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


class Cache:
    def __init__(self, folder: CacheDir = None) -> None:
        chosen, base = folder or os.environ.get("DYNCP_CACHE_DIR"), cache_base(folder)
        self.folder = base / f"v{CACHE_VERSION}"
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
    def writing(self, entry: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
        """A file that becomes `entry` in one step if the block ends well, and else vanishes."""
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(entry, durable=durable) as file:
                yield file
        except OSError as error:
            raise self._unwritable(error) from None

    def once(
        self,
        entry: Path,
        load: Callable[[], _Value | None],
        build: Callable[[], _Value],
        on_wait: Callable[[], None],
    ) -> _Value:
        """What `load` finds, or else what `build` makes while other processes wait for it.

        The lock only saves work: writes are atomic without it. So this goes on without the lock
        where the file system has none, or when its holder has stopped making progress.
        """
        if (found := load()) is not None:
            return found
        lock = filelock.FileLock(entry.with_suffix(".lock"), mode=0o666)
        try:
            with contextlib.suppress(OSError, NotImplementedError):
                _acquire(lock, entry, on_wait)
            return build() if (found := load()) is None else found
        finally:
            lock.release()

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write to the cache in {self.folder.parent}: {error.strerror}; "
            "choose another folder with --cache-dir or DYNCP_CACHE_DIR"
        )


def _acquire(lock: filelock.BaseFileLock, entry: Path, on_wait: Callable[[], None]) -> None:
    written, before = 0, -1
    while written != before:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.2, poll_interval=0.02)
                return
            on_wait()
        before, written = written, sum(draft.stat().st_size for draft in drafts_of(entry))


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
