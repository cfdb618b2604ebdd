"""Causal attention over a pack of documents that a group of ranks shares in zigzag order."""

from .dispatch import attention
from .exchange import RowExchange, all_gather, all_to_all
from .layer import AttentionLayer
from .layout import Backend, PackLayout
from .operators import keep_attention
from .selection import BACKEND_NAMES, expected_kernel, prepare_environment, select_backend
from .sharding import Runs, Sharding, shard_indices

__all__ = [
    "BACKEND_NAMES",
    "AttentionLayer",
    "Backend",
    "PackLayout",
    "RowExchange",
    "Runs",
    "Sharding",
    "all_gather",
    "all_to_all",
    "attention",
    "expected_kernel",
    "keep_attention",
    "prepare_environment",
    "select_backend",
    "shard_indices",
]
