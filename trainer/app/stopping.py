"""Requests to stop early: a signal, or a time limit. Imports no torch."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta


class StopRequests:
    """What this rank has been asked. The loop makes it known to the others.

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
