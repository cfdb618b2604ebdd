"""Finds the processors that a collator holds.

It may keep one in an attribute, a closure, a default, a `partial` or a global variable, or call a
function that does. One that is missed costs only time, as its images are then decoded early.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

from transformers import ProcessorMixin

_DEPTH = 7  # as from the trainer's wrapper, through a lambda and a method, to a helper function


def processors_in(collator: Any) -> list[Any]:
    seen, level = {id(collator): collator}, [collator]
    for _ in range(_DEPTH):
        found = {id(part): part for each in level for part in _parts_of(each)}
        level = [part for key, part in found.items() if key not in seen and callable(part)]
        seen |= found
    return [each for each in seen.values() if isinstance(each, ProcessorMixin)]


def _parts_of(value: Any) -> Iterator[Any]:
    """What a call of it can use directly."""
    if isinstance(value, FunctionType):
        scope = value.__globals__
        yield from (scope[name] for name in _names_in(value.__code__) if name in scope)
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__, *_attributes_of(value.__self__))
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif not isinstance(value, type | ProcessorMixin):
        yield from (type(value).__call__, *_attributes_of(value))


def _attributes_of(owner: Any) -> list[Any]:
    return list(getattr(owner, "__dict__", {}).values())


def _names_in(code: CodeType) -> set[str]:
    """Those of its comprehensions and inner functions too."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
