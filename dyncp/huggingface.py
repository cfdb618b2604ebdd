"""Unmodified transformers models and trainers on packed microbatches. Needs the `hf` extra."""

from typing import TYPE_CHECKING

from ._loading import forward

if TYPE_CHECKING:
    from trainer.huggingface import *  # noqa: F403
else:
    __getattr__, __dir__, __all__ = forward("trainer.huggingface")
