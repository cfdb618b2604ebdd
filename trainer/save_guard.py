"""Guards the checkpoints that another program's loop writes: the user's own, or verl's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from torch import nn

from scheduler_service.output_locks import LOCK_FILE, OutputLocks

from .agreement import Agreement
from .divergence import DivergenceError, weights_are_finite
from .groups import WAIT_SECONDS, require_process_group


class SaveGuard:
    """Holds a folder against other jobs, and keeps weights that are not finite out of it.

    Every rank creates it, makes the same calls and closes it. A refusal is raised on all of them.
    """

    _lock_name = LOCK_FILE

    def __init__(self, folder: str | Path, *, timeout: float = WAIT_SECONDS) -> None:
        """Refuses a folder that a live job holds. `timeout` is in seconds, for another rank."""
        require_process_group()
        self.folder = Path(folder)
        self._agreement, self._locks = Agreement(timeout), OutputLocks()
        self._known: set[tuple[str, int]] = set()
        lock = self.folder / self._lock_name
        with self._agreement.together(wait_forever=True):  # a dead job's lock takes time to expire
            if self._agreement.rank == 0:
                self._locks.add(f"the folder {folder}", lock)
                self._locks.acquire()
                self._known = self._contents()
                if lock.exists():  # or else this file system takes no lock, and none can vanish
                    self._locks.is_overtaken = lambda: not self._contents() <= self._known

    @contextmanager
    def saving(self, model: nn.Module) -> Iterator[None]:
        """Surrounds a save, and the deleting of older ones. All ranks wait for the slowest.

        The block does not run if the trained weights are not finite, or if another job took the
        folder over while this one was suspended.
        """
        if not weights_are_finite(model, self._agreement):
            raise DivergenceError(
                f"the weights are not finite, so {self.folder} is left as it was; go back to its "
                "latest checkpoint with a lower learning rate"
            )
        with self._agreement.together():
            self._locks.confirm()
        yield
        self._agreement.gather(None, wait_forever=True)  # a rank that fails and exits ends the wait
        if self._agreement.rank == 0:
            self._known = self._contents()

    def close(self) -> None:
        self._locks.release()
        self._agreement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._locks.release()
        if kind is None:  # after a fault, destroying a group would wait for its stuck collectives
            self.close()

    def _contents(self) -> set[tuple[str, int]]:
        """Each entry's name and time of change. Lock files are hidden, and so left out."""
        found = set()
        for path in self.folder.glob("[!.]*"):
            with suppress(OSError):
                found.add((path.name, path.stat().st_mtime_ns))
        return found
