"""An operator's requests to a running job: to stop early, or to save now. Imports no torch."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

REQUEST_FILE = "save-now"

_log = logging.getLogger(__name__)


class StopRequests:
    """A signal or a time limit that asks this rank to stop. The loop tells the other ranks.

    Attributes:
        signals: How many have arrived.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._signal: signal.Signals | None = None
        self.signals = 0

    @contextmanager
    def listening(self, *signals: signal.Signals) -> Iterator[None]:
        """Inside the block, these signals ask for a stop in place of ending the process."""
        before = {each: signal.signal(each, self._note) for each in signals}
        try:
            yield
        finally:
            # After one signal more may follow, and none of them should spoil a clean exit.
            for each, handler in before.items() if self._signal is None else ():
                signal.signal(each, handler)

    def reason(self, time_limit: timedelta | None) -> str | None:
        if self._signal is not None:
            return f"got {self._signal.name}"
        if time_limit and time.monotonic() - self._started >= time_limit.total_seconds():
            return "reached --exit-duration-in-mins"
        return None

    def _note(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number)
        self.signals += 1


class SaveRequests:
    """Requests for a checkpoint now: a file in the `--save` folder, which only rank 0 looks for.

    A signal would not do, since torchrun dies of those that it does not know.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / REQUEST_FILE
        self._answered_ns: int | None = None  # when a file was touched that could not be removed

    def take(self) -> bool:
        """Whether there is a new request. Each is given out once."""
        try:
            touched_ns = self._file.stat().st_mtime_ns
        except OSError:
            return False
        if touched_ns == self._answered_ns:
            return False
        try:
            self._file.unlink(missing_ok=True)
        except OSError as error:
            self._answered_ns = touched_ns
            _log.warning("cannot remove %s (%s); touch it to ask again", self._file, error.strerror)
        return True
