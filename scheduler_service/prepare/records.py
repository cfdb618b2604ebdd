"""Reads the rows of an input file: JSON, plain text, Parquet or Arrow."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from scheduler_service.data import formats
from scheduler_service.data.formats.arrow import IpcFile, ParquetFile
from scheduler_service.data.formats.text import line_blocks, open_text, trimmed
from scheduler_service.data.storage.discovery import TEXT_SUFFIXES, format_by_name
from scheduler_service.data.storage.progress import Advance
from scheduler_service.data.storage.trees import DataFile
from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import TEXT_KEYS, is_parts, looks_like_weight
from scheduler_service.text import DECODER, json_fault

Record = dict[str, Any]

_CHUNK_ROWS = 256
_CHUNK_CHARACTERS = 1 << 20
_TABLE_ROWS = 256
_BLOCK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
# One quoted string, or a bracket, is all that it takes to find where a broken value ends.
_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|([][{}])')


class RawRow(NamedTuple):
    """`value` is a record, or JSON that is parsed where the row is tokenized."""

    location: str
    value: Record | str
    size: int

    def record(self) -> Record:
        if not isinstance(self.value, str):
            return self.value
        try:
            return _as_record(DECODER.decode(self.value))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(json_fault(error)) from None


def read_chunks(
    file: DataFile, wanted: Collection[str], text_rows: str, advance: Advance
) -> Iterator[list[RawRow]]:
    """A file's rows. If its digest has been taken, all are from that content, or this raises.

    A chunk counts only if the file was not touched while it was read. After a touch that left the
    content as it was, the file is opened again, and read on from the last chunk that counted.
    """
    if not file.digest:
        yield from _batched(_read_rows(file.path, wanted, text_rows, advance))
        return
    done = 0
    while True:
        file.check_unchanged()
        rows = _read_rows(file.path, wanted, text_rows, advance)
        try:
            for chunk in _batched(itertools.islice(rows, done, None)):
                if not file.stamp.holds_for(file.path):
                    break
                done += len(chunk)
                yield chunk
        except (InputError, OSError):
            if file.stamp.holds_for(file.path):
                raise
        if file.stamp.holds_for(file.path):
            return


def _batched(rows: Iterable[RawRow]) -> Iterator[list[RawRow]]:
    batch: list[RawRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) == _CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read_rows(
    path: Path, wanted: Collection[str], text_rows: str, advance: Advance
) -> Iterator[RawRow]:
    """A table's columns that are not `wanted` are left unread, and given as nulls."""
    format = formats.detect(path)
    with formats.explaining_damage(path, format):
        if format in (formats.PARQUET, formats.ARROW):
            yield from _table_rows(path, format, wanted, advance)
            return
        kind = _kind_of_text(path) if format in (formats.JSONL, formats.CSV) else None
        if kind == "lines":
            for first, lines in line_blocks(path, advance):
                for number, line in enumerate(map(trimmed, lines), first):
                    if line:
                        yield RawRow(f"line {number}", line, len(line))
        elif kind == "document":
            with open_text(path) as (text, bytes_read):
                yield from _JsonDocument(path, text, bytes_read, advance).rows()
        elif kind == "plain":
            yield from _plain_rows(path, text_rows, advance)
        else:
            raise InputError(
                f"{path} is not JSON, JSON Lines, Parquet, Arrow or text ending in "
                f"{', '.join(TEXT_SUFFIXES)}; convert it to one"
            )


def _kind_of_text(path: Path) -> str | None:
    with open_text(path) as (text, _):
        head = trimmed(text.read(_BLOCK_CHARACTERS))
    line, _, rest = head.partition("\n")
    first = None
    with contextlib.suppress(ValueError, RecursionError):
        first = json.loads(line)
    named = format_by_name(path)
    if named is None and set(TEXT_SUFFIXES).intersection(map(str.lower, path.suffixes)):
        if not re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
            return "plain"
    elif named == "csv" or (named is None and not head.startswith(("{", "["))):
        return None if head else "lines"
    if head.startswith("["):
        is_chat = isinstance(first, list) and first and _is_message(first[0])
        return "lines" if is_chat else "document"
    is_indented = re.match(r'\{\s*$|\{\s*".*[,[{]\s*$', line) and not rest.startswith("{")
    return "document" if is_indented else "lines"


def holds_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value.keys() & {"role", "from"})
        and bool(value.keys() & {"content", "value"})
    )


def _as_record(value: Any) -> Record:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list):
        return {"messages": value}
    raise InputError(f"{json.dumps(value)} is not a JSON object")


class _JsonDocument:
    """An array of rows, or indented objects one after another, read a block at a time."""

    def __init__(
        self, path: Path, text: TextIO, bytes_read: Callable[[], int], advance: Advance
    ) -> None:
        self._path, self._text, self._bytes_read, self._advance = path, text, bytes_read, advance
        self._buffer, self._at, self._line, self._done = "", 0, 1, 0

    def rows(self) -> Iterator[RawRow]:
        numbers = itertools.count()
        while next_character := self._peek():
            if next_character != "[":
                yield self._row(next(numbers))
                continue
            self._move(self._at + 1)
            while self._peek() != "]":
                if not self._peek():
                    raise self._error("the array never closes, so the file is cut short")
                yield self._row(next(numbers))
                if self._peek() == ",":
                    self._move(self._at + 1)
                elif self._peek() not in ("]", ""):
                    raise self._error("a comma is missing between two rows")
            self._move(self._at + 1)

    def _row(self, number: int) -> RawRow:
        location, value = f"line {self._line} (row {number})", None
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._fill():
                    break
            except (ValueError, RecursionError):
                value = None
                if end := self._end_of_broken_value():
                    break
                if not self._fill():
                    raise self._error("this row is not valid JSON, or is cut short") from None
        row = value if isinstance(value, dict) else self._buffer[self._at : end]
        size = end - self._at
        self._move(end)
        return RawRow(location, row, size)

    def _end_of_broken_value(self) -> int:
        """0 if the value runs on beyond what has been read."""
        if self._buffer[self._at] not in '[{"' and len(self._buffer) - self._at > 64:
            raise self._error(f"{self._buffer[self._at : self._at + 20]!r} is not JSON")
        depth = 0
        for token in _BRACKET.finditer(self._buffer, self._at):
            if token[1]:
                depth += 1 if token[1] in "[{" else -1
            if depth <= 0 and token.end() < len(self._buffer) - 1:
                return token.end()
        return 0

    def _peek(self) -> str:
        while True:
            self._move(_BETWEEN_VALUES.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _move(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> bool:
        more = self._text.read(max(_BLOCK_CHARACTERS, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
            self._advance(self._bytes_read() - self._done)
            self._done = self._bytes_read()
        return bool(more)

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}; mend the file")


def _plain_rows(path: Path, text_rows: str, advance: Advance) -> Iterator[RawRow]:
    lines = (
        numbered
        for first, block in line_blocks(path, advance)
        for numbered in enumerate(block, first)
    )
    if text_rows == "file":
        text = "".join(line for _, line in lines)
        yield RawRow("line 1", {"text": text}, len(text))
        return
    # Consecutive non-blank lines share a key in paragraph mode. In line mode each has its own.
    runs = itertools.groupby(
        lines, lambda item: bool(trimmed(item[1])) and (text_rows == "paragraph" or item[0])
    )
    for is_text, run in runs:
        if is_text:
            numbers, texts = zip(*run, strict=True)
            text = "".join(texts).removesuffix("\n").lstrip("\ufeff")
            yield RawRow(f"line {numbers[0]}", {"text": text}, len(text))


def _table_rows(
    path: Path, format: formats.Format, wanted: Collection[str], advance: Advance
) -> Iterator[RawRow]:
    file = ParquetFile(path) if format is formats.PARQUET else IpcFile(path, mapped=False)
    blank = dict.fromkeys(file.schema.names)
    names = [name for name in blank if name in wanted or looks_like_weight(name)]
    names = names or list(blank)[:1]
    readers = {name: _reader(file.schema.field(name)) for name in names}
    if isinstance(file, ParquetFile):
        batches = file.batches(names, advance, _TABLE_ROWS)
    else:
        batches = (batch.select(names) for batch in file.batches(advance))
    numbers = itertools.count()
    for batch in batches:
        batch.validate(full=True)
        for start in range(0, len(batch), _TABLE_ROWS):
            rows = batch.slice(start, _TABLE_ROWS)
            size = rows.nbytes // len(rows)
            for stored in rows.to_pylist():
                record = {name: readers[name](value) for name, value in stored.items()}
                yield RawRow(f"row {next(numbers)}", blank | record, size)


def _reader(field: pa.Field, name: str | None = None) -> Callable[[Any], Any]:
    """Turns a stored value into what the same row holds in JSON."""
    type, name = field.type, name or field.name
    extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(type, "extension_name", extension) == "arrow.json":
        return lambda value: _from_json(value, is_text=name in (*TEXT_KEYS, "prompt", "completion"))
    if pa.types.is_struct(type):
        # A struct has every key that any row has, and templates take a null key for a present one.
        fields = {child.name: _reader(child) for child in type}
        return lambda value: (
            value and {key: fields[key](item) for key, item in value.items() if item is not None}
        )
    if pa.types.is_map(type):
        read = _reader(type.item_field)
        return lambda value: value if value is None else {key: read(item) for key, item in value}
    if hasattr(type, "value_field"):
        read = _reader(type.value_field)
        return lambda value: value and list(map(read, value))
    return lambda value: value


def _from_json(stored: str | None, is_text: bool) -> Any:
    """`datasets` stores text that happens to be JSON, such as a tool's answer, without quotes."""
    try:
        value = stored and json.loads(stored)
    except ValueError:
        return stored
    is_content = isinstance(value, str) or is_parts(value) or holds_chat(value)
    return stored if is_text and not is_content else value
