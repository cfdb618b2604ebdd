"""Plans and packs samples that arrive at run time, as in reinforcement learning."""

from .batch import Rollouts
from .loader import RolloutLoader
from .microbatch import RolloutMicrobatch
from .step import RolloutStep

__all__ = ["RolloutLoader", "RolloutMicrobatch", "RolloutStep", "Rollouts"]
