"""Keeps slow work off the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Runs `work` in a new thread.

    There is no pool for slow jobs to fill up, and a daemon thread cannot hold up the exit.
    Callers bound how many they start.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="dyncp-work", daemon=True).start()
    return await asyncio.wrap_future(result)
