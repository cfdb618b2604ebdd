"""The check's own flags, and the job that it runs unless the trainer's flags say otherwise."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from scheduler_service.errors import InputError
from scheduler_service.flags import positive_int
from scheduler_service.settings_flags import add_settings_arguments, settings_from_args

from ..app.args_file import with_files_read
from ..app.config import BUILT_IN, CheckpointConfig, MetricsConfig, TrainerConfig, ValidationConfig
from ..app.flags import parse_args
from ..loader.flags import add_loader_arguments

_GPU_MODEL = "--num-layers 4 --hidden-size 2048 --num-attention-heads 16 --num-query-groups 4"
_LONGEST_SAMPLE = 16  # in budgets, so that a step stays short on a large cluster


@dataclass(frozen=True)
class CheckConfig:
    trainer: TrainerConfig
    report: Path
    cost_file: Path


def parse_check_args(argv: Sequence[str] | None = None) -> CheckConfig:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m dyncp.check",
        description="Check results, kernels, links and real steps on the ranks of this launch.",
        epilog="Flags of dyncp.train choose the model, data and layout of the steps. Those for "
        "checkpoints, logs, validation and export are ignored, so a real run is left alone.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--report", type=Path, default="dyncp-check.json", help="(default %(default)s)")
    add("--save-cost-file", type=Path, default="dyncp-cost.json", help="(default %(default)s)")
    add("--steps", type=positive_int, default=5, help="timed steps of each kind (default 5)")
    words = with_files_read(sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_args(list(words))
    job = parse_args([*_default_flags(rest), *rest, "--train-iters", str(args.steps + 1)])
    if job.loader.service:
        raise InputError("the check plans by itself; give --data-path in place of --scheduler-addr")
    if job.job.fixed_cp:
        raise InputError("the check finds the best fixed CP size by itself; drop dp_balanced")
    traceless = replace(
        job,
        loader=replace(job.loader, calibrate=False),
        model=replace(job.model, export=None, export_merged=False),
        validation=ValidationConfig({}),
        checkpoints=CheckpointConfig(),
        metrics=MetricsConfig(),
    )
    return CheckConfig(traceless, args.report, args.save_cost_file)


def _default_flags(given: Sequence[str]) -> list[str]:
    """A job that uses every size of group, in seconds a step. Later flags override these."""
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m dyncp.check", usage="%(prog)s [options]", allow_abbrev=False
    )
    add_loader_arguments(parser)
    add_settings_arguments(parser)
    parser.add_argument("--model", default=BUILT_IN)
    parser.add_argument("--device")
    parser.set_defaults(max_seqlen_per_dp_cp_rank=None)
    args, _ = parser.parse_known_args(given)

    on_gpu = args.device != "cpu" and torch.cuda.is_available()
    ranks = settings_from_args(args).domain_size(int(os.environ.get("WORLD_SIZE", 1)))
    budget = args.max_seqlen_per_dp_cp_rank
    if not isinstance(budget, int):
        budget = 8192 if on_gpu else 512
    longest = args.seq_length or budget * min(ranks, _LONGEST_SAMPLE)
    flags = f"--seq-length {longest} --overlong truncate --max-seqlen-per-dp-cp-rank {budget}"
    if not args.global_batch_tokens:
        flags += f" --global-batch-size {8 * ranks}"
    if on_gpu and args.model == BUILT_IN:
        flags += f" {_GPU_MODEL}"
    if args.data_path or args.scheduler_addr:
        return flags.split()
    mean = max(min(budget, longest) // 2, 1)
    lengths = {"min_seq_len": min(8, mean), "max_seq_len": longest, "mean_seq_len": mean}
    mock = {"mode": "distribution", "type": "lognormal", "lognormal_sigma": 1.1, **lengths}
    return [*flags.split(), "--sft-mock-dataset-config-json", json.dumps(mock)]
