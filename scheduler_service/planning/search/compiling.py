"""How the search is handed to Numba."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without Numba's runtime and its reference counts,
# which would cost more than the work in the inner loops. The option for that is private, so a
# test checks that it still has this effect.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call."""
    return cast(Function, numba.njit(**_INNER_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel for inner loops. A real call would pass every field of every array."""
    return cast(Function, numba.njit(forceinline=True, **_INNER_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compiles a function that Python calls, and caches it on disk with all that it calls."""
    # Numba notices a change only in the function's own file. It names cache files after the
    # function, so a digest in the name covers the kernels in the other files.
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return cast(Function, numba.njit(**_OPTIONS)(function))


def _digest_sources() -> str:
    """Of the files that kernels are compiled from; `tuning` reaches them as an argument."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    files = [file for file in files if file.name.endswith(".py") and file.name != "tuning.py"]
    files.append(resources.files("scheduler_service.planning") / "simulation.py")  # for 1F1B
    sources = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(sources).hexdigest()[:12]


_SOURCES = _digest_sources()
