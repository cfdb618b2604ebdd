"""`dyncp batch`: the files and rows that make up one iteration."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from scheduler_service.data import (
    Batches,
    Dataset,
    add_source_arguments,
    open_dataset,
    source_from_args,
)
from scheduler_service.data.sampling.batches import OVERLONG_COUNTS
from scheduler_service.errors import InputError
from scheduler_service.flags import add_batch_arguments, batch_spec, non_negative_int, split_blend
from scheduler_service.launches import Launch, streams_of
from scheduler_service.stages import History
from scheduler_service.text import listed, plain

_MANIFEST = "dyncp.json"
_OPTIONAL_KEYS = {"version": 1, "iteration": 0, "at_end_of_data": False}  # of a loader's state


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
        help="take the iteration's stage, with its batch flags and weights, from this checkpoint "
        "or the newest in it",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a list")
    add_source_arguments(parser)
    add_batch_arguments(parser.add_argument_group("batches"))


def run(args: argparse.Namespace) -> int:
    paths, weights = split_blend(args.dataset)
    spec, index = batch_spec(args), 0
    history = None if args.load is None else saved_history(args.load)
    datasets: Sequence[Dataset] = [
        open_dataset(source_from_args(path, args), cache_dir=args.cache_dir, progress=True)
        for path in paths or [None]
    ]
    if history is None:
        batches = Batches(datasets, weights, spec, cache_dir=args.cache_dir)
    else:
        refs, index = [dataset.ref for dataset in datasets], history.index_at(args.iteration)
        given = Launch(spec, weights, refs, datasets, cache_dir=args.cache_dir)
        batches, datasets = _saved_batches(history, index, given)
    batch = batches.batch(args.iteration)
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
        print(json.dumps({**totals, "stage": index + 1, "samples": samples}, indent=2))
        return 0
    cut = "".join(
        f", {count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count
    )
    title = f"iteration {args.iteration}"
    if history is not None and len(history.stages) > 1:
        title += f", in stage {index + 1}"
    print(f"{title}: {len(samples):,} samples, {totals['tokens']:,} tokens{cut}")
    for sample in samples:  # lines, not a table, so that they can be sorted and searched
        dataset = f"{plain(sample['dataset'])}: " if len(datasets) > 1 else ""
        start = f", from token {sample['start']}" if sample["start"] else ""
        print(f"{sample['length']:>10} tokens  {dataset}{sample['where']}{start}")
    return 0


def saved_history(given: str) -> History:
    """From a checkpoint, a folder of them, or a file that holds a loader's state as JSON."""
    path = Path(given).expanduser()
    numbered = (each for each in path.glob("iter_*") if re.fullmatch(r"iter_[0-9]+", each.name))
    path = max(numbered, key=lambda each: int(each.name[5:]), default=path)
    path = path / _MANIFEST if path.is_dir() else path
    try:
        state = json.loads(path.read_bytes())
        history = History.from_json(_OPTIONAL_KEYS | state.get("loader", state))
        if any({"files", "fingerprint"} - set(record) for record in history.datasets):
            raise ValueError("a dataset's record is incomplete")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error.strerror if isinstance(error, OSError) else plain(str(error))
        raise InputError(
            f"cannot take settings from {plain(str(path))}: {cause}; give --load a whole "
            "checkpoint, or pass the job's batch flags instead"
        ) from None
    return history


def _saved_batches(
    history: History, index: int, given: Launch
) -> tuple[Batches, Sequence[Dataset]]:
    """A stage's batches and datasets. Those given may be in any order, and include others."""
    stage = history.stages[index]
    numbers = _numbers_of_datasets(history, index, given)
    for number, stream in zip(numbers, stage.streams, strict=True):
        earlier = history.taken(stream, index)
        if change := given.change(number, history.datasets[stream], stage.batch, earlier):
            found = f"{given.path(number)} is not the checkpoint's data: {change.description}"
            if not change.keeps_order:
                raise InputError(f"{found}. Name the original data, with the job's column flags")
            print(found, file=sys.stderr)

    defaults = argparse.ArgumentParser()
    add_batch_arguments(defaults)
    unset = asdict(batch_spec(defaults.parse_args([]))) | {"weights": ()}
    saved = asdict(stage.batch) | {"weights": stage.weights}
    weights = tuple(given.weights[number] for number in numbers) if given.weights else ()
    for name, value in (asdict(given.batch) | {"weights": weights}).items():
        if value not in (unset[name], saved[name]):
            raise InputError(
                f"the checkpoint has {name} = {saved[name]}, not {value}; drop the flag, or --load"
            )
    datasets = [given.datasets[number] for number in numbers]
    batches = Batches(
        datasets, stage.weights, stage.batch, stage=history.stage(index), cache_dir=given.cache_dir
    )
    return batches, datasets


def _numbers_of_datasets(history: History, index: int, given: Launch) -> list[int]:
    """Where each dataset of a stage stands among those given."""
    wanted, known = history.stages[index].streams, streams_of(history, given)
    unknown = [number for number, stream in enumerate(known) if stream is None]
    missing = [stream for stream in wanted if stream not in known]
    if len(missing) > len(unknown):
        who = "the checkpoint's job" if len(history.stages) == 1 else f"stage {index + 1}"
        files = [name for name, _ in history.datasets[missing[0]]["files"]]
        raise InputError(
            f"{who} read {len(wanted)} datasets, not {len(wanted) - len(missing)}: the one with "
            f"{plain(listed(files, 2)) or 'mock data'} is missing; name them all, in any order"
        )
    # An unknown one stands in for each that is missing, so that the refusal says how they differ.
    return [known.index(n) if n in known else unknown[missing.index(n)] for n in wanted]
