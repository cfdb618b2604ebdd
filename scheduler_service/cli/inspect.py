"""`dyncp inspect`: what a dataset holds."""

from __future__ import annotations

import argparse
import json
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from scheduler_service.data import Dataset, add_source_arguments, open_dataset, source_from_args
from scheduler_service.data.length_counts import LengthCounts
from scheduler_service.text import plain

_PERCENTILES = (50, 90, 99)
_BAR_WIDTH = 30
_LINES_PASSED_OVER = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", nargs="?", metavar="DATASET", help="a file, folder, glob, Megatron prefix or URL"
    )
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    source = source_from_args(args.dataset, args)
    report = _report(open_dataset(source, cache_dir=args.cache_dir, progress=True))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    return 0


def _report(dataset: Dataset) -> dict[str, Any]:
    counts, index = LengthCounts.of(dataset.lengths), dataset.visual_index
    return {
        "format": dataset.format,
        "files": len(dataset.ref.files),
        "columns": list(dataset.columns),
        "has_tokens": dataset.has_tokens,
        "fingerprint": dataset.ref.fingerprint,
        "rows": len(dataset),
        "skipped_rows": dataset.skipped_rows,
        "pairs": len(dataset) // 2 if dataset.paired else 0,
        "visuals": len(index.starts) if index else 0,
        "patches": int(index.pieces.astype(np.int64) @ index.patches) if index else 0,
        "tokens": counts.tokens,
        "padding_tokens": dataset.padding_tokens,
        "min_length": int(counts.lengths[0]),
        "mean_length": counts.tokens / len(dataset),
        **{f"p{percent}_length": counts.percentile(percent) for percent in _PERCENTILES},
        "max_length": int(counts.lengths[-1]),
        "longest_row": dataset.locate(counts.longest_row),
        "histogram": [bucket._asdict() for bucket in counts.histogram()],
        "passed_over_files": dict(dataset.passed_over.files),
        "passed_over_columns": list(dataset.passed_over.columns),
    }


def _show(report: dict[str, Any]) -> None:
    files, percentiles = report["files"], [f"p{percent}" for percent in _PERCENTILES]
    images = f"{report['visuals']:,}, videos included, of {report['patches']:,} patches"
    facts = {
        "format": report["format"] + (f", {files:,} files" if files > 1 else ""),
        "columns": ", ".join(report["columns"]) + ("" if report["has_tokens"] else " (no tokens)"),
        "fingerprint": report["fingerprint"],
        "rows": f"{report['rows']:,} usable, {report['skipped_rows']:,} skipped as empty or null",
        "pairs": f"{report['pairs']:,}, of two rows each" if report["pairs"] else "",
        "images": images if report["visuals"] else "",
        "tokens": f"{report['tokens']:,}",
        "padding": f"{report['padding_tokens']:,} tokens removed"
        if report["padding_tokens"]
        else "",
        "lengths": ", ".join(
            f"{name} {report[f'{name}_length']:,.0f}"
            for name in ("min", "mean", *percentiles, "max")
        ),
        "longest": report["longest_row"],
    }
    left = [f"column {name}" for name in report["passed_over_columns"]]
    left += [f"{name} ({reason})" for name, reason in report["passed_over_files"].items()]
    if len(left) > _LINES_PASSED_OVER:
        left[_LINES_PASSED_OVER:] = [f"and {len(left) - _LINES_PASSED_OVER:,} more; see --json"]
    for name, value in (*facts.items(), *(("passed over", line) for line in left)):
        if value:
            print(f"{name:<12} {plain(value)}")
    headers = (Column(name, justify="right") for name in ("length up to", "rows", "tokens"))
    table = Table(*headers, "", box=None, pad_edge=False)
    most = max(bucket["tokens"] for bucket in report["histogram"])
    for bucket in report["histogram"]:
        share = bucket["tokens"] / report["tokens"]
        bar = "#" * round(_BAR_WIDTH * bucket["tokens"] / most)
        table.add_row(f"{bucket['up_to']:,}", f"{bucket['rows']:,}", f"{share:.1%}", bar)
    print()
    Console(highlight=False).print(table)
