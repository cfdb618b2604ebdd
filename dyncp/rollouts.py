"""Plans and packs samples that arrive at run time, as in reinforcement learning."""

from typing import TYPE_CHECKING

from ._loading import forward

if TYPE_CHECKING:
    from trainer.rollouts import *  # noqa: F403
else:
    __getattr__, __dir__, __all__ = forward("trainer.rollouts")
