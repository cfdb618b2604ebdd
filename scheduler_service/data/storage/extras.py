"""Arrays about a file's rows that only some jobs need, in a cache entry beside its index.

The first job that asks for them builds them. So no other job pays for them, and a new kind leaves
stored indexes and fingerprints as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.storage.cache import Cache, Stamp, despite_deletion
from scheduler_service.data.storage.index import DigestedOutput, footer_in, map_file, read_footer
from scheduler_service.data.storage.progress import ignore_progress

Arrays = Mapping[str, NDArray[Any]]

_OPEN_FILES = 64


class Extras:
    """Named arrays of any shapes, which `build` makes if the cache lacks them. Thread-safe."""

    def __init__(self, entry: Path, cache: Cache, build: Callable[[], Arrays]) -> None:
        self._entry, self._cache, self._build = entry, cache, build
        self._stamp: Stamp | None = None

    def arrays(self) -> Arrays:
        """Read-only maps, for one stat. Each holds a file open, so do not keep many."""

        def attempt() -> Arrays:
            if self._stamp is None or not self._stamp.holds_for(self._entry):
                self._stamp = self._cache.once(
                    self._entry, self._load, self._write, ignore_progress
                )
            return _map_arrays(self._entry, self._stamp)

        return despite_deletion(attempt)

    def _load(self) -> Stamp | None:
        found = read_footer(self._entry, self._cache)
        return found[1] if found else None

    def _write(self) -> Stamp:
        with self._cache.writing(self._entry) as file:
            output = DigestedOutput(file)
            offsets = {
                name: (array.dtype.str, array.shape, output.write(array.reshape(-1), align=8))
                for name, array in self._build().items()
            }
            digest = output.finish(offsets)
        stamp = Stamp.of(self._entry)
        self._cache.remember_digest(self._entry, stamp, digest)
        return stamp


@functools.lru_cache(_OPEN_FILES)
def _map_arrays(entry: Path, stamp: Stamp) -> Arrays:
    memory = map_file(entry)
    return {
        name: np.frombuffer(memory, dtype, math.prod(shape), byte).reshape(shape)
        for name, (dtype, shape, byte) in footer_in(memory).items()
    }
