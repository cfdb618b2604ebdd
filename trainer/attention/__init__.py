"""Causal attention over a pack of documents that a group of ranks shares in zigzag order."""

from .backend import Backend
from .dispatch import attention
from .layout import PackLayout, shard_indices
from .selection import BACKEND_NAMES, prepare_environment, select_backend

__all__ = [
    "BACKEND_NAMES",
    "Backend",
    "PackLayout",
    "attention",
    "prepare_environment",
    "select_backend",
    "shard_indices",
]
