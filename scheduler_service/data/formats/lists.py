"""Arrow columns as NumPy views, with no copy of their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Lists:
    """Row i is `values[offsets[i] : offsets[i + 1]]`, unless `valid` says that it is null."""

    offsets: NDArray[np.integer[Any]]
    values: pa.Array
    valid: NDArray[np.bool_] | None

    @classmethod
    def of(cls, column: pa.Array) -> Lists:
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if isinstance(column, pa.FixedSizeListArray):
            rows = np.arange(column.offset, column.offset + len(column) + 1)
            offsets = rows * column.type.list_size
        else:
            offsets = to_numpy(column.offsets)
        return cls(offsets, column.values, validity(column))

    def slice(self, start: int, stop: int) -> Lists:
        valid = None if self.valid is None else self.valid[start:stop]
        return Lists(self.offsets[start : stop + 1], self.values, valid)

    def lengths(self) -> NDArray[np.int64]:
        """Null rows count as empty."""
        lengths: NDArray[np.int64] = np.subtract(
            self.offsets[1:], self.offsets[:-1], dtype=np.int64
        )
        if lengths.min() < 0 or self.offsets[0] < 0 or self.offsets[-1] > len(self.values):
            raise pa.ArrowInvalid("a list's offsets are out of order")
        return lengths if self.valid is None else lengths * self.valid

    def flat(self) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """The values of all rows end to end, and which are not null (None: all)."""
        span = self.values[self.offsets[0] : self.offsets[-1]]
        values, valid = to_numpy(span), validity(span)
        if self.valid is None:
            return values, valid
        used = np.repeat(self.valid, np.diff(self.offsets))  # a null row may still own values
        return values[used], None if valid is None else valid[used]


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """The values of a numeric or boolean array; those under nulls are arbitrary."""
    type = array.type
    if len(array) == 0 or pa.types.is_null(type):
        return np.zeros(len(array), np.int64)
    if pa.types.is_boolean(type):
        return _bits(array.buffers()[1], array)
    dtype = dtype_of(type)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def dtype_of(type: pa.DataType) -> np.dtype[Any]:
    kind = "f" if pa.types.is_floating(type) else "i" if pa.types.is_signed_integer(type) else "u"
    return np.dtype(f"{kind}{type.bit_width // 8}")


def validity(array: pa.Array) -> NDArray[np.bool_] | None:
    """Which entries are not null; None when none is."""
    if array.null_count == 0:
        return None
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.bool_)
    return _bits(array.buffers()[0], array)


def _bits(buffer: pa.Buffer, array: pa.Array) -> NDArray[np.bool_]:
    byte, bit = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, (bit + len(array) + 7) // 8, byte)
    return np.unpackbits(packed, bitorder="little")[bit : bit + len(array)].view(np.bool_)
