"""`dyncp plan`: predicts a job's step time, with no service and no GPU."""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from scheduler_service.cli.dry_run.comparison import compare
from scheduler_service.cli.dry_run.picture import svg_picture
from scheduler_service.cli.dry_run.report import as_text, make_report
from scheduler_service.cli.dry_run.timeline import perfetto_trace
from scheduler_service.costs import (
    HARDWARE,
    MODELS,
    derive_cost,
    load_cost_file,
    load_model_shape,
)
from scheduler_service.data import add_source_arguments, open_dataset, source_from_args
from scheduler_service.errors import InputError
from scheduler_service.flags import add_job_arguments, job_spec, positive_int, split_blend
from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel
from scheduler_service.schedule import Schedule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", nargs="*", metavar="DATASET", help="a dataset, or a blend such as 0.7 A 0.3 B"
    )
    add_source_arguments(parser)
    add_job_arguments(parser)

    add = parser.add_argument_group("cluster").add_argument
    count: dict[str, Any] = {"type": positive_int, "metavar": "N"}
    add("--ranks", required=True, help="GPUs, divided by the tensor and pipeline sizes", **count)
    add("--ranks-per-node", default=8, help="GPUs in a node (default 8)", **count)
    add("--tensor-model-parallel-size", default=1, **count)
    add("--pipeline-model-parallel-size", default=1, **count)
    add(
        "--sync",
        choices=["free", "lockstep", "pipeline"],
        help="free for DDP (the default without a pipeline); lockstep for FSDP or experts",
    )

    add = parser.add_argument_group("cost model").add_argument
    add("--model", help=f"a config.json, or one of {', '.join(MODELS)} (default llama3-8b)")
    add("--hardware", choices=list(HARDWARE), help="(default h100)")
    add("--cost-file", metavar="FILE", help="constants to use in place of those two")

    add = parser.add_argument_group("output").add_argument
    add("--iterations", default=10, help="how many to plan, from the first (default 10)", **count)
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--svg", type=Path, metavar="FILE", help="draw one step as ranks by time")
    add("--trace", type=Path, metavar="FILE", help="write the same step for ui.perfetto.dev")


def run(args: argparse.Namespace) -> int:
    paths, weights = split_blend(args.dataset)
    spec = replace(_spec(args), weights=weights)
    datasets = [
        open_dataset(source_from_args(path, args), cache_dir=args.cache_dir, progress=True)
        for path in paths or [None]
    ]
    schedule = Schedule(datasets, spec, cache_dir=args.cache_dir)
    count = min(n for n in (args.iterations, args.train_iters, schedule.info.iterations) if n)
    batches = [schedule.batches.batch(iteration) for iteration in range(count)]

    topology, fixed_size = spec.topology, None
    if args.sequence_packing_scheduler == "dp_balanced":
        topology, fixed_size = (
            replace(topology, min_cp_size=1, max_cp_size=None),
            topology.min_cp_size,
        )
    lengths, longest = [batch.samples.lengths for batch in batches], schedule.info.longest_sample
    comparison = compare(lengths, longest, topology, spec.cost, fixed_size)

    iteration = comparison.typical_iteration()
    for path, render in ((args.svg, svg_picture), (args.trace, perfetto_trace)):
        if path:
            _write(path, render(comparison, iteration))
            print(f"wrote iteration {iteration} to {path}", file=sys.stderr)
    report = make_report(comparison, batches, longest)
    print(json.dumps(report, indent=2) if args.json else as_text(report))
    return 0


def _spec(args: argparse.Namespace) -> JobSpec:
    stages = args.pipeline_model_parallel_size
    # Tensor peers take up a node's GPUs, and a later stage may start in the middle of a node.
    per_node = max(args.ranks_per_node // args.tensor_model_parallel_size, 1)
    return job_spec(
        args,
        ranks=args.ranks,
        ranks_per_node=math.gcd(per_node, args.ranks) if stages > 1 else per_node,
        sync=args.sync or ("pipeline" if stages > 1 else "free"),
        pipeline_stages=stages,
        cost=_cost(args),
    )


def _cost(args: argparse.Namespace) -> CostModel:
    if not args.cost_file:
        return derive_cost(
            load_model_shape(args.model or "llama3-8b"),
            args.hardware or "h100",
            tensor_parallel_size=args.tensor_model_parallel_size,
        )
    if args.model or args.hardware:
        raise InputError("--cost-file replaces --model and --hardware; give one or the others")
    return load_cost_file(args.cost_file)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
