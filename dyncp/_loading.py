"""Imports our `trainer` package, even in a project that has a `trainer` of its own."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _trainer

_EXTRAS = {"torch": "trainer", "transformers": "trainer,hf", "trl": "trl"}


@functools.cache
def _trainer_name() -> str:
    """One name for the life of the process, so that each class exists once."""
    if "trainer" in sys.modules:
        origin = getattr(sys.modules["trainer"], "__file__", None)
    else:
        origin = getattr(find_spec("trainer"), "origin", None)
    ours = origin and Path(origin).parent.resolve() == Path(_trainer.__path__[0])
    return "trainer" if ours else _trainer.__name__


def load(module: str) -> ModuleType:
    package, dot, rest = module.partition(".")
    try:
        return importlib.import_module(
            _trainer_name() + dot + rest if package == "trainer" else module
        )
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise ModuleNotFoundError(
            f"this part of dyncp needs {error.name}; pip install 'dyncp[{_EXTRAS[error.name]}]'",
            name=error.name,
        ) from error


def forward(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of a module that offers what `module` does."""
    home = load(module)

    def attribute(name: str) -> Any:
        if name not in home.__all__:
            raise AttributeError(f"dyncp.{module.partition('.')[2]} has no attribute {name!r}")
        return getattr(home, name)

    return attribute, lambda: list(home.__all__), home.__all__
