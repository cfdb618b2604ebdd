"""Changes an attribute of another library's object for a while, and then puts it back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of this one object, until `undo` is closed."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The same for the length of a block."""
    with ExitStack() as undo:
        patch(undo, owner, name, value)
        yield
