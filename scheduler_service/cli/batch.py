"""`dyncp batch`: the files and rows that make up one iteration."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scheduler_service.data import (
    Batches,
    BatchSpec,
    Dataset,
    add_source_arguments,
    open_dataset,
    source_from_args,
)
from scheduler_service.data.changes import change_since
from scheduler_service.data.sampling.batches import OVERLONG_COUNTS
from scheduler_service.errors import InputError
from scheduler_service.flags import add_batch_arguments, batch_spec, non_negative_int, split_blend
from scheduler_service.text import plain

_MANIFEST = "dyncp.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", nargs="*", metavar="DATASET", help="one dataset, or a blend: 0.7 A 0.3 B"
    )
    parser.add_argument(
        "--iteration", type=non_negative_int, required=True, metavar="N", help="counted from 0"
    )
    parser.add_argument(
        "--load",
        metavar="DIR",
        help="take the batch flags and the weights from this checkpoint, or the newest in it",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a list")
    add_source_arguments(parser)
    add_batch_arguments(parser.add_argument_group("batches"))


def run(args: argparse.Namespace) -> int:
    paths, weights = split_blend(args.dataset)
    spec, records = batch_spec(args), None
    if args.load is not None:
        spec, weights, records = _saved_settings(Path(args.load).expanduser(), spec, weights)
    datasets = [
        open_dataset(source_from_args(path, args), cache_dir=args.cache_dir, progress=True)
        for path in paths or [None]
    ]
    if records is not None:
        _check_data(records, datasets, spec)
    batch = Batches(datasets, weights, spec, cache_dir=args.cache_dir).batch(args.iteration)
    columns = asdict(batch.samples).values()
    samples = [
        {
            "dataset": datasets[number].ref.source.path or "mock data",
            "where": datasets[number].locate(row),
            "row": row,
            "start": start,
            "length": length,
        }
        for number, row, start, length in zip(*(each.tolist() for each in columns), strict=True)
    ]
    counts = {name: getattr(batch, name) for name in OVERLONG_COUNTS}
    totals = {"iteration": args.iteration, "tokens": int(batch.samples.lengths.sum()), **counts}
    if args.json:
        print(json.dumps({**totals, "samples": samples}, indent=2))
        return 0
    cut = "".join(
        f", {count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count
    )
    print(f"iteration {args.iteration}: {len(samples):,} samples, {totals['tokens']:,} tokens{cut}")
    for sample in samples:  # lines, not a table, so that they can be sorted and searched
        dataset = f"{plain(sample['dataset'])}: " if len(datasets) > 1 else ""
        start = f", from token {sample['start']}" if sample["start"] else ""
        print(f"{sample['length']:>10} tokens  {dataset}{sample['where']}{start}")
    return 0


def _saved_settings(
    path: Path, given: BatchSpec, given_weights: tuple[float, ...]
) -> tuple[BatchSpec, tuple[float, ...], list[dict[str, Any]]]:
    """From a checkpoint, a folder of them, or a file that holds a loader's state as JSON."""
    numbered = (each for each in path.glob("iter_*") if re.fullmatch(r"iter_[0-9]+", each.name))
    path = max(numbered, key=lambda each: int(each.name[5:]), default=path)
    path = path / _MANIFEST if path.is_dir() else path
    try:
        state = json.loads(path.read_bytes())
        state = state.get("loader", state)
        spec, weights = BatchSpec(**state["batch"]), tuple(state["weights"])
        records = [
            {**each, "files": each["files"], "fingerprint": each["fingerprint"]}
            for each in state["datasets"]
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        raise InputError(
            f"cannot take settings from {plain(str(path))}: {cause}; give --load a whole "
            "checkpoint, or pass the job's batch flags instead"
        ) from None
    defaults = argparse.ArgumentParser()
    add_batch_arguments(defaults)
    unset = asdict(batch_spec(defaults.parse_args([]))) | {"weights": ()}
    saved = asdict(spec) | {"weights": weights}
    for name, value in (asdict(given) | {"weights": given_weights}).items():
        if value not in (unset[name], saved[name]):
            raise InputError(
                f"the checkpoint has {name} = {saved[name]}, not {value}; drop the flag, or --load"
            )
    return spec, weights, records


def _check_data(
    records: Sequence[dict[str, Any]], datasets: Sequence[Dataset], spec: BatchSpec
) -> None:
    if len(records) != len(datasets):
        raise InputError(
            f"the checkpoint's job read {len(records)} datasets, not {len(datasets)}; "
            "name them all, in the job's order"
        )
    for record, dataset in zip(records, datasets, strict=True):
        if change := change_since(record, dataset, spec):
            name = plain(dataset.ref.source.path or "the mock data")
            found = f"{name} is not the checkpoint's data: {change.description}"
            if not change.keeps_order:
                raise InputError(f"{found}. Name the original data, with the job's column flags")
            print(found, file=sys.stderr)
