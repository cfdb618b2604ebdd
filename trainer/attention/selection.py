"""Chooses the attention backend at start-up."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch

from scheduler_service.errors import InputError
from trainer.attention.backend import Backend
from trainer.attention.dispatch import check_heads
from trainer.attention.ring import RingBackend, kernel_for

if TYPE_CHECKING:
    from trainer.groups import CpGroups

BACKEND_NAMES = ("auto", "te", "torch")

_log = logging.getLogger(__name__)


def prepare_environment(name: str) -> None:
    """Set what a backend reads from the environment. Call it before making process groups."""
    if name not in BACKEND_NAMES:
        raise InputError(f"no attention backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")


def select_backend(
    name: str,
    groups: CpGroups,
    *,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int | None = None,
) -> Backend:
    """Choose a backend for such heads, and log why. Every rank of the world must call it."""
    prepare_environment(name)
    value_dim = head_dim if value_dim is None else value_dim
    check_heads(heads, kv_heads, head_dim, value_dim)
    kernel_for(torch.device(groups.device), dtype, head_dim, value_dim)
    if name == "te":
        raise InputError("Transformer Engine is not supported yet; use --attention-backend torch")
    backend = RingBackend("requested" if name == "torch" else "the only backend")
    _log.info("attention backend: %s (%s)", backend.name, backend.reason)
    return backend
