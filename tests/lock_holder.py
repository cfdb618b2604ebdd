"""Another job, as far as the locks on its outputs go."""

import multiprocessing
import socket
import time
from contextlib import contextmanager
from unittest import mock

from scheduler_service.output_locks import OutputLocks


def _hold(path, host, ready):
    with mock.patch("socket.gethostname", return_value=host), OutputLocks() as locks:
        (locks.add_file if path.is_file() else locks.add_folder)("--theirs", path)
        locks.acquire()
        ready.set()
        time.sleep(170)


@contextmanager
def held_elsewhere(path, host=None):
    """Yields the holding process, which is killed at the end and so leaves its lock file."""
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    process = context.Process(target=_hold, args=(path, host or socket.gethostname(), ready))
    process.start()
    try:
        assert ready.wait(60)
        yield process
    finally:
        process.kill()
        process.join()
