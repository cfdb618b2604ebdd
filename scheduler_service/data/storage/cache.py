"""The cache folder. Many processes may fill it at once, and anyone may delete it at any time.

Every entry is checked against a checksum before it is used, and rebuilt if it is damaged.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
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
from typing import BinaryIO, NamedTuple, TypeVar

import filelock
import xxhash

from scheduler_service.data.storage.progress import Advance, ignore_progress
from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write, drafts_of

# The version of the folder's layout. Each has a folder of its own, so releases can share a cache.
CACHE_VERSION = 1

_LOCK_PATIENCE_SECONDS = 120.0
_RETRY_PAUSES_SECONDS = (0, 0.05, 0.1, 0.2, 0.5, 1, 2)  # deleting a large cache takes a while
_BLOCK_BYTES = 1 << 18
_WORTH_REMEMBERING_BYTES = 1 << 20  # smaller files are hashed each time
_log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
CacheDir = str | os.PathLike[str] | None


def cache_base(folder: CacheDir = None) -> Path:
    """The folder that holds every version's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dyncp")
    chosen = folder or os.environ.get("DYNCP_CACHE_DIR") or default
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


class Stamp(NamedTuple):
    """Changes when a file is written. A program can set mtime back, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = os.stat(path)  # noqa: PTH116  (Path.stat is slower, and each row pays)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def holds_for(self, path: Path) -> bool:
        try:
            return Stamp.of(path) == self
        except OSError:
            return False


def is_deletion(error: Exception) -> bool:
    """Whether deleting the cache can cause this error: on NFS too, and inside `mkdir`."""
    return getattr(error, "errno", None) in (errno.ENOENT, errno.ESTALE, errno.EEXIST)


def despite_deletion(work: Callable[[], _Value]) -> _Value:
    """Repeats `work` if a file vanishes under it. `work` must restore whatever it finds missing."""
    for pause in _RETRY_PAUSES_SECONDS:
        try:
            return work()
        except OSError as error:
            if not is_deletion(error):
                raise
        time.sleep(pause)
    return work()


class Cache:
    def __init__(self, folder: CacheDir = None) -> None:
        chosen, base = folder or os.environ.get("DYNCP_CACHE_DIR"), cache_base(folder)
        self.folder = base / f"v{CACHE_VERSION}"
        try:
            despite_deletion(lambda: self.folder.mkdir(parents=True, exist_ok=True))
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
            raise error if is_deletion(error) else self._unwritable(error) from None

    def save(self, entry: Path, content: bytes) -> None:
        """Keeps a small entry behind its checksum. Does nothing if the cache cannot be written."""
        with contextlib.suppress(InputError, OSError), self.writing(entry) as file:
            file.write(xxhash.xxh3_128_digest(content) + content)

    def load(self, entry: Path) -> bytes | None:
        """What `save` kept; None if it is absent or damaged."""
        try:
            stored = entry.read_bytes()
        except OSError:
            return None
        return stored[16:] if xxhash.xxh3_128_digest(stored[16:]) == stored[:16] else None

    def once(
        self,
        entry: Path,
        load: Callable[[], _Value | None],
        build: Callable[[], _Value],
        advance: Advance,
    ) -> _Value:
        """What `load` finds, or else what `build` makes while other processes wait for it.

        The lock only saves work: writes are atomic without it. So this goes on without the lock
        where the file system has none, or when its holder has stopped making progress.
        """

        def build_locked() -> _Value:
            lock = filelock.FileLock(entry.with_suffix(".lock"), mode=0o666)
            try:
                with contextlib.suppress(OSError, NotImplementedError):
                    _acquire(lock, entry, advance)
                return load() or build()
            finally:
                lock.release()

        return load() or despite_deletion(build_locked)

    def digest(
        self, path: Path, advance: Advance = ignore_progress, *, skip_last: int = 0
    ) -> tuple[str, Stamp]:
        """The digest of all but the `skip_last` bytes of a file, and the stamp it holds for.

        A large file is read only once, for as long as its stamp stays the same.
        """
        stamp = Stamp.of(path)

        def build() -> str:
            digest = _hash(path, stamp, stamp.size - skip_last, advance)
            self.remember_digest(path, stamp, digest)
            return digest

        if stamp.size < _WORTH_REMEMBERING_BYTES:
            return build(), stamp
        entry = self._digest_entry(path, stamp)
        return self.once(entry, lambda: (self.load(entry) or b"").decode(), build, advance), stamp

    def remember_digest(self, path: Path, stamp: Stamp, digest: str) -> None:
        if stamp.size >= _WORTH_REMEMBERING_BYTES:
            self.save(self._digest_entry(path, stamp), digest.encode())

    def _digest_entry(self, path: Path, stamp: Stamp) -> Path:
        # Earlier releases kept digests with no checksum, under a key without the first word.
        return self.entry("digests", "checksummed", os.path.realpath(path), *stamp)

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write to the cache in {self.folder.parent}: {error.strerror}; "
            "choose another folder with --cache-dir or DYNCP_CACHE_DIR"
        )


def check_not_written(path: Path, stamp: Stamp) -> None:
    if Stamp.of(path) != stamp:
        raise InputError(f"{path} is still being written; try again once it is complete")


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


def _acquire(lock: filelock.BaseFileLock, entry: Path, advance: Advance) -> None:
    """Waits for the lock for as long as its holder keeps writing the entry."""
    written, before = 0, -1
    while written != before:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.2, poll_interval=0.02)
                return
            advance(0)  # raises if the caller has given up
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
