"""Runs `--after-save-command` for each checkpoint, on rank 0, while training goes on.

A hidden file beside a checkpoint says that its command has not succeeded yet, so that the next
launch runs it again. A failure counts too: rsync, for one, answers a pre-emption with status 20.
"""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from .checkpoint_files import saved_in
from .config import CheckpointConfig

_FLAG = "--after-save-command"
_POLL_SECONDS = 0.05
# A command that inherited these would take itself for a rank of this job.
_LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)
# A pre-emption signals every process of the job. A shell reports signal N as status 128 + N.
_INTERRUPTED = {
    status
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    for status in (-number, 128 + number)
}

_log = logging.getLogger(__name__)


class AfterSave:
    """Commands run one at a time, oldest first. Their faults are warnings, and never raised."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._worker = ThreadPoolExecutor(1, "after-save")
        self._latest: Future[None] | None = None
        self._unfinished: set[Path] = set()
        self._failed: list[Path] = []
        self._is_closed = threading.Event()

    def resume(self) -> None:
        """Start the commands that earlier launches left undone, if their checkpoints remain."""
        if not (self._config.command and (folder := self._config.save)):
            return
        checkpoints = {_marker(path): path for path in saved_in(folder).values()}
        for marker in sorted(folder.glob(_marker(Path("iter_*")).name)):
            if path := checkpoints.get(marker):
                _log.warning("%s did not succeed for %s, so it runs again", _FLAG, path)
                self.submit(path)
            else:
                with suppress(OSError):
                    marker.unlink()

    def expect(self, checkpoint: Path) -> None:
        """Before the checkpoint is written, so that no kill can leave it without its marker."""
        if self._config.command:
            with suppress(OSError):  # then only the second try is lost
                _marker(checkpoint).touch()

    def submit(self, checkpoint: Path) -> None:
        if not self._config.command:
            return
        self._unfinished.add(checkpoint)
        if self._is_closed.is_set():
            return
        if self.is_busy:
            _log.warning(
                "%s is still busy, so it will get to %s later; no checkpoint is deleted before "
                "its command has run",
                *(_FLAG, checkpoint),
            )
        self._latest = self._worker.submit(self._run, checkpoint)

    def needs(self, checkpoint: Path) -> bool:
        """Whether its command has yet to read the checkpoint."""
        return checkpoint in self._unfinished

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def wait(self, give_up: Callable[[], bool]) -> None:
        """Until all commands have ended, which their time limit ensures, or `give_up` says so."""
        if self._latest is not None and self.is_busy:
            _log.warning("waiting for %s to end; SIGTERM leaves it to the next launch", _FLAG)
            while self.is_busy and not give_up():
                wait([self._latest], _POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._worker.shutdown(cancel_futures=True)
        if self._failed:
            names = ", ".join(path.name for path in self._failed)
            _log.warning("%s failed for %s; the next launch tries those that remain", _FLAG, names)
        if self._unfinished:
            names = ", ".join(sorted(path.name for path in self._unfinished))
            _log.warning("%s has not finished for %s; the next launch runs it again", _FLAG, names)

    def _run(self, checkpoint: Path) -> None:
        try:
            status = self._exit_status(checkpoint)
            if status in _INTERRUPTED:
                _log.warning("a signal ended %s for %s, which stays on disk", _FLAG, checkpoint)
            if status is None or status in _INTERRUPTED:
                return
            fault = f"ended with status {status}" if status else None
        except TimeoutError:
            minutes = self._config.command_timeout.total_seconds() / 60
            fault = f"was killed at --after-save-timeout-minutes {minutes:g}"
        except (OSError, ValueError) as error:
            fault = f"could not start ({error})"
        if fault:
            self._failed.append(checkpoint)
            _log.warning("%s %s for %s; training goes on without it", _FLAG, fault, checkpoint)
        else:
            _log.info("%s finished for %s", _FLAG, checkpoint)
            with suppress(OSError):
                _marker(checkpoint).unlink()
        self._unfinished.discard(checkpoint)

    def _exit_status(self, checkpoint: Path) -> int | None:
        """None if the job ends first."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in _LAUNCHER_VARIABLES and not name.startswith("TORCHELASTIC_")
        }
        environment["DYNCP_CHECKPOINT"] = str(checkpoint.absolute())
        environment["DYNCP_ITERATION"] = str(int(checkpoint.name.removeprefix("iter_")))
        deadline = time.monotonic() + self._config.command_timeout.total_seconds()
        # It stays in the rank's process group, so that torchrun ends it along with the rank.
        process = subprocess.Popen(
            str(self._config.command), shell=True, env=environment, stdin=subprocess.DEVNULL
        )
        while process.poll() is None:
            if self._is_closed.wait(_POLL_SECONDS):
                _kill_with_children(process)
                return None
            if time.monotonic() > deadline and process.poll() is None:
                _kill_with_children(process)
                raise TimeoutError
        return process.returncode


def _marker(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.after-save")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    with suppress(subprocess.TimeoutExpired):  # a process that waits for a dead mount may not end
        process.wait(5)
