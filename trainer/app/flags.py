"""Turns the command line into a config. Imports no torch, so mistakes are reported at once."""

from __future__ import annotations

import argparse
import json
import logging
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from scheduler_service.costs import HARDWARE
from scheduler_service.errors import InputError
from scheduler_service.flags import JobConfig, flag_of, non_negative_int, positive_int
from scheduler_service.settings_flags import (
    add_model_config_argument,
    add_settings_arguments,
    settings_from_args,
)

from ..loader.flags import LoaderConfig, add_loader_arguments
from ..losses.terms import RouterLossConfig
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

_DEFAULT_MOCK_LENGTH = 8192
_ARGS_FILE = "--args-file"
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")  # group 1 is quoted text, which stays

_log = logging.getLogger(__name__)


def _non_negative_float(text: str) -> float:
    try:
        if math.isfinite(float(text)) and float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number of at least 0, got {text!r}")


def _minutes(text: str) -> timedelta:
    if not 0 < (minutes := _non_negative_float(text)) < 1e8:
        raise argparse.ArgumentTypeError(f"expected a number of minutes above 0, got {text!r}")
    return timedelta(minutes=minutes)


_MINUTES: dict[str, Any] = {"type": _minutes, "metavar": "MINUTES"}
_COUNT: dict[str, Any] = {"type": positive_int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": _non_negative_float, "metavar": "X"}


def parse_args(argv: Sequence[str] | None = None) -> TrainerConfig:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m dyncp.train",
        description="Train a language model with dynamic context parallelism.",
        usage="%(prog)s (--scheduler-addr ADDR | --data-path DATASET) [options]",
        allow_abbrev=False,
    )
    parser.add_argument(
        _ARGS_FILE, metavar="FILE", help="read flags from this file, as if they stood here"
    )
    add_loader_arguments(parser)
    _add_model_arguments(parser.add_argument_group("model"))
    add_settings_arguments(parser)
    _add_speed_arguments(parser.add_argument_group("devices and speed"))
    _add_optimizer_arguments(parser.add_argument_group("optimizer"))
    _add_validation_arguments(parser.add_argument_group("validation"))
    _add_output_arguments(parser.add_argument_group("checkpoints and logs"))
    _add_megatron_arguments(parser.add_argument_group("accepted from Megatron"))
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


def with_files_read(argv: Sequence[str]) -> Iterator[str]:
    words = iter(argv)
    for word in words:
        flag, _, path = word.partition("=")
        if flag == _ARGS_FILE:
            yield from _read_words(Path(path or next(words, "")))
        else:
            yield word


def _read_words(path: Path) -> list[str]:
    """Split as a shell would, with its quotes, comments and continued lines, but no variables."""
    try:
        text = _COMMENT.sub(r"\1", path.read_text("utf-8-sig"))
        if "\0" in text:
            raise ValueError("it holds NUL characters, as UTF-16 does")
        words = shlex.split(re.sub(r"\\[ \t]*(\n|\Z)", " ", text))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {_ARGS_FILE} {path} ({error}); give a UTF-8 file of flags"
        ) from error
    if any(word.partition("=")[0] == _ARGS_FILE for word in words):
        raise InputError(f"{path} names another {_ARGS_FILE}; give both on the command line")
    if variable := re.search(r"\$\{?\w+\}?", re.sub("'[^']*'", "", text)):
        raise InputError(
            f"{path} holds {variable[0]}, and no shell expands it there; write the value out, "
            "or put it in single quotes if it is meant as it stands"
        )
    return words


def _add_model_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--model",
        metavar="NAME_OR_PATH",
        help=f"{BUILT_IN}, the built-in (default), a Hugging Face causal LM, or a LoRA adapter",
    )
    for name, summary in SHAPE_FIELDS.items():
        add(flag_of(name), help=f"built-in model: {summary}", **_COUNT)
    add(
        "--moe-router-load-balancing-type",
        choices=["seq_aux_loss", "aux_loss", "none"],
        default="seq_aux_loss",
        help="balance each document (default; no plan changes it) or each pack",
    )
    add("--moe-aux-loss-coeff", help="for each layer (default: the model's own)", **_NUMBER)
    add("--moe-z-loss-coeff", default=0.0, help="for each layer (default 0)", **_NUMBER)
    add("--mtp-loss-scaling-factor", default=0.1, help="for all depths (default 0.1)", **_NUMBER)
    add_model_config_argument(group)


def _add_speed_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--attention-backend", choices=["auto", "te", "torch"], default="auto")
    add("--performance-mode", action="store_true", help="all safe speed-ups, compiling among them")
    add(
        "--distributed-timeout-minutes",
        default="10",
        help="for a collective (default 10)",
        **_MINUTES,
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--hardware", choices=list(HARDWARE), help="estimate costs for this (default: detected)")


def _add_optimizer_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--lr",
        help="(default 2e-5; 2e-4 with --lora-rank; 3e-3 for the built-in)",
        **_NUMBER,
    )
    add("--min-lr", default=0.0, **_NUMBER)
    add("--lr-warmup-iters", type=non_negative_int, default=0, metavar="N")
    add(
        "--lr-decay-style",
        type=lambda text: "WSD" if text == "wsd" else text,
        choices=["constant", "linear", "cosine", "WSD"],
        default="constant",
        help="WSD is warmup-stable-decay: constant, and linear at the end",
    )
    add("--lr-decay-iters", help="(default: the whole run, or stage)", **_COUNT)
    add("--lr-wsd-decay-iters", help="the length of WSD's decay (default: a tenth)", **_COUNT)
    add("--weight-decay", default=OptimizerConfig.weight_decay, help="(default 0.01)", **_NUMBER)
    add("--adam-beta1", default=OptimizerConfig.betas[0], help="(default 0.9)", **_NUMBER)
    add("--adam-beta2", default=OptimizerConfig.betas[1], help="(default 0.95)", **_NUMBER)
    add("--adam-eps", default=OptimizerConfig.eps, help="(default 1e-8)", **_NUMBER)
    add("--clip-grad", default=OptimizerConfig.clip_grad, help="(default 1; 0 is off)", **_NUMBER)
    add(
        "--max-non-finite-batches",
        type=non_negative_int,
        default=0,
        metavar="N",
        help="pass over this many batches of the run whose gradient is not finite (default 0)",
    )
    add(
        "--override-opt-param-scheduler",
        action="store_true",
        help="resume with a learning-rate schedule other than the checkpoint's",
    )


def _add_validation_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    several: dict[str, Any] = {"nargs": "+", "default": []}
    add("--valid-dataset", metavar="NAME", help="validate on these of the service", **several)
    add("--valid-data-path", metavar="DATASET", help="or on these, planned in-process", **several)
    add("--eval-interval", help="iterations between validations (default: at the end)", **_COUNT)
    add("--eval-iters", help="batches in a validation (default: the whole dataset)", **_COUNT)
    add(
        "--eval-seq-length",
        help="truncate validation rows to this (default: --seq-length, with --overlong)",
        **_COUNT,
    )
    add("--eval-global-batch-size", help="samples in its batches (default: as training)", **_COUNT)


def _add_output_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--save", type=Path, metavar="DIR", help="write checkpoints here, always one at the end")
    add("--save-interval", help="iterations between checkpoints", **_COUNT)
    add("--async-save", action="store_true", help="write them while training goes on")
    add("--keep-checkpoints", help="delete all but this many of the newest", **_COUNT)
    add(
        "--save-retain-interval",
        help="iterations between checkpoints that are never deleted; so is the last one",
        **_COUNT,
    )
    add(
        "--after-save-command",
        metavar="COMMAND",
        help="run this in a shell after each save, with $DYNCP_CHECKPOINT, while training goes on",
    )
    add(
        "--after-save-timeout-minutes",
        default=CheckpointConfig.command_timeout,
        help="kill that command after this long (default 60)",
        **_MINUTES,
    )
    add("--exit-duration-in-mins", help="save and exit after this long", **_MINUTES)
    add("--load", type=Path, metavar="DIR", help="resume from the newest checkpoint here")
    add("--allow-changed-data", action="store_true", help="resume on data that was repaired")
    add(
        "--new-stage",
        action="store_true",
        help="go on from --load with another length, blend, batch size, schedule or RoPE",
    )
    add("--finetune", action="store_true", help="take only the weights from --load, and start at 0")
    add("--export", type=Path, metavar="DIR", help="save_pretrained a Hugging Face model here")
    add("--export-merged", action="store_true", help="with LoRA: the whole model, not an adapter")
    add("--save-cost-file", type=Path, metavar="FILE", help="keep what --calibrate measures")
    add("--metrics-file", type=Path, metavar="FILE", help="one JSON line per iteration")
    add("--tensorboard-dir", type=Path, metavar="DIR")
    add("--wandb-project", metavar="NAME", help="log to this project of Weights & Biases")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-exp-name", metavar="NAME", help="(default: --run-name)")
    add("--wandb-save-dir", type=Path, metavar="DIR")
    add("--log-interval", default=1, help="iterations between progress lines", **_COUNT)


def _add_megatron_arguments(group: argparse._ArgumentGroup) -> None:
    """Flags that a Megatron command line carries, and that have only one meaning here."""
    add = group.add_argument
    add("--calculate-per-token-loss", action="store_true", help="always so")
    add("--dataloader-type", default="single", metavar="single")
    add("--cuda-graph-impl", default="none", metavar="none")
    add("--sft", action="store_true", help="always so: a row is a sample, and masks are honoured")
    add("--mock-data", action="store_true", help="see --sft-mock-dataset-config-json")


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
