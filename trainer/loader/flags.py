"""The flags that say where a loader's plans and rows come from. Imports no torch."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from scheduler_service.client import add_client_arguments
from scheduler_service.client.flags import ClientConfig
from scheduler_service.data import DataSource, add_source_arguments, source_from_args
from scheduler_service.errors import InputError
from scheduler_service.flags import add_job_arguments, flag_of, split_blend

from .skipping import IterationSet


def add_loader_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the job flags, and those that `Loader.from_args` reads besides."""
    add_job_arguments(parser)
    add_client_arguments(parser)
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        nargs="+",
        default=[],
        metavar="NAME",
        help="which of the service's datasets to use, or a blend such as '0.7 A 0.3 B'",
    )
    group.add_argument(
        "--data-path",
        nargs="+",
        default=[],
        metavar="DATASET",
        help="plan in this process, with no service; one dataset, or a blend",
    )
    group.add_argument(
        "--data-path-map",
        action="append",
        type=_path_pair,
        default=[],
        metavar="THEIRS=OURS",
        help="this rank mounts the service's folder THEIRS at OURS",
    )
    group.add_argument(
        "--skip-iterations",
        default="",
        metavar="120,300-310",
        help="pass over these batches without reading their rows",
    )
    group.add_argument("--run-name", default="", metavar="NAME", help="shown in `dyncp stats`")
    add_source_arguments(parser)
    group = parser.add_argument_group("cost model")
    group.add_argument("--cost-file", metavar="FILE", help="the cost constants to plan with")
    group.add_argument(
        "--calibrate", action="store_true", help="fit the cost constants to measured times"
    )


def _path_pair(text: str) -> tuple[str, str]:
    theirs, _, ours = text.partition("=")
    if not theirs or not ours:
        raise argparse.ArgumentTypeError(f"expected THEIRS=OURS, got {text!r}")
    return theirs, ours


@dataclass(frozen=True)
class LoaderConfig:
    """What the flags say besides the job's. Plans come from `service`, or else from `sources`."""

    service: ClientConfig | None = None
    datasets: tuple[str, ...] = ()  # the service's names
    sources: tuple[DataSource, ...] = ()
    weights: tuple[float, ...] = ()
    train_iters: int | None = None
    path_map: tuple[tuple[str, str], ...] = ()
    cache_dir: Path | None = None
    cost_file: str | None = None
    calibrate: bool = False
    run_name: str = ""
    skip_iterations: IterationSet = field(default_factory=IterationSet)

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        mock = args.sft_mock_dataset_config_json is not None
        if sum(map(bool, (args.scheduler_addr, args.data_path, mock))) != 1:
            raise InputError(
                "give exactly one of --scheduler-addr ADDR (a running `dyncp serve`), "
                "--data-path DATASET and --sft-mock-dataset-config-json"
            )
        config = cls(
            train_iters=args.train_iters,
            path_map=tuple(args.data_path_map),
            cache_dir=args.cache_dir,
            cost_file=args.cost_file,
            calibrate=args.calibrate,
            run_name=args.run_name,
            skip_iterations=IterationSet.parse(args.skip_iterations),
        )
        if args.scheduler_addr:
            for name in ("column", "split", "mask_column", "ignore_column", "renumber_positions"):
                if getattr(args, name):
                    raise InputError(
                        f"the service opens the data, so give {flag_of(name)} to `dyncp serve`"
                    )
            names, weights = split_blend(args.dataset)
            service = ClientConfig.from_args(args)
            return replace(config, service=service, datasets=names, weights=weights)
        if args.dataset:
            raise InputError("--dataset names a service's dataset, so it needs --scheduler-addr")
        paths, weights = split_blend(args.data_path)
        sources = tuple(source_from_args(path, args) for path in paths or [None])
        return replace(config, sources=sources, weights=weights)
