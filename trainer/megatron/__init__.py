"""Feeds Megatron Core's own schedules and models from our plans."""

from .batches import get_batch
from .loader import MegatronLoader, MegatronStep
from .scheduler import install_scheduler

__all__ = ["MegatronLoader", "MegatronStep", "get_batch", "install_scheduler"]
