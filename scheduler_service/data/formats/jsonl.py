"""JSON Lines: an object on each line, or else a bare list of tokens or a bare length."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scheduler_service.data.formats.columns import COMPANIONS, TOKEN_NAMES, choose_columns, kind_of
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import chunks_of
from scheduler_service.data.formats.text import line_blocks, trimmed
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import Chunk, Columns
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError
from scheduler_service.text import DECODER, json_fault, plain

Record = dict[str, Any]

_SCALAR_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_OBJECT = pa.struct([])


def read(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    columns = None
    for lines, origin in _nonblank_lines(path, advance):
        records = _parse_records(lines, origin)
        columns = _choose(records, origin, source, columns)
        if columns.lengths is not None:
            arrays = {columns.lengths: _lengths(records, columns.lengths, origin)}
        else:
            arrays = {name: _lists(records, name, origin) for name in columns.read}
            if any("true" in line or "false" in line for line in lines):
                _refuse_booleans(records, columns.read[0], origin)
        yield from chunks_of(arrays, columns, origin, source)


def _nonblank_lines(path: Path, advance: Advance) -> Iterator[tuple[list[str], Origin]]:
    for first, block in line_blocks(path, advance):
        lines = list(map(trimmed, block))
        numbers = first + np.flatnonzero(list(map(len, lines)))
        if len(numbers):
            yield list(filter(None, lines)), Origin(path, "line", numbers)


def _parse_records(lines: Sequence[str], origin: Origin) -> list[Record]:
    """One object for each line, or an error that names the line."""
    records = []
    for row, line in enumerate(lines):
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            if line == "{" or line.replace(" ", "")[:2] in ("[", "[{"):
                raise _not_lines(origin, row) from None
            fix = "each line must hold one whole JSON object"
            raise origin.error(row, f"{json_fault(error)}; {fix}") from None
        if isinstance(value, list):
            # In a .json file, a list of numbers could as well be all the lengths.
            if ".json" in origin.path.suffixes or (value and isinstance(value[0], dict | list)):
                raise _not_lines(origin, row)
            value = {"input_ids": value}
        elif type(value) in (int, float):
            value = {"length": value}
        elif not isinstance(value, dict):
            raise origin.error(row, f"{_shown(value)} is not a JSON object; write one to a line")
        records.append(value)
    return records


def _not_lines(origin: Origin, row: int) -> InputError:
    return origin.error(
        row,
        "this is one JSON document, not JSON Lines; write one object to a line, "
        "as `jq -c '.[]'` does for a list and `jq -c .` for indented objects",
    )


def _choose(
    records: list[Record], origin: Origin, source: DataSource, expected: Columns | None
) -> Columns:
    """The columns of a block of lines, which must be those of the blocks before it."""
    types = _types(records)
    if expected is None:
        # With nothing but nulls so far, the name alone has to tell.
        lists = (*TOKEN_NAMES, *COMPANIONS, source.column, *source.mask_columns)
        for name, type in types.items():
            if type == pa.null() and (name in lists or len(types) == 1):
                types[name] = pa.list_(pa.int64())
        first_line = {name: types[name] for name in records[0]}
        expected = choose_columns(
            origin.path, first_line if source.column is None else types, source
        )
        known = {}
    else:
        known = {
            name: pa.list_(pa.int64()) for name in (expected.tokens, *expected.companions) if name
        }
        if expected.lengths is not None:
            known[expected.lengths] = pa.int64()
    columns = choose_columns(origin.path, types | known, replace(source, column=expected.read[0]))
    for name in columns.companions if known else ():
        if name not in expected.companions:
            row = next(row for row, record in enumerate(records) if name in record)
            raise origin.error(row, f"{name!r} is new; give it on every line or on none")
    ignored = tuple(dict.fromkeys((*expected.ignored, *columns.ignored)))
    columns = replace(columns, rejected=expected.rejected, ignored=ignored)
    read = columns.read
    for row, record in enumerate(records):
        for name in read if record.get(read[0]) else read[:1]:
            if name not in record:
                raise origin.error(row, f"{name!r} is missing; give it on every line")
    return columns


def _types(records: list[Record]) -> dict[str, pa.DataType]:
    """Each column's type. A bad value does not decide it; reading reports that value's line."""
    types: dict[str, pa.DataType] = {}
    settled = set()
    objects: dict[str, Record] = {}  # the members that a column's objects have between them
    for record in records:
        for name, value in record.items():
            if name in settled or (value is None and name in types):
                continue
            if isinstance(value, dict):
                objects.setdefault(name, {}).update(item for item in value.items() if item[1])
            type = _type_of(value)
            if type is not types.get(name):
                types[name], kind = type, kind_of(type)
                if kind == "tokens" or (kind == "number" and name not in COMPANIONS):
                    settled.add(name)
    return types | {name: _struct_of(objects[name]) for name in objects.keys() - settled}


def _struct_of(members: Record, depth: int = 8) -> pa.DataType:
    return pa.struct(
        (plain(name), _struct_of(v, depth - 1) if depth and isinstance(v, dict) else _type_of(v))
        for name, v in members.items()
    )


def _type_of(value: Any) -> pa.DataType:
    """Enough to choose columns by. Any list of numbers counts as tokens until it is read."""
    if isinstance(value, list):
        item = _type_of(value[0]) if value else pa.null()
        return pa.list_(pa.int64() if item in (pa.null(), pa.float64()) else item)
    return pa.null() if value is None else _SCALAR_TYPES.get(type(value), _OBJECT)


def _lengths(records: list[Record], name: str, origin: Origin) -> pa.Array:
    values = [record[name] for record in records]
    for row, value in enumerate(values):
        if value is not None and (type(value) not in (int, float) or abs(value) > 2**53):
            raise origin.error(row, f"{name!r} is {_shown(value)}; write a count of tokens")
    return pa.array(values, pa.float64())


def _lists(records: list[Record], name: str, origin: Origin) -> pa.Array:
    """`struct` checks and packs integers at twice Arrow's speed. A null row becomes empty."""
    rows = [_packed(record.get(name), name, origin, row) for row, record in enumerate(records)]
    offsets = np.cumsum([0, *map(len, rows)]) // 8
    values = pa.Array.from_buffers(pa.int64(), offsets[-1], [None, pa.py_buffer(b"".join(rows))])
    return pa.Array.from_buffers(
        pa.large_list(pa.int64()), len(rows), [None, pa.py_buffer(offsets)], children=[values]
    )


def _packed(values: Any, name: str, origin: Origin, row: int) -> bytes:
    if values is None:
        return b""
    if not isinstance(values, list):
        raise origin.error(row, f"{name!r} is {_shown(values)}; write a list of integers")
    try:
        return struct.pack(f"{len(values)}q", *values)
    except struct.error:  # 3.0 will do, as pandas writes it
        for value in values:
            if not isinstance(value, int | float) or not abs(value) < 2**63 or value != int(value):
                raise _not_integer(value, name, origin, row) from None
        return struct.pack(f"{len(values)}q", *map(int, values))


def _refuse_booleans(records: list[Record], name: str, origin: Origin) -> None:
    """A mask may hold them, but they are no tokens."""
    for row, record in enumerate(records):
        if bool in set(map(type, values := record[name] or ())):
            raise _not_integer(next(v for v in values if isinstance(v, bool)), name, origin, row)


def _not_integer(value: Any, name: str, origin: Origin, row: int) -> InputError:
    return origin.error(row, f"{name!r} holds {_shown(value)}; write integers only")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."
