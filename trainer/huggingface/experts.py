"""Runs transformers' stacked experts as grouped products in the compute type."""

from __future__ import annotations

from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..device import in_compute_dtype
from ..patching import patch
from ..sharding import local
from .parts import experts_of


def is_stacked(experts: nn.Module) -> bool:
    """Whether it follows transformers' `ExpertsInterface`: weights are `[experts, ...]`."""
    counts = {len(weight) for weight in experts.parameters(recurse=False)}
    return hasattr(experts, "is_transposed") and counts == {getattr(experts, "num_experts", None)}


def follow_autocast(model: nn.Module, undo: ExitStack) -> None:
    """Makes the model's stacked experts multiply in autocast's dtype.

    PyTorch's grouped matmul ignores autocast, and in float32 it falls back to a loop that
    synchronises with the GPU.
    """
    for experts in experts_of(model).values():
        if is_stacked(experts) and "forward" not in vars(experts):
            patch(undo, experts, "forward", MethodType(_forward, experts))


def _forward(experts: nn.Module, *arguments: Tensor, **named: Tensor) -> Tensor:
    hidden, picks, weights = (*arguments, *named.values())  # families name them differently
    return multiply(experts, in_compute_dtype(hidden), picks, weights).to(hidden.dtype)


def multiply(experts: Any, rows: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """The module's own `forward`, on this rank's experts in the type of the rows.

    `rows` is `[T, H]`. `picks` and `weights` are `[T, k]`, and `picks` counts this rank's experts.
    """
    own = dict(experts.named_parameters(recurse=False))
    cast = {name: local(parameter).to(rows.dtype) for name, parameter in own.items()}
    if any(cast[name] is not own[name] for name in own):
        experts, original = object.__new__(type(experts)), experts
        count = len(next(iter(cast.values())))
        vars(experts).update(vars(original) | {"_parameters": cast, "num_experts": count})
    output: Tensor = type(experts).forward(experts, rows, picks, weights)
    return output
