"""Long work on files: spread over threads, shown on stderr, and quick to interrupt."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from scheduler_service.data.digests import Advance, ignore_progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_THREADS = 16
_SECONDS_BETWEEN_LINES = 10.0


def map_in_threads(
    function: Callable[[_Item, Advance], _Result],
    items: Sequence[_Item],
    label: str | None,
    total_bytes: int,
    first: int = 0,
) -> list[_Result]:
    """The results in order, starting the work at item `first`. A fault stops the other threads."""
    stopped = threading.Event()
    with progress_bar(label, total_bytes) as show:

        def advance(count: int) -> None:
            if stopped.is_set():
                raise CancelledError
            show(count)

        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        pool = ThreadPoolExecutor(min(cores, _MAX_THREADS), "dyncp-index")
        try:
            order = [*range(first, len(items)), *range(first)]
            futures = {i: pool.submit(function, items[i], advance) for i in order}
            return [futures[i].result() for i in range(len(items))]
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def progress_bar(label: str | None, total: int) -> Iterator[Advance]:
    """A bar on a terminal, a line now and then in a log, and nothing without a label."""
    if label is None:
        yield ignore_progress
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda count: bar.advance(task, count)
    else:
        yield _ProgressLines(label, total).advance


class _ProgressLines:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, max(total, 1), 0
        self._shown_at = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
                self._shown_at = time.monotonic()
                print(f"{self._label}: {min(self._done / self._total, 1):.0%}", file=sys.stderr)
