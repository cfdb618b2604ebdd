"""Turns the command line into a config. Imports no torch, so mistakes are reported at once."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.flags import JobConfig, flag_of
from scheduler_service.settings_flags import (
    settings_from_args,
)

from ..loader.flags import LoaderConfig
from ..losses.terms import RouterLossConfig
from .args_file import with_files_read
from .config import (
    BUILT_IN,
    SHAPE_FIELDS,
    CheckpointConfig,
    MetricsConfig,
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainerConfig,
    ValidationConfig,
    WandbConfig,
)
from .flag_definitions import make_parser

_DEFAULT_MOCK_LENGTH = 8192
_log = logging.getLogger(__name__)


def parse_args(argv: Sequence[str] | None = None) -> TrainerConfig:
    parser = make_parser()
    args = parser.parse_args(list(with_files_read(sys.argv[1:] if argv is None else argv)))
    if args.share_prefixes:
        raise InputError(
            "--share-prefixes shares the prompts of preference pairs, and this trainer takes none; "
            "drop it, or train on pairs as examples/dpo.py does"
        )
    _resolve_model(args)
    _resolve_megatron_flags(args)
    if args.train_iters is None and args.epochs is None and args.train_tokens is None:
        args.epochs = 1
    config = _trainer_config(args)
    _warn_of_idle_flags(args, parser)
    return config


def _resolve_model(args: argparse.Namespace) -> None:
    # A folder of checkpoints or of data may bear that name too.
    configs = (Path(BUILT_IN, name) for name in ("config.json", "adapter_config.json"))
    if args.model == BUILT_IN and any(path.exists() for path in configs):
        raise InputError(
            f"--model {BUILT_IN} could mean the built-in model or the folder of that name; give "
            f"--model ./{BUILT_IN} for the folder, or leave --model out for the built-in"
        )
    if args.model is None:
        args.model = BUILT_IN


def _resolve_megatron_flags(args: argparse.Namespace) -> None:
    """Refuse values that cannot work, and give `--mock-data` its default distribution."""
    if args.dataloader_type != "single":
        raise InputError(
            f"--dataloader-type {args.dataloader_type} is not supported: the order of samples "
            "follows from --seed, and is shuffled anew each epoch; use single"
        )
    if args.cuda_graph_impl != "none":
        raise InputError(
            f"--cuda-graph-impl {args.cuda_graph_impl} is not supported: shapes and groups change "
            "with every microbatch, and a CUDA graph fixes both; use none"
        )
    if not args.mock_data:
        return
    if args.scheduler_addr or args.data_path:
        raise InputError(
            "--mock-data stands in for --scheduler-addr and --data-path; drop one, or give "
            "--sft-mock-dataset-config-json to `dyncp serve`"
        )
    if args.sft_mock_dataset_config_json is None:
        longest = args.seq_length or _DEFAULT_MOCK_LENGTH
        args.sft_mock_dataset_config_json = json.dumps(
            {
                "mode": "distribution",
                "type": "lognormal",
                "min_seq_len": max(longest // 64, 1),
                "max_seq_len": longest,
                "mean_seq_len": max(longest // 8, 1),
                "lognormal_sigma": 1.5,
            }
        )


def _warn_of_idle_flags(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Only a warning, since Megatron takes these command lines too."""
    routers = "moe_router_topk moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff"
    for names, idle, why in (
        ("lr_decay_iters min_lr", args.lr_decay_style == "constant", "without --lr-decay-style"),
        ("lr_wsd_decay_iters", args.lr_decay_style != "WSD", "without --lr-decay-style WSD"),
        (routers, args.model == BUILT_IN and not args.num_experts, "without --num-experts"),
        ("mtp_loss_scaling_factor", not args.mtp_num_layers, "without --mtp-num-layers"),
        ("override_opt_param_scheduler allow_changed_data", not args.load, "without --load"),
        (
            "wandb_entity wandb_exp_name wandb_save_dir",
            not args.wandb_project,
            "without --wandb-project",
        ),
        ("after_save_timeout_minutes", not args.after_save_command, "without --after-save-command"),
        ("hardware", args.cost_file, "on plans' costs beside --cost-file"),
    ):
        for name in names.split():
            if idle and getattr(args, name) != parser.get_default(name):
                _log.warning("%s has no effect %s", flag_of(name), why)


def _trainer_config(args: argparse.Namespace) -> TrainerConfig:
    return TrainerConfig(
        job=JobConfig.from_args(args),
        loader=LoaderConfig.from_args(args),
        model=_model_config(args),
        settings=settings_from_args(args),
        optimizer=_optimizer_config(args),
        validation=_validation_config(args),
        checkpoints=CheckpointConfig(
            save=args.save,
            interval=args.save_interval,
            load=args.load,
            finetune=args.finetune,
            override_schedule=args.override_opt_param_scheduler,
            allow_changed_data=args.allow_changed_data,
            keep=args.keep_checkpoints,
            background=args.async_save,
            new_stage=args.new_stage,
            retain_interval=args.save_retain_interval,
            command=args.after_save_command,
            command_timeout=args.after_save_timeout_minutes,
        ),
        metrics=_metrics_config(args),
        device=args.device,
        hardware=args.hardware,
        attention_backend=args.attention_backend,
        performance_mode=args.performance_mode,
        collective_timeout=args.distributed_timeout_minutes,
        exit_duration=args.exit_duration_in_mins,
        save_cost_file=args.save_cost_file,
        shared_flags=_shared_flags(args),
    )


def _model_config(args: argparse.Namespace) -> ModelConfig:
    return ModelConfig(
        name=args.model,
        shape={name: getattr(args, name) for name in SHAPE_FIELDS if getattr(args, name)},
        router_losses=RouterLossConfig(
            args.moe_router_load_balancing_type, args.moe_aux_loss_coeff, args.moe_z_loss_coeff
        ),
        mtp_loss_scaling_factor=args.mtp_loss_scaling_factor,
        overrides=tuple(args.model_config),
        export=args.export,
        export_merged=args.export_merged,
    )


def _optimizer_config(args: argparse.Namespace) -> OptimizerConfig:
    default_lr = 3e-3 if args.model == BUILT_IN else 2e-4 if args.lora_rank else 2e-5
    schedule = ScheduleConfig(
        lr=default_lr if args.lr is None else args.lr,
        min_lr=args.min_lr,
        lr_warmup_iters=args.lr_warmup_iters,
        lr_decay_style=args.lr_decay_style,
        lr_decay_iters=args.lr_decay_iters,
        lr_wsd_decay_iters=args.lr_wsd_decay_iters if args.lr_decay_style == "WSD" else None,
    )
    return OptimizerConfig(
        schedule,
        weight_decay=args.weight_decay,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_eps,
        clip_grad=args.clip_grad,
        fused=args.performance_mode,
        max_non_finite=args.max_non_finite_batches,
    )


def _validation_config(args: argparse.Namespace) -> ValidationConfig:
    if args.valid_dataset and not args.scheduler_addr:
        raise InputError("--valid-dataset names a service's dataset; use --valid-data-path")
    sets: list[tuple[str, dict[str, Any]]] = [(n, {"dataset": [n]}) for n in args.valid_dataset]
    sets += [
        (path, {"scheduler_addr": None, "dataset": [], "data_path": [path]})
        for path in args.valid_data_path
    ]
    own_batches = args.eval_seq_length, args.eval_global_batch_size
    if not sets and any((args.eval_interval, args.eval_iters, *own_batches)):
        raise InputError("validation needs --valid-dataset NAME or --valid-data-path DATASET")
    common = vars(args) | {"train_iters": args.eval_iters, "calibrate": False, "split": None}
    common |= {"sft_mock_dataset_config_json": None, "skip_iterations": ""}
    names = [Path(given).name for given, _ in sets]
    if len(set(names)) < len(names):
        names = [given for given, _ in sets]
    if len(set(names)) < len(names):
        raise InputError(f"a validation set is given twice in {' '.join(names)}; drop one")
    loaders = [LoaderConfig.from_args(argparse.Namespace(**(common | own))) for _, own in sets]
    return ValidationConfig(
        dict(zip(names, loaders, strict=True)), args.eval_interval, *own_batches
    )


def _metrics_config(args: argparse.Namespace) -> MetricsConfig:
    wandb = None
    if args.wandb_project:
        name = args.wandb_exp_name or args.run_name or None
        wandb = WandbConfig(
            *(args.wandb_project, args.wandb_entity, name, args.wandb_save_dir),
            *(_shared_flags(args), args.save),
        )
    return MetricsConfig(args.metrics_file, args.tensorboard_dir, args.log_interval, wandb)


def _shared_flags(args: argparse.Namespace) -> dict[str, Any]:
    """What must be equal on all ranks, by flag. Addresses, secrets and mounts may differ."""
    per_host = ("scheduler_", "data_path", "cache_dir", "wandb_", "args_file")
    only_presence = ("save", "load", "export", "valid_data_path", "cost_file", "save_cost_file")
    only_rank_0 = ("metrics_file", "tensorboard_dir", "after_save_command")
    return {
        flag_of(name): ("given" if value else "not given") if name in only_presence else value
        for name, value in vars(args).items()
        if not name.startswith(per_host) and name not in only_rank_0
    }
