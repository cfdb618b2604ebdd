"""Unmodified transformers models and trainers on packed microbatches. Needs the `hf` extra.

The trainers load at their first use, so accelerate and TRL stay optional.
"""

from typing import TYPE_CHECKING, Any

from ._loading import forward, load

if TYPE_CHECKING:
    from trainer.huggingface import *  # noqa: F403
    from trainer.huggingface.trainers.distillation import (
        DistillationTrainer as DistillationTrainer,
    )
    from trainer.huggingface.trainers.dpo import DPOTrainer as DPOTrainer
    from trainer.huggingface.trainers.grpo import GRPOTrainer as GRPOTrainer
    from trainer.huggingface.trainers.sft import SFTTrainer as SFTTrainer
    from trainer.huggingface.trainers.trainer import Trainer as Trainer
else:
    _TRAINERS = {
        "Trainer": "trainer",
        "SFTTrainer": "sft",
        "DPOTrainer": "dpo",
        "GRPOTrainer": "grpo",
        "DistillationTrainer": "distillation",
    }
    _attribute, _, __all__ = forward("trainer.huggingface")

    def __getattr__(name: str) -> Any:
        if name in _TRAINERS:
            return getattr(load(f"trainer.huggingface.trainers.{_TRAINERS[name]}"), name)
        return _attribute(name)

    def __dir__() -> list[str]:
        return [*__all__, *_TRAINERS]
