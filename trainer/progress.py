"""Tells the user what a long start-up is doing, so that it is not taken for a hang."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

INTERVAL_SECONDS = 15.0

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)  # whatever the root logger's level is, which by default would hide it


@contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Rank 0 reports the activity at intervals while the block lasts, so a short one is silent.

    It yields a function that sets the detail of later reports, such as "3 of 8".
    """
    started, done, text = time.monotonic(), threading.Event(), activity

    def set_detail(detail: str) -> None:
        nonlocal text
        text = f"{activity}: {detail}"

    def report() -> None:
        while not done.wait(INTERVAL_SECONDS):
            line = f"dyncp is {text} ({time.monotonic() - started:.0f} s so far)"
            if _log.hasHandlers():
                _log.info("%s", line)
            elif _log.isEnabledFor(logging.INFO):  # without a handler, logging shows only warnings
                print(line, file=sys.stderr, flush=True)

    if not dist.is_initialized() or dist.get_rank() == 0:
        threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield set_detail
    finally:
        done.set()
