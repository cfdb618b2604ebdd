"""`dyncp plan`: predicts a job's step time and memory, with no service and no GPU."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from scheduler_service import architectures
from scheduler_service.cli.dry_run.comparison import Workload
from scheduler_service.cli.dry_run.flags import (
    DryRunConfig,
    add_arguments,
    command_problems,
    training_command,
)
from scheduler_service.cli.dry_run.picture import perfetto_trace, svg_picture
from scheduler_service.cli.dry_run.report import blend_report, make_report, print_report
from scheduler_service.data import open_dataset
from scheduler_service.errors import InputError
from scheduler_service.schedule import Schedule
from scheduler_service.text import dataset_names

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    config = DryRunConfig.from_args(args)
    datasets = [
        open_dataset(source, cache_dir=args.cache_dir, progress=True) for source in config.sources
    ]
    schedule = Schedule(datasets, config.spec, cache_dir=args.cache_dir)
    longest = schedule.info.longest_sample
    if schedule.images and config.setup and not config.setup.settings.vision_tower:
        raise InputError(
            "the data has images; give --model a vision-language model, and --vision-tower "
            "trained, frozen or lora"
        )
    if config.model_config is not None:
        architectures.check(config.model_config, longest)
        if warning := architectures.context_warning(config.model_config, longest):
            print(f"dyncp plan: warning: {warning}", file=sys.stderr)
    end = min(filter(None, (args.train_iters, schedule.info.iterations)), default=args.iterations)
    count = min(args.iterations, end)
    batches = [schedule.batches.batch(iteration) for iteration in range(count)]
    pairs = (tuple(sides.tolist()) for sides, _ in schedule.batches.pairs_above(longest))
    lengths, ties = [b.samples.lengths for b in batches], [b.ties for b in batches]
    prefixes = [schedule.prefixes(batch) for batch in batches]
    work = Workload(lengths, max(pairs, key=sum, default=(longest,)), ties, prefixes)
    if images := schedule.images:
        work = replace(work, images=[images.of_samples(b.samples) for b in batches], job=images)
    comparison = config.compare(work)

    iteration = comparison.typical_iteration()
    for path, render in ((args.svg, svg_picture), (args.trace, perfetto_trace)):
        if path:
            _write(path, render(comparison, iteration))
            print(f"wrote iteration {iteration} to {path}", file=sys.stderr)
    report = make_report(comparison, batches, longest, sum(work.longest))
    names = dataset_names((), [dataset.ref.source.path for dataset in datasets])
    report["blend"] = blend_report(schedule.batches, names, end)
    faster = comparison.dynamic if comparison.speedup > 0.995 else comparison.fixed
    if config.recommend and faster.setup:
        report["command"] = training_command(args, faster.setup)
        report["command_problems"] = list(command_problems(args, datasets, batches[0]))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
