"""`dyncp plan`: predicts a job's step time and memory, with no service and no GPU."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from scheduler_service import architectures
from scheduler_service.cli.dry_run.comparison import (
    Candidate,
    Comparison,
    Workload,
    compare,
    compare_at_best,
)
from scheduler_service.cli.dry_run.flags import DryRunConfig, add_arguments
from scheduler_service.cli.dry_run.picture import svg_picture
from scheduler_service.cli.dry_run.report import make_report
from scheduler_service.cli.dry_run.tables import print_report
from scheduler_service.cli.dry_run.timeline import perfetto_trace
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import largest_budget
from scheduler_service.data import open_dataset
from scheduler_service.errors import InputError
from scheduler_service.schedule import Schedule

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    config = DryRunConfig.from_args(args)
    datasets = [
        open_dataset(source, cache_dir=config.cache_dir, progress=True) for source in config.sources
    ]
    schedule = Schedule(datasets, config.spec, cache_dir=config.cache_dir)
    longest = schedule.info.longest_sample
    if config.model_config is not None:
        architectures.check(config.model_config, longest)
        if warning := architectures.context_warning(config.model_config, longest):
            print(f"dyncp plan: warning: {warning}", file=sys.stderr)
    count = min(config.iterations, schedule.info.iterations or config.iterations)
    batches = [schedule.batches.batch(iteration) for iteration in range(count)]
    pairs = (tuple(sides.tolist()) for sides, _ in schedule.batches.pairs_above(longest))
    lengths, ties = [b.samples.lengths for b in batches], [b.ties for b in batches]
    work = Workload(lengths, max(pairs, key=sum, default=(longest,)), ties)
    comparison = _comparison(config, work)

    iteration = comparison.typical_iteration()
    for path, render in ((config.svg, svg_picture), (config.trace, perfetto_trace)):
        if path:
            _write(path, render(comparison, iteration))
            print(f"wrote iteration {iteration} to {path}", file=sys.stderr)
    report = make_report(comparison, batches, longest, sum(work.longest))
    faster = comparison.dynamic if comparison.speedup > 0.995 else comparison.fixed
    if config.recommend and faster.setup:
        report["command"] = config.command(faster.setup)
    if config.as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def _comparison(config: DryRunConfig, work: Workload) -> Comparison:
    topology, fixed_size = config.spec.topology, None
    if config.fixed_cp:
        fixed_size = topology.min_cp_size
        topology = replace(topology, min_cp_size=1, max_cp_size=None)
    if config.setup is None:
        cost = config.measured_cost or config.spec.cost
        return compare(work, Candidate(topology, cost), fixed_size)
    setup = replace(config.setup, topology=topology)
    if config.recommend:
        return compare_at_best(work, setup, fixed_size)
    if config.auto_budget:
        setup = largest_budget(setup, sum(work.longest))
    dynamic = Candidate(setup.topology, config.measured_cost or cost_of(setup), setup)
    return compare(work, dynamic, fixed_size)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
