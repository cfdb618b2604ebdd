"""Turns `--model` and its flags into a blueprint."""

from __future__ import annotations

from importlib.util import find_spec

from scheduler_service.errors import InputError

from ..config import BUILT_IN, TrainerConfig
from .builtin import BuiltinBlueprint
from .interface import Blueprint


def blueprint_of(config: TrainerConfig) -> Blueprint:
    model = config.model
    if model.name == BUILT_IN:
        blueprint = BuiltinBlueprint(
            seed=config.job.batch.seed,
            mtp_loss_scaling_factor=model.mtp_loss_scaling_factor,
            router_losses=model.router_losses,
            **model.shape,
        )
        blueprint.check_layout(config.settings)
        return blueprint
    if find_spec("transformers") is None:
        raise InputError(f"--model {model.name} needs transformers; pip install 'dyncp[hf]'")
    from .pretrained import PretrainedBlueprint

    settings = config.settings
    return PretrainedBlueprint(model, settings.lora, config.job.batch.seed, settings.vision_tower)
