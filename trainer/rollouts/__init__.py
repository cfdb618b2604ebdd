"""Plans and packs samples that arrive at run time, as in reinforcement learning."""

from trainer.rollouts.batch import Rollouts
from trainer.rollouts.loader import RolloutLoader
from trainer.rollouts.microbatch import RolloutMicrobatch
from trainer.rollouts.step import RolloutStep

__all__ = ["RolloutLoader", "RolloutMicrobatch", "RolloutStep", "Rollouts"]
