"""Where batches begin when their size is given in tokens.

A batch takes samples in order for as long as they fit, so each boundary depends on all before it.
They are found once, a block of positions at a time as far as someone asks, and kept in the cache.
"""

from __future__ import annotations

import array
import bisect
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.storage.cache import Cache
from scheduler_service.errors import InputError

_FIRST_BLOCK = 1 << 12  # blocks double from here, so that the first batch comes at once
_CACHED_BLOCK = 1 << 16  # smaller ones are as quick to compute as to load
_LARGEST_BLOCK = 1 << 20
_MAX_ITERATION = 10**8
_MAX_POSITION = 10**11


class TokenBoundaries:
    """`lengths(start, stop)` gives the endless series of samples that `key` identifies."""

    def __init__(
        self,
        lengths: Callable[[int, int], NDArray[np.int64]],
        batch_tokens: int,
        cache: Cache,
        key: object,
    ) -> None:
        self._lengths, self._batch_tokens = lengths, batch_tokens
        self._cache, self._key = cache, key
        self._lock = threading.Lock()
        self._starts = array.array("q")
        self._scanned = 0
        self._room = 0  # tokens that the last batch can still take

    def span(self, iteration: int) -> tuple[int, int]:
        """The positions at which an iteration's batch starts and stops."""
        while len(self._starts) < iteration + 2:
            samples_per_batch = self._scanned / max(len(self._starts), 1)
            if iteration > _MAX_ITERATION or iteration * samples_per_batch > _MAX_POSITION:
                raise InputError(
                    f"iteration {iteration} is out of reach: batches in tokens are indexed up to "
                    f"{_MAX_ITERATION:,} iterations and {_MAX_POSITION:,} samples; "
                    "use --global-batch-size beyond that"
                )
            self._extend()
        return self._starts[iteration], self._starts[iteration + 1]

    def batches_before(self, position: int) -> int:
        """How many batches start before a position."""
        if position > _MAX_POSITION:
            raise InputError(
                f"these epochs hold {position:,} samples, and batches in tokens are indexed up to "
                f"{_MAX_POSITION:,}; lower --epochs, or use --global-batch-size"
            )
        while self._scanned < position:
            self._extend()
        return bisect.bisect_left(self._starts, position)

    def _extend(self) -> None:
        start = self._scanned
        with self._lock:
            if start != self._scanned:  # another thread did it
                return
            size = min(max(start, _FIRST_BLOCK), _LARGEST_BLOCK)
            entry = self._cache.entry("batches", self._key, self._batch_tokens, start, size)
            block = array.array("q", self._cache.load(entry) or b"")
            if not block:
                block = self._scan(start, size)
                if size >= _CACHED_BLOCK:
                    self._cache.save(entry, block.tobytes())
            self._room = block.pop()
            self._starts.extend(block)
            self._scanned = start + size

    def _scan(self, start: int, size: int) -> array.array[int]:
        """The batch starts within a block, followed by the room left in its last batch."""
        tokens_before = np.zeros(size + 1, np.int64)
        np.cumsum(self._lengths(start, start + size), out=tokens_before[1:])
        block, limit, sample = array.array("q"), self._room, -1
        while True:
            first_beyond = int(tokens_before.searchsorted(limit, side="right")) - 1
            sample = max(first_beyond, sample + 1)  # a sample above the size is a batch of its own
            if sample >= size:
                block.append(max(limit - int(tokens_before[-1]), 0))
                return block
            block.append(start + sample)
            limit = int(tokens_before[sample]) + self._batch_tokens
