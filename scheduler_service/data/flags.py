"""The flags that name data."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from pathlib import Path

from scheduler_service.data.mock import canonical_config
from scheduler_service.data.source import DataSource
from scheduler_service.errors import InputError


def add_source_arguments(parser: argparse._ActionsContainer) -> None:
    """Adds the flags that `source_from_args` reads, and `--cache-dir`."""
    parser.add_argument(
        "--column",
        metavar="NAME",
        help="the column of token ids, or of lengths (default: found by its usual names)",
    )
    parser.add_argument(
        "--mask-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column that is 1 on the tokens to train on; may be repeated",
    )
    parser.add_argument(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column to pass over, though its name is a mask's; may be repeated",
    )
    parser.add_argument(
        "--renumber-positions",
        action="store_true",
        help="accept position_ids that skip or start above 0, and count each document from 0",
    )
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="the split to read, or all; also PATH@NAME (default: train)",
    )
    add_cache_argument(parser)
    parser.add_argument(
        "--sft-mock-dataset-config-json",
        metavar="JSON",
        help="mock data in place of a dataset: a JSON config, inline or in a file",
    )


def add_cache_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cache-dir",
        metavar="DIR",
        help="where indexes, converted files and fetched objects are kept "
        "(default: $DYNCP_CACHE_DIR, else ~/.cache/dyncp)",
    )


def source_from_args(path: str | None, args: argparse.Namespace) -> DataSource:
    """The source for `path`, which may end in @SPLIT. None stands for the mock data flag."""
    mock = args.sft_mock_dataset_config_json
    source = DataSource(
        column=args.column,
        mask_columns=getattr(args, "mask_column", ()),  # a caller's own Namespace may lack these
        ignore_columns=getattr(args, "ignore_column", ()),
        renumber_positions=getattr(args, "renumber_positions", False),
    )
    if path is None:
        if mock is None:
            raise InputError("no data: name a dataset, or pass --sft-mock-dataset-config-json")
        return replace(source, mock=canonical_config(mock))
    if mock is not None:
        raise InputError(f"both {path} and --sft-mock-dataset-config-json were given; pass one")
    path, split = split_suffix(path)
    return replace(source, path=path, split=split or args.split)


def split_suffix(path: str) -> tuple[str, str | None]:
    """Takes @SPLIT off a path, unless a file really has that name or it is a hub revision."""
    if re.fullmatch(r"hf://(datasets/)?[^/]+(/[^/]+)?@[^/@]+", path) and path.count("@") == 1:
        return path, None
    match = re.fullmatch(r"(.+)@([\w-]+)", path)
    if match is None or Path(path).exists() or Path(f"{path}.idx").exists():
        return path, None
    return match[1], match[2]
