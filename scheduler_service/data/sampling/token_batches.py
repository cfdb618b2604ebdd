"""Where batches begin, and where a job ends, when their sizes are given in tokens.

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
    """`lengths(start, stop)` gives the endless series of samples that `key` identifies.

    With no `batch_tokens` it only counts tokens.
    """

    def __init__(
        self,
        lengths: Callable[[int, int], NDArray[np.int64]],
        batch_tokens: int | None,
        cache: Cache,
        key: object,
    ) -> None:
        self._lengths, self._batch_tokens = lengths, batch_tokens
        self._cache, self._key = cache, key
        self._lock = threading.Lock()
        self._starts = array.array("q")
        self._scanned = 0
        self._blocks = [(0, 0)]  # where each ends, and the tokens up to there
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

    def position_after(self, tokens: int) -> int:
        """The fewest samples that hold so many tokens."""
        while self._blocks[-1][1] < tokens:
            samples, found = self._blocks[-1]
            if tokens * samples > _MAX_POSITION * found:
                raise InputError(
                    f"--train-tokens {tokens:,} takes about {tokens * samples // found:,} samples, "
                    f"and tokens are counted up to {_MAX_POSITION:,}; use --train-iters"
                )
            self._extend()
        block = bisect.bisect_left(self._blocks, tokens, key=lambda end: end[1])
        (start, before), (stop, _) = self._blocks[block - 1 : block + 1]
        return start + 1 + int(np.cumsum(self._lengths(start, stop)).searchsorted(tokens - before))

    def _extend(self) -> None:
        start = self._scanned
        with self._lock:
            if start != self._scanned:  # another thread did it
                return
            size = min(max(start, _FIRST_BLOCK), _LARGEST_BLOCK)
            # Earlier releases kept blocks with no total, under a key without the first word.
            key = "totalled", self._key, self._batch_tokens, start, size
            entry = self._cache.entry("batches", *key)
            block = array.array("q", self._cache.load(entry) or b"")
            if not block:
                block = self._scan(start, size)
                if size >= _CACHED_BLOCK:
                    self._cache.save(entry, block.tobytes())
            tokens, self._room = block.pop(), block.pop()
            self._starts.extend(block)
            self._blocks.append((start + size, self._blocks[-1][1] + tokens))
            self._scanned = start + size

    def _scan(self, start: int, size: int) -> array.array[int]:
        """The batch starts within a block, then the room left in its last batch, and its tokens."""
        tokens_before = np.zeros(size + 1, np.int64)
        np.cumsum(self._lengths(start, start + size), out=tokens_before[1:])
        block, limit, sample = array.array("q"), self._room, -1
        while self._batch_tokens is not None:
            first_beyond = int(tokens_before.searchsorted(limit, side="right")) - 1
            sample = max(first_beyond, sample + 1)  # a sample above the size is a batch of its own
            if sample >= size:
                break
            block.append(start + sample)
            limit = int(tokens_before[sample]) + self._batch_tokens
        block.extend((max(limit - int(tokens_before[-1]), 0), int(tokens_before[-1])))
        return block
