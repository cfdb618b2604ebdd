"""Lets one job at a time write to a folder or a file, also on a shared file system.

Many network file systems keep `flock` local to each node, or lack it. So each lock is a lease: a
small file that names its holder, who touches it every second. A holder that has died is replaced
at once on its own host, and from another host when its lease has run out.
"""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import filelock
import psutil

from scheduler_service.errors import InputError
from scheduler_service.text import plain

LOCK_FILE = ".dyncp.lock"
LEASE_SECONDS = 30.0  # every release must use the same, or filelock refuses to compare leases
_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


class OutputLocks:
    """Held by the one process of a job that publishes its outputs.

    A job that is suspended for longer than its lease can lose its locks to another. So it calls
    `confirm` before it writes.

    Attributes:
        is_overtaken: Whether the outputs hold another job's checkpoints. If our lock file has
            vanished, this tells whether another job has run there, or someone just deleted it.
    """

    def __init__(self) -> None:
        self.is_overtaken: Callable[[], bool] = lambda: False
        self._locks: dict[Path, _Lock] = {}
        self._confirmed_at = time.monotonic()

    def add(self, output: str, lock_file: Path) -> None:
        """`output` is what messages call the thing that the file locks."""
        path = lock_file.parent.resolve() / lock_file.name
        self._locks.setdefault(path, _Lock(output, path))

    def add_folder(self, option: str, folder: Path) -> None:
        """`option` is the flag or argument that named the folder."""
        self.add(f"{option} {folder}", folder / LOCK_FILE)

    def add_file(self, option: str, file: Path) -> None:
        if not file.exists() or file.is_file():  # jobs may well share a terminal or a pipe
            real = file.resolve()
            self.add(f"{option} {file}", real.with_name(f".{real.name}{LOCK_FILE}"))

    def acquire(self) -> None:
        """Raises if a holder's heartbeat shows it is alive, or else waits out its lease."""
        waiting = [lock for lock in self._locks.values() if not lock.try_acquire()]
        first_seen = {lock: lock.heartbeat() for lock in waiting}
        began, has_warned = time.monotonic(), False
        while waiting:
            time.sleep(_POLL_SECONDS)
            waiting = [lock for lock in waiting if not lock.try_acquire()]
            waited = time.monotonic() - began
            for lock in waiting:
                is_alive = lock.heartbeat() not in (None, first_seen[lock])
                if is_alive or lock.holder_is_suspended() or waited > 2 * LEASE_SECONDS:
                    raise InputError(
                        f"{lock.output} is in use by another job, {lock.holder()}; start this one "
                        "when that has ended, or give it a place of its own"
                    )
            if waiting and waited > 3 * _HEARTBEAT_SECONDS and not has_warned:
                has_warned = True
                _log.warning(
                    "%s is held by %s, which seems to have died; taking it over within %.0f s",
                    *(waiting[0].output, waiting[0].holder(), LEASE_SECONDS),
                )

    def confirm(self, folder: Path | None = None) -> None:
        """Raises if another job has taken over this folder, or by default any output."""
        wanted = None if folder is None else folder.resolve() / LOCK_FILE
        for lock in (lock for path, lock in self._locks.items() if wanted in (None, path)):
            is_ours = lock.is_ours()
            if is_ours and lock.is_beating():
                continue
            lock.release()
            # While the file is still ours, no other job can have come and gone.
            if (not is_ours and self.is_overtaken()) or not lock.try_acquire():
                raise InputError(
                    f"another job, {lock.holder()}, has taken over {lock.output}, so this one "
                    "stops and writes no more there; let the other carry on"
                )

    def confirm_now_and_then(self) -> None:
        """A rate-limited `confirm`, for each step. It always runs after a long suspension."""
        if time.monotonic() - self._confirmed_at > LEASE_SECONDS / 6:
            self.confirm()
            self._confirmed_at = time.monotonic()

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Lock:
    def __init__(self, output: str, path: Path) -> None:
        self.output, self._path = plain(output), path
        self._lease = filelock.SoftFileLease(
            path,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=_HEARTBEAT_SECONDS,
            thread_local=False,  # a save in the background confirms it too
        )

    def try_acquire(self) -> bool:
        """False only if another process holds it."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lease.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except OSError:
            pass  # The folder is full or read-only, which whoever writes there reports.
        return True

    def is_ours(self) -> bool:
        owner = self._lease.owner
        return owner is not None and owner.token == self._lease.token

    def is_beating(self) -> bool:
        """The heartbeat gives up if the file system refuses it for the length of a lease."""
        return self._lease.compromise is None

    def release(self) -> None:
        with suppress(OSError):
            self._lease.release()

    def heartbeat(self) -> int | None:
        """When the holder last touched the file. Opening it makes NFS ask its server."""
        with suppress(OSError), self._path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def holder(self) -> str:
        owner = self._lease.owner
        if owner is None:
            return "which has left no name"
        return f"process {owner.pid} on {plain(_host(owner.hostname))}"

    def holder_is_suspended(self) -> bool:
        """Whether the holder is a stopped process on this host: silent, but not dead."""
        owner = self._lease.owner
        if owner is not None and _host(owner.hostname) == socket.gethostname():
            with suppress(psutil.Error):
                return psutil.Process(owner.pid).status() == psutil.STATUS_STOPPED
        return False


def _host(recorded: str) -> str:
    """In a container, filelock appends the PID namespace to the host's name."""
    return recorded.partition("?")[0]
