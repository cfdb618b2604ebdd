"""Typed records for the kernels: a class declares the fields, and NumPy holds the values."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar, cast, get_args, get_type_hints, overload

import numpy as np
from numpy.typing import NDArray

from scheduler_service.planning.cost import Floats, Ints

R = TypeVar("R")

_CODES = {int: "i8", float: "f8", bool: "?", Ints: "i8", Floats: "f8"}


class Table(Protocol[R]):
    """An array of records. A record taken from it is a view; a field's name gives its column."""

    @overload
    def __getitem__(self, index: int | tuple[int, int]) -> R: ...
    @overload
    def __getitem__(self, index: slice | Ints) -> Table[R]: ...
    @overload
    def __getitem__(self, index: str) -> NDArray[Any]: ...
    def __setitem__(self, index: int | slice | str, value: R | Table[R] | NDArray[Any]) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[R]: ...
    def copy(self) -> Table[R]: ...


def table(kind: type[R], *shape: int) -> Table[R]:
    """Records of zeros. A field declared as `Annotated[Floats, n]` is an array of n."""
    return cast(Table[R], np.zeros(shape, _dtype(cast(type, kind))))


def record(kind: type[R], **fields: float) -> R:
    """Fields that are not given have the class's default, or else are zero."""
    records = table(kind, 1)
    defaults = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
    for name, value in (defaults | fields).items():
        records[name][0] = value
    return records[0]


@functools.cache
def _dtype(kind: type) -> np.dtype[Any]:
    fields = []
    for name, hint in get_type_hints(kind, include_extras=True).items():
        base, *shape = get_args(hint) or (hint,)
        fields.append((name, _CODES[base], tuple(shape)))
    return np.dtype((np.record, fields), align=True)
