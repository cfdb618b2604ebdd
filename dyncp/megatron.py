"""Feeds Megatron Core's own schedules and models from our plans."""

from typing import TYPE_CHECKING

from ._loading import forward

if TYPE_CHECKING:
    from trainer.megatron import *  # noqa: F403
else:
    __getattr__, __dir__, __all__ = forward("trainer.megatron")
