"""`dyncp cache`: shows and prunes the cache."""

from __future__ import annotations

import argparse
import json
import math

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from scheduler_service.data.flags import add_cache_argument
from scheduler_service.data.storage.cache import cache_base
from scheduler_service.data.storage.pruning import KINDS, entries, remove, to_prune
from scheduler_service.errors import InputError
from scheduler_service.text import plain

_DAY_SECONDS = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "prune"], default="show", help="(default: show)"
    )
    parser.add_argument(
        "--unused-days", type=_amount, metavar="N", help="prune what was not used for this long"
    )
    parser.add_argument(
        "--max-gb", type=_amount, metavar="N", help="prune the least recently used down to this"
    )
    parser.add_argument("--all", action="store_true", help="prune everything")
    add_cache_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def _amount(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")
    return float(text)


def run(args: argparse.Namespace) -> int:
    base, freed = cache_base(args.cache_dir), 0
    limited = args.all or args.unused_days is not None or args.max_gb is not None
    if limited != (args.action == "prune"):
        raise InputError("to prune, pass `prune` with --unused-days N, --max-gb N or --all")
    try:
        if limited:
            days, gigabytes = (
                math.inf if n is None else n for n in (args.unused_days, args.max_gb)
            )
            limit = -1 if args.all else gigabytes * 1e9
            for entry in to_prune(entries(base), days * _DAY_SECONDS, limit):
                remove(entry)
                freed += entry.size
        kinds = {kind: {"files": 0, "bytes": 0} for kind in KINDS}
        for entry in entries(base):
            kinds[entry.kind]["files"] += not entry.is_leftover
            kinds[entry.kind]["bytes"] += entry.size
    except OSError as error:
        cause = plain(f"{error.filename}: {error.strerror}")
        raise InputError(f"{cause}; run this as the cache's owner") from None
    total = sum(kind["bytes"] for kind in kinds.values())
    if args.json:
        report = {"folder": str(base), "bytes": total, "freed_bytes": freed, "kinds": kinds}
        print(json.dumps(report, indent=2))
        return 0
    print(f"{plain(str(base))} holds {decimal(total)}" + f"; {decimal(freed)} were freed" * limited)
    numbers = (Column(name, justify="right") for name in ("files", "size"))
    table = Table("kind", *numbers, "", box=None, pad_edge=False)
    for name, kind in kinds.items():
        table.add_row(name, f"{kind['files']:,}", decimal(kind["bytes"]), KINDS[name])
    Console(highlight=False).print(table)
    return 0
