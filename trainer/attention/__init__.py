"""Causal attention over a pack of documents that a group of ranks shares in zigzag order."""

from trainer.attention.backend import Backend
from trainer.attention.dispatch import attention
from trainer.attention.layout import PackLayout, shard_indices
from trainer.attention.selection import BACKEND_NAMES, prepare_environment, select_backend

__all__ = [
    "BACKEND_NAMES",
    "Backend",
    "PackLayout",
    "attention",
    "prepare_environment",
    "select_backend",
    "shard_indices",
]
