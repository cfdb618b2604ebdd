"""An operator's request for a checkpoint now: a file in the `--save` folder.

A signal would not do, since torchrun dies of those that it does not know.
"""

from __future__ import annotations

import logging
from pathlib import Path

REQUEST_FILE = "save-now"

_log = logging.getLogger(__name__)


class SaveRequests:
    """Only rank 0 looks, and the loop tells the others."""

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
