"""Turns `--model` and its flags into a model's config."""

from __future__ import annotations

import argparse
from importlib.util import find_spec

from scheduler_service.errors import InputError
from trainer.flags import BUILT_IN, SHAPE_FLAGS, parallel_config, router_loss_config
from trainer.models.builtin_config import BuiltinConfig
from trainer.models.interface import ModelConfig


def model_config(args: argparse.Namespace) -> ModelConfig:
    return _builtin_config(args) if args.model == BUILT_IN else _pretrained_config(args)


def _builtin_config(args: argparse.Namespace) -> ModelConfig:
    config = BuiltinConfig(
        seed=args.seed,
        mtp_loss_scaling_factor=args.mtp_loss_scaling_factor,
        router_losses=router_loss_config(args),
        **{name: getattr(args, name) for name in SHAPE_FLAGS if getattr(args, name)},
    )
    config.check_layout(parallel_config(args))
    return config


def _pretrained_config(args: argparse.Namespace) -> ModelConfig:
    if find_spec("transformers") is None:
        raise InputError(f"--model {args.model} needs transformers; pip install 'dyncp[hf]'")
    from trainer.huggingface.pretrained import PretrainedConfig

    return PretrainedConfig(args.model, router_loss_config(args), args.export)
