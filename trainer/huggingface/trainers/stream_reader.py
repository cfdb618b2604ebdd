"""Runs a stream's own code in one thread, so that a wait for it can have a deadline."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

_Calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class ReadingThread:
    """Ends when it is collected. An executor's thread would keep a stalled process from exiting."""

    def __init__(self) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        threading.Thread(
            target=_serve, args=[self._calls], name="dyncp-stream", daemon=True
        ).start()
        weakref.finalize(self, self._calls.put, None)

    def run(self, call: Callable[[], Any], timeout: float) -> Future[Any]:
        """The call's outcome, which is not `done` if it takes over `timeout` seconds."""
        outcome: Future[Any] = Future()
        self._calls.put((call, outcome))
        with suppress(TimeoutError):
            outcome.exception(timeout)
        return outcome


def _serve(calls: _Calls) -> None:
    while _answer_next(calls):
        pass


def _answer_next(calls: _Calls) -> bool:
    """A function of its own, so that the idle thread holds no reference to the stream."""
    if (request := calls.get()) is None:
        return False
    call, outcome = request
    try:
        outcome.set_result(call())
    except Exception as error:
        outcome.set_exception(error)
    return True
