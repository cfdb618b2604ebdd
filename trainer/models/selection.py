"""Turns `--model` and its flags into a model's config."""

from __future__ import annotations

import argparse

from trainer.flags import SHAPE_FLAGS, parallel_config, router_loss_config
from trainer.models.builtin_config import BuiltinConfig
from trainer.models.interface import ModelConfig


def model_config(args: argparse.Namespace) -> ModelConfig:
    config = BuiltinConfig(
        seed=args.seed,
        mtp_loss_scaling_factor=args.mtp_loss_scaling_factor,
        router_losses=router_loss_config(args),
        **{name: getattr(args, name) for name in SHAPE_FLAGS if getattr(args, name)},
    )
    config.check_layout(parallel_config(args))
    return config
