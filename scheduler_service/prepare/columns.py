"""The columns of a prepared dataset.

Version 1 has `input_ids` (large_list<int32>) and `loss_mask` (large_list<bool>, true on targets).
A pair has them twice, behind `chosen_` and `rejected_`. Columns kept from the input follow.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scheduler_service.data import Row
from scheduler_service.data.formats.arrow import PREPARED_KEY, PREPARED_VERSION
from scheduler_service.errors import InputError

if TYPE_CHECKING:
    from scheduler_service.prepare.pipeline import Prepared

_SIDES = {1: ("",), 2: ("chosen_", "rejected_")}
_TYPES = {"input_ids": pa.large_list(pa.int32()), "loss_mask": pa.large_list(pa.bool_())}

OWN_NAMES = [side + name for sides in _SIDES.values() for side in sides for name in _TYPES]


def schema_of(rows: Sequence[Prepared], keep: Sequence[str], tokenizer_name: str) -> pa.Schema:
    """A kept column has the type of its first values; if they share none, it is text."""
    types = {s + name: type for s in _SIDES[len(rows[0].sides)] for name, type in _TYPES.items()}
    for i, name in enumerate(keep):
        values = [row.kept[i] for row in rows]
        array = _array(values, None)
        # A struct or an empty list has a type that later rows would outgrow.
        is_open = array is None or "struct" in str(array.type) or "null" in str(array.type)
        types[name] = pa.string() if array is None or is_open else array.type
    metadata = {PREPARED_KEY: str(PREPARED_VERSION), b"dyncp.prepared.tokenizer": tokenizer_name}
    return pa.schema(types, metadata)


def record_batch(rows: Sequence[Prepared], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for side in zip(*(row.sides for row in rows), strict=True):
        offsets = np.cumsum([0, *(len(row.tokens) for row in side)])
        tokens = np.concatenate([row.tokens for row in side], dtype=np.int32)
        masks = np.concatenate(list(map(mask_of, side)))
        columns += [pa.LargeListArray.from_arrays(offsets, flat) for flat in (tokens, masks)]
    for i, field in enumerate(list(schema)[len(columns) :]):
        values = [row.kept[i] for row in rows]
        if field.type == pa.string():
            values = list(map(_as_text, values))
        if (array := _array(values, field.type)) is None:
            at = next(j for j, value in enumerate(values) if _array([value], field.type) is None)
            raise InputError(
                f"{rows[at].where}: {field.name!r} is {values[at]!r:.40}, which does not go into a "
                f"column of {field.type}; give it one type, or do not keep it"
            )
        columns.append(array)
    return pa.record_batch(columns, schema)


def mask_of(row: Row) -> Any:
    return np.ones(len(row.tokens), np.bool_) if row.loss_mask is None else row.loss_mask


def _as_text(value: Any) -> str | None:
    if isinstance(value, str | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _array(values: list[Any], type: pa.DataType | None) -> Any:
    """None unless the values fit the type as they are."""
    try:
        array = pa.array(values)
        if type is None or array.type == type:
            return array
        is_number = pa.types.is_integer(array.type) and pa.types.is_floating(type)
        return array.cast(type) if is_number or "null" in str(array.type) else None
    except (pa.ArrowException, ValueError, OverflowError):
        return None
