"""Flags that a Megatron command line carries, and that have only one meaning here."""

from __future__ import annotations

import argparse
import json

from scheduler_service.errors import InputError

_DEFAULT_MOCK_LENGTH = 8192


def add_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--calculate-per-token-loss", action="store_true", help="always so")
    add("--dataloader-type", default="single", metavar="single")
    add("--cuda-graph-impl", default="none", metavar="none")
    add("--sft", action="store_true", help="always so: a row is a sample, and masks are honoured")
    add("--mock-data", action="store_true", help="see --sft-mock-dataset-config-json")


def resolve(args: argparse.Namespace) -> None:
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
