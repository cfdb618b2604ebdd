"""The trainer's flags and their help texts. `flags.py` makes a config of their values."""

from __future__ import annotations

import argparse
import math
from datetime import timedelta
from pathlib import Path
from typing import Any

from scheduler_service.costs import HARDWARE
from scheduler_service.flags import flag_of, non_negative_int, number_type, positive_int
from scheduler_service.settings_flags import (
    add_model_config_argument,
    add_settings_arguments,
)

from ..loader.flags import add_loader_arguments
from .args_file import ARGS_FILE
from .config import (
    BUILT_IN,
    SHAPE_FIELDS,
    CheckpointConfig,
    OptimizerConfig,
)

_amount = number_type(float, "a finite number of at least 0", lambda x: 0 <= x < math.inf)
_minutes = number_type(float, "a number of minutes above 0", lambda x: 0 < x < 1e8)
_MINUTES: dict[str, Any] = {
    "type": lambda text: timedelta(minutes=_minutes(text)),
    "metavar": "MINUTES",
}
_COUNT: dict[str, Any] = {"type": positive_int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": _amount, "metavar": "X"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m dyncp.train",
        description="Train a language model with dynamic context parallelism.",
        usage="%(prog)s (--scheduler-addr ADDR | --data-path DATASET) [options]",
        allow_abbrev=False,
    )
    parser.add_argument(
        ARGS_FILE, metavar="FILE", help="read flags from this file, as if they stood here"
    )
    add_loader_arguments(parser)
    _add_model_arguments(parser.add_argument_group("model"))
    add_settings_arguments(parser)
    _add_speed_arguments(parser.add_argument_group("devices and speed"))
    _add_optimizer_arguments(parser.add_argument_group("optimizer"))
    _add_validation_arguments(parser.add_argument_group("validation"))
    _add_output_arguments(parser.add_argument_group("checkpoints and logs"))
    _add_megatron_arguments(parser.add_argument_group("accepted from Megatron"))
    return parser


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
