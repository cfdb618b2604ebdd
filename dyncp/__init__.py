"""Dynamic context parallelism for long-context training.

`__init__.pyi` lists the names. Each loads at its first use, so planning needs no torch.
"""

import ast
from pathlib import Path
from typing import Any

import scheduler_service.nccl  # noqa: F401 (sets NCCL's environment before any group can exist)

from ._loading import load

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(load(_HOMES[name]), name)
    if name in ("huggingface", "megatron", "rollouts"):
        return load(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
