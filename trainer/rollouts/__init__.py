"""Plans and packs samples that arrive at run time, as in reinforcement learning."""

from ..loader.microbatch import PackedMicrobatch as RolloutMicrobatch
from .batch import Rollouts
from .loader import RolloutLoader
from .step import RolloutStep

__all__ = ["RolloutLoader", "RolloutMicrobatch", "RolloutStep", "Rollouts"]
