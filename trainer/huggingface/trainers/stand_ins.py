"""What TRL's code gets in place of a model and an accelerator."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Self

from torch import Tensor


class SuppliedOutputs(SimpleNamespace):
    """A model whose outputs are known already. They are its attributes."""

    def __call__(self, **_inputs: object) -> Self:
        return self


class LoneAccelerator:
    """An accelerator without other ranks, for code that is given the global batch."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def gather(self, values: Tensor) -> Tensor:
        return values.detach() if values.ndim else values.detach()[None]

    gather_for_metrics = gather

    def reduce(self, values: Tensor, *_: object, **__: object) -> Tensor:
        return values

    pad_across_processes = reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


class MainAccelerator:
    """An accelerator that calls every rank the main one, so that each writes its own files."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
