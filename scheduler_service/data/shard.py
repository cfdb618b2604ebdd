"""Reads the rows of one data file through its index."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.cache import Cache, Stamp, despite_deletion
from scheduler_service.data.storage.extras import Arrays, Extras
from scheduler_service.data.storage.index import (
    INDEX_VERSION,
    Chunk,
    MappedIndex,
    Summary,
    map_file,
    read_summary,
    write_index,
)
from scheduler_service.data.storage.progress import Advance, ignore_progress
from scheduler_service.data.storage.trees import DataFile
from scheduler_service.data.stored_visuals import COLUMN, StoredVisual
from scheduler_service.data.visuals import Visual
from scheduler_service.errors import InputError
from scheduler_service.text import plain

_OPEN_FILES = 256  # each map holds a descriptor, of which a process often gets only 1,024


class _TokensAndMask(NamedTuple):
    tokens: NDArray[np.int64]
    loss_mask: NDArray[np.bool_] | None


class Row(_TokensAndMask):
    """A sample's content. It unpacks as `tokens, loss_mask`, whatever fields it has besides.

    Attributes:
        loss_mask: True where that very token is a target; None means that all are.
        per_token: Named arrays or tensors of `[tokens, ...]`, which are not shifted.
        per_sample: Named values of any shape.
        visuals: Its images and videos, in the order of their placeholders. Only dyncp makes these.
    """

    per_token: Mapping[str, Any] = MappingProxyType({})
    per_sample: Mapping[str, Any] = MappingProxyType({})
    visuals: tuple[Visual, ...] = ()

    def __new__(
        cls,
        tokens: NDArray[np.int64],
        loss_mask: NDArray[np.bool_] | None,
        *,
        per_token: Mapping[str, Any] | None = None,
        per_sample: Mapping[str, Any] | None = None,
        visuals: Sequence[Visual] = (),
    ) -> Self:
        row = super().__new__(cls, tokens, loss_mask)
        if per_token or per_sample:
            row.per_token, row.per_sample = dict(per_token or {}), dict(per_sample or {})
        if visuals:
            row.visuals = tuple(visuals)
        return row

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)


class Shard:
    """One data file and its index. Rows are the file's usable rows, from 0. Thread-safe."""

    def __init__(
        self,
        parts: tuple[DataFile, ...],
        source: DataSource,
        cache: Cache,
        advance: Advance = ignore_progress,
    ) -> None:
        self.parts, self.name = parts, parts[0].name
        self._source, self._cache = source, cache
        # The suffixes take part because they choose the reader of a text file.
        content = [part.digest for part in parts], parts[0].path.suffixes[-2:]
        columns = source.column, source.mask_columns, source.ignore_columns
        self._entry = cache.entry(
            "indexes", INDEX_VERSION, content, columns, source.renumber_positions
        )
        self.summary, self._index_stamp = self._index(advance)
        self._extras: dict[tuple[object, ...], Extras] = {}

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()

    def copy_lengths(self, out: NDArray[np.int32]) -> None:
        self._mapped().copy_lengths(out)

    def length(self, row: int) -> int:
        return int(self._mapped().lengths[row])

    def locate(self, row: int) -> str:
        return f"{plain(self.name)}, {self.summary.row_word} {self._source_row(row)}"

    def source_rows(self) -> NDArray[np.int64]:
        return self._mapped().source_rows()

    def with_column(self, column: str | None, advance: Advance = ignore_progress) -> Shard:
        """Another column of the same file."""
        return Shard(self.parts, replace(self._source, column=column), self._cache, advance)

    def read(self, row: int, start: int, length_of: Callable[[int], int]) -> Row:
        """A copy of tokens from `start`. Given the row's length, `length_of` says how many."""
        index = self._mapped()
        length = length_of(int(index.lengths[row]))
        if self.summary.columns.lengths is not None:
            return self._tokens.read(self._row_with_tokens(row), start, length_of)
        tokens, mask = self._stored(index, row, start, length)
        return Row(tokens.astype(np.int64), mask)

    def scan(self) -> Iterator[Row]:
        """Every row, several times faster than `read`. Tokens are views, of the stored type."""
        if self.summary.columns.lengths is not None:
            yield from (self.read(row, 0, int) for row in range(self.summary.rows))
            return
        index = self._mapped()
        for first, stop in index.run_rows():
            ends = index.lengths[first:stop].cumsum(dtype=np.int64).tolist()
            tokens, mask = self._stored(index, first, 0, ends[-1])
            for start, end in itertools.pairwise([0, *ends]):
                yield Row(tokens[start:end], None if mask is None else mask[start:end])

    def extras(self, key: tuple[object, ...], build: Callable[[], Arrays]) -> Arrays:
        """What `build` makes of this file, built once for all processes that share the cache.

        `key` has JSON values: a name, a version, and any setting that changes the arrays.
        """
        if key not in self._extras:
            entry = self._cache.entry("indexes", self._entry.name, key)
            self._extras[key] = Extras(entry, self._cache, build)
        return self._extras[key].arrays()

    def visual_arrays(self) -> Arrays | None:
        """Those of `formats.visuals.index_arrays`, if the file was prepared with images."""
        if COLUMN not in self.summary.columns.passed_over:
            return None
        from scheduler_service.data.formats import visuals

        path = self.parts[0].path
        return self.extras(("visuals", 1), lambda: visuals.index_arrays(path, self.source_rows()))

    def processor_record(self) -> Mapping[str, Any] | None:
        arrays = self.visual_arrays()
        return json.loads(arrays["record"].tobytes()) if arrays else None

    def stored_visuals(self, row: int) -> list[StoredVisual]:
        if not (arrays := self.visual_arrays()):
            return []
        from scheduler_service.data.formats import visuals

        memory = despite_deletion(functools.partial(self._memory_of_tokens, self._mapped(), False))
        return visuals.read_row(memory, arrays, self._source_row(row))

    def _stored(
        self, index: MappedIndex, row: int, start: int, length: int
    ) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """A view of tokens, which may go on to the end of the row's run, and their mask."""
        first, _, token_byte, mask_bit, code, converted = index.run_of(row)
        start += int(np.add.reduce(index.lengths[first:row], dtype=np.int64))
        dtype = np.dtype(code.decode())
        memory = despite_deletion(functools.partial(self._memory_of_tokens, index, converted))
        tokens = np.frombuffer(memory, dtype, length, token_byte + start * dtype.itemsize)
        if mask_bit < 0:
            return tokens, None
        byte, bit = divmod(mask_bit + start, 8)
        bits = np.unpackbits(np.frombuffer(index.memory, np.uint8, (bit + length + 7) // 8, byte))
        return tokens, bits[bit : bit + length].view(np.bool_)

    def _memory_of_tokens(self, index: MappedIndex, converted: bool) -> mmap.mmap:
        data_file = self.parts[-1]
        data_file.check_unchanged()  # reading the map of a file cut short would kill the process
        return index.memory if converted else _map_data(data_file.path, data_file.stamp)

    def _index(self, advance: Advance) -> tuple[Summary, Stamp]:
        load = functools.partial(read_summary, self._entry, self._cache)
        return self._cache.once(self._entry, load, lambda: self._build(advance), advance)

    def _build(self, advance: Advance) -> tuple[Summary, Stamp]:
        from scheduler_service.data import formats  # with a warm cache, pyarrow is never loaded

        self.check_unchanged()
        path = self.parts[0].path
        format = formats.detect(path)

        def chunks() -> Iterator[Chunk]:
            yield from format.chunks(path, self._source, advance)
            for part in self.parts:
                part.check_not_written()

        return write_index(self._entry, self._cache, chunks(), format.name, format.row_word)

    def _mapped(self) -> MappedIndex:
        """Costs one stat. An index that was deleted or damaged under a running job is rebuilt."""

        def attempt() -> MappedIndex:
            if not self._index_stamp.holds_for(self._entry):
                _, self._index_stamp = self._index(ignore_progress)
            return _map_index(self._entry, self._index_stamp)

        return despite_deletion(attempt)

    def _source_row(self, row: int) -> int:
        first, source_row, *_ = self._mapped().run_of(row)
        return source_row + row - first

    @functools.cached_property
    def _tokens(self) -> Shard:
        """The token column that stands beside this shard's column of lengths."""
        return self.with_column(self.summary.columns.tokens)

    def _row_with_tokens(self, row: int) -> int:
        tokens, source_row = self._tokens, self._source_row(row)
        rows = range(tokens.summary.rows)
        first = bisect.bisect_left(rows, source_row, key=tokens._source_row)
        end = bisect.bisect_right(rows, source_row, first, key=tokens._source_row)
        found = [tokens.length(document) for document in range(first, end)]
        if found != [self.length(row)]:
            columns = self.summary.columns
            raise InputError(
                f"{self.locate(row)}: column {columns.lengths!r} says {self.length(row)} tokens, "
                f"but {columns.tokens!r} holds {' + '.join(map(str, found)) or 0}; "
                f"the lengths are stale, so pass --column {columns.tokens}"
            )
        return first


@functools.lru_cache(_OPEN_FILES // 2)
def _map_data(path: Path, stamp: Stamp) -> mmap.mmap:
    return map_file(path)


@functools.lru_cache(_OPEN_FILES // 2)
def _map_index(entry: Path, stamp: Stamp) -> MappedIndex:
    return MappedIndex(entry)
