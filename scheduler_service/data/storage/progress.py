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

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from scheduler_service.text import plain

Advance = Callable[[int], None]  # called with the number of bytes processed since the last call

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_THREADS = 16
_SECONDS_BETWEEN_LINES = 10.0


def ignore_progress(count: int) -> None:
    """The `Advance` of callers that show none."""


def map_in_threads(
    function: Callable[[_Item, Advance], _Result],
    items: Sequence[_Item],
    label: str | None,
    total_bytes: int,
    *,
    staggered: bool = False,
) -> list[_Result]:
    """The results in order. An error in one thread stops the others.

    If `staggered`, each process begins at another item, so those that share a cache share the work.
    """
    stopped, first = threading.Event(), os.getpid() % len(items) if staggered else 0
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
        return
    console, shown_at = Console(stderr=True), time.monotonic()
    hidden = not console.is_terminal
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(escape(plain(label)), total=total)

        def advance(count: int) -> None:
            nonlocal shown_at
            bar.advance(task, count)
            if hidden and time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
                shown_at = time.monotonic()
                print(f"{plain(label)}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr)

        yield advance
