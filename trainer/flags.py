"""The trainer's command line. Imports no torch, so mistakes in it are reported at once."""

from __future__ import annotations

import argparse
import logging
import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from scheduler_service.costs import HARDWARE
from scheduler_service.errors import InputError
from scheduler_service.flags import non_negative_int, positive_int
from trainer import megatron_flags
from trainer.config import OptimizerConfig, ParallelConfig, RouterLossConfig, ScheduleConfig
from trainer.loader_flags import add_loader_arguments

_log = logging.getLogger(__name__)

BUILT_IN = "tiny"
SHAPE_FLAGS = {
    "num_layers": "transformer layers (default 2)",
    "hidden_size": "(default 64)",
    "ffn_hidden_size": "width of an MLP or an expert (default 3 × hidden size)",
    "num_attention_heads": "(default 4)",
    "num_query_groups": "key and value heads (default 2)",
    "vocab_size": "(default 256)",
    "num_experts": "make every MLP a mixture of this many experts",
    "moe_router_topk": "experts for each token (default 2)",
    "mtp_num_layers": "depths of multi-token prediction",
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _non_negative_float(text: str) -> float:
    try:
        if math.isfinite(float(text)) and float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number of at least 0, got {text!r}")


_COUNT: dict[str, Any] = {"type": positive_int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": _non_negative_float, "metavar": "X"}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m trainer",
        description="Train a language model with dynamic context parallelism.",
        usage="%(prog)s (--scheduler-addr ADDR | --data-path DATASET) [options]",
        allow_abbrev=False,
    )
    add_loader_arguments(parser)
    _add_model_arguments(parser.add_argument_group("model"))
    _add_parallel_arguments(parser.add_argument_group("parallelism and speed"))
    _add_optimizer_arguments(parser.add_argument_group("optimizer"))
    _add_validation_arguments(parser.add_argument_group("validation"))
    _add_output_arguments(parser.add_argument_group("checkpoints and logs"))
    megatron_flags.add_arguments(parser.add_argument_group("accepted from Megatron"))
    args = parser.parse_args(argv)
    megatron_flags.resolve(args)
    if args.train_iters is None and args.epochs is None:
        args.epochs = 1
    _check(args)
    _warn_of_idle_flags(args, parser)
    return args


def _add_model_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--model",
        default=BUILT_IN,
        metavar="NAME_OR_PATH",
        help=f"{BUILT_IN}, the built-in model (default), or a Hugging Face causal LM",
    )
    for name, summary in SHAPE_FLAGS.items():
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
    precision = group.add_mutually_exclusive_group().add_argument
    precision("--bf16", action="store_true", help="compute in bfloat16 (always so on a GPU)")
    precision("--fp64", action="store_true", help="compute in float64, on a CPU")


def _add_parallel_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--tensor-model-parallel-size", default=1, **_COUNT)
    add("--sequence-parallel", action="store_true", help="tensor peers split the tokens too")
    add("--pipeline-model-parallel-size", default=1, **_COUNT)
    add("--expert-model-parallel-size", default=1, **_COUNT)
    add("--use-torch-fsdp2", "--fsdp", action="store_true", help="shard weights and optimizer")
    add("--recompute-activations", action="store_true", help="run each layer again in backward")
    add("--attention-backend", choices=["auto", "te", "torch"], default="auto")
    add("--performance-mode", action="store_true", help="speed-ups that keep the mathematics")
    add("--distributed-timeout-minutes", default=10, help="for a collective (default 10)", **_COUNT)
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--hardware", choices=list(HARDWARE), help="estimate costs for this (default: detected)")


def _add_optimizer_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--lr", help="(default 3e-3 for the built-in model, otherwise 2e-5)", **_NUMBER)
    add("--min-lr", default=0.0, **_NUMBER)
    add("--lr-warmup-iters", type=non_negative_int, default=0, metavar="N")
    add("--lr-decay-style", choices=["constant", "linear", "cosine"], default="constant")
    add("--lr-decay-iters", help="(default: the whole run)", **_COUNT)
    add("--weight-decay", default=OptimizerConfig.weight_decay, help="(default 0.01)", **_NUMBER)
    add("--adam-beta1", default=OptimizerConfig.betas[0], help="(default 0.9)", **_NUMBER)
    add("--adam-beta2", default=OptimizerConfig.betas[1], help="(default 0.95)", **_NUMBER)
    add("--adam-eps", default=OptimizerConfig.eps, help="(default 1e-8)", **_NUMBER)
    add("--clip-grad", default=OptimizerConfig.clip_grad, help="(default 1; 0 is off)", **_NUMBER)
    add(
        "--override-opt-param-scheduler",
        action="store_true",
        help="resume with a learning-rate schedule other than the checkpoint's",
    )


def _add_validation_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--valid-dataset", metavar="NAME", help="validate on this dataset of the service")
    add("--valid-data-path", metavar="DATASET", help="validate on this, planned in-process")
    add("--eval-interval", help="iterations between validations (default: at the end)", **_COUNT)
    add("--eval-iters", help="batches in a validation (default: the whole dataset)", **_COUNT)


def _add_output_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--save", type=Path, metavar="DIR", help="write checkpoints here, always one at the end")
    add("--save-interval", help="iterations between checkpoints", **_COUNT)
    add("--load", type=Path, metavar="DIR", help="resume from the newest checkpoint here")
    add("--finetune", action="store_true", help="take only the weights from --load, and start at 0")
    add("--export", type=Path, metavar="DIR", help="save_pretrained a Hugging Face model here")
    add("--save-cost-file", type=Path, metavar="FILE", help="keep what --calibrate measures")
    add("--metrics-file", type=Path, metavar="FILE", help="one JSON line per iteration")
    add("--tensorboard-dir", type=Path, metavar="DIR")
    add("--log-interval", default=1, help="iterations between progress lines", **_COUNT)


def _check(args: argparse.Namespace) -> None:
    """Refuse flags that lack another, and features that do not combine."""
    parallel_config(args)
    optimizer_config(args, iterations=None)
    if args.save_interval and not args.save:
        raise InputError("--save-interval needs --save DIR")
    if args.save_cost_file and not args.calibrate:
        raise InputError("--save-cost-file needs --calibrate, which measures the constants")
    if args.finetune and (
        not args.load or args.load.resolve() == (args.save and args.save.resolve())
    ):
        raise InputError("--finetune needs --load DIR, and a folder other than that for --save")
    if args.valid_dataset and args.valid_data_path:
        raise InputError("give --valid-dataset or --valid-data-path, not both")
    if args.valid_dataset and not args.scheduler_addr:
        raise InputError("--valid-dataset names a service's dataset; use --valid-data-path")
    if (args.eval_interval or args.eval_iters) and not (args.valid_dataset or args.valid_data_path):
        raise InputError("validation needs --valid-dataset NAME or --valid-data-path DATASET")
    if args.model == BUILT_IN:
        if args.export:
            raise InputError("--export is for Hugging Face models; use --save for the built-in")
        return
    sizes = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")]
    given = [name for name in SHAPE_FLAGS if getattr(args, name)]
    given += [name for name in sizes if getattr(args, name) > 1]
    if given:
        raise InputError(
            f"{flag_of(given[0])} works only with the built-in model, not with {args.model}; "
            "drop it (--use-torch-fsdp2 shards any model)"
        )


def _warn_of_idle_flags(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Only a warning, since Megatron takes these command lines too."""
    routers = "moe_router_topk moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff"
    for names, idle, why in (
        ("lr_decay_iters min_lr", args.lr_decay_style == "constant", "without --lr-decay-style"),
        (routers, args.model == BUILT_IN and not args.num_experts, "without --num-experts"),
        ("mtp_loss_scaling_factor", not args.mtp_num_layers, "without --mtp-num-layers"),
        ("override_opt_param_scheduler", not args.load, "without --load"),
        ("hardware", args.cost_file, "beside --cost-file"),
    ):
        for name in names.split():
            if idle and getattr(args, name) != parser.get_default(name):
                _log.warning("%s has no effect %s", flag_of(name), why)


def collective_timeout(args: argparse.Namespace) -> timedelta:
    return timedelta(minutes=args.distributed_timeout_minutes)


def parallel_config(args: argparse.Namespace) -> ParallelConfig:
    return ParallelConfig(
        tensor=args.tensor_model_parallel_size,
        pipeline=args.pipeline_model_parallel_size,
        expert=args.expert_model_parallel_size,
        sequence_parallel=args.sequence_parallel,
        fsdp=args.use_torch_fsdp2,
    )


def router_loss_config(args: argparse.Namespace) -> RouterLossConfig:
    return RouterLossConfig(
        args.moe_router_load_balancing_type, args.moe_aux_loss_coeff, args.moe_z_loss_coeff
    )


def optimizer_config(args: argparse.Namespace, iterations: int | None) -> OptimizerConfig:
    default_lr = 3e-3 if args.model == BUILT_IN else 2e-5
    decays = args.lr_decay_style != "constant"
    schedule = ScheduleConfig(
        lr=default_lr if args.lr is None else args.lr,
        min_lr=args.min_lr,
        lr_warmup_iters=args.lr_warmup_iters,
        lr_decay_style=args.lr_decay_style,
        lr_decay_iters=(args.lr_decay_iters or iterations) if decays else None,
    )
    return OptimizerConfig(
        schedule,
        weight_decay=args.weight_decay,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_eps,
        clip_grad=args.clip_grad,
        fused=args.performance_mode,
    )


def shared_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What must be equal on all ranks, by flag. Addresses, secrets and mounts may differ."""
    per_host = ("scheduler_", "data_path", "cache_dir")
    only_presence = ("save", "load", "export", "valid_data_path", "cost_file", "save_cost_file")
    only_rank_0 = ("metrics_file", "tensorboard_dir")
    return {
        flag_of(name): ("given" if value else "not given") if name in only_presence else value
        for name, value in vars(args).items()
        if not name.startswith(per_host) and name not in only_rank_0
    }
