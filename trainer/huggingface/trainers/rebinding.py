"""Finds the processor that a collator holds, and makes a copy of the collator that holds another.

A collator may keep it in an attribute, a closure, a default, a `partial` or a global variable, or
call a function that does. The user's own objects stay as they are.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from transformers import ProcessorMixin

_DEPTH = 5  # as from the trainer's wrapper, through a lambda and a method, to a helper function


def processors_in(collator: Any) -> list[Any]:
    found: dict[int, Any] = {}
    _Rebinding(lambda processor: found.setdefault(id(processor), processor)).of(collator, _DEPTH)
    return list(found.values())


@contextmanager
def with_processor(collator: Any, old: Any, new: Any) -> Iterator[Any]:
    """A copy for one call. What that assigns to attributes or globals then goes to the original."""
    rebinding = _Rebinding(lambda processor: new if processor is old else processor)
    try:
        yield rebinding.of(collator, _DEPTH)
    finally:
        for original, copied, before in rebinding.namespaces:
            original.update(_changed(before, copied))


class _Rebinding:
    """Copies only the objects that lead to a processor which `swap` replaces."""

    def __init__(self, swap: Callable[[Any], Any]) -> None:
        self._swap = swap
        # For each copy: the original's variables, the copy's, and what those were at first.
        self.namespaces: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []

    def of(self, value: Any, depth: int) -> Any:
        if isinstance(value, ProcessorMixin):
            return self._swap(value)
        if not depth or not callable(value) or isinstance(value, type):
            return value
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, MethodType):
            parts = self.of(value.__func__, depth), self._object(value.__self__, depth)
            is_same = parts[0] is value.__func__ and parts[1] is value.__self__
            return value if is_same else MethodType(*parts)
        if isinstance(value, functools.partial):
            ordered = dict(enumerate([value.func, *value.args]))
            changes, named = self._changes(ordered, depth), self._changes(value.keywords, depth)
            if changes or named:
                function, *arguments = (ordered | changes).values()
                return functools.partial(function, *arguments, **value.keywords | named)
            return value
        return self._object(value, depth)

    def _changes(self, values: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
        values = dict(values)  # another thread may add to them
        return _changed(values, {name: self.of(each, depth - 1) for name, each in values.items()})

    def _object(self, owner: Any, depth: int) -> Any:
        if isinstance(owner, ProcessorMixin):
            return self._swap(owner)
        attributes = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
        if not (changes := self._changes(attributes, depth)):
            return owner
        if (copied := copy.copy(owner)) is owner:  # as a cached function is
            return owner
        vars(copied).update(changes)
        self.namespaces.append((attributes, vars(copied), dict(vars(copied))))
        return copied

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        scope, cells = function.__globals__, dict(enumerate(function.__closure__ or ()))
        defaults, keywords = dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__
        used = {name: scope[name] for name in _names_in(function.__code__) if name in scope}
        parts = used, dict(_contents(cells)), defaults, keywords or {}
        changes = [self._changes(each, depth) for each in parts]
        if not any(changes):
            return function
        new_globals, new_cells, new_defaults, new_keywords = changes
        if new_globals:
            scope = scope | new_globals
            self.namespaces.append((function.__globals__, scope, dict(scope)))
        cells |= {index: CellType(value) for index, value in new_cells.items()}
        arguments = tuple((defaults | new_defaults).values()), tuple(cells.values())
        copied = FunctionType(function.__code__, scope, function.__name__, *arguments)
        copied.__kwdefaults__ = (keywords or {}) | new_keywords
        return copied


def _changed(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        name: new for name, new in after.items() if name not in before or before[name] is not new
    }


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> Iterable[str]:
    """Those of its comprehensions and inner functions too."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _contents(cells: Mapping[int, CellType]) -> Iterator[tuple[int, Any]]:
    for index, cell in cells.items():
        try:
            yield index, cell.cell_contents
        except ValueError:  # its variable has no value yet
            continue
