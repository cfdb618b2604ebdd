"""Feeds Megatron Core's own schedules and models from our plans."""

from trainer.megatron.batches import get_batch
from trainer.megatron.loader import MegatronLoader, MegatronStep

__all__ = ["MegatronLoader", "MegatronStep", "get_batch"]
