"""`dyncp cache`: shows and prunes the cache."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from scheduler_service.data.flags import add_cache_argument
from scheduler_service.data.storage.cache import cache_base
from scheduler_service.errors import InputError
from scheduler_service.flags import number_type
from scheduler_service.text import plain

_amount = number_type(float, "a number of at least 0", lambda x: x >= 0)
_DAY_SECONDS = 86_400
_KINDS = {
    "indexes": "lengths, masks and converted tokens",
    "objects": "files fetched from stores",
    "batches": "ends of batches in tokens",
    "stages": "rows that earlier stages left unused",
    "digests": "digests of large files",
}
_ABANDONED_SECONDS = 3600  # a draft or lock untouched for so long has lost its process


class _CacheEntry(NamedTuple):
    path: Path
    kind: str
    size: int
    idle_seconds: float  # since it was read or written, as far as the file system notes that

    @property
    def is_leftover(self) -> bool:
        return self.path.suffix in (".tmp", ".lock")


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
            for entry in _to_prune(_entries(base), days * _DAY_SECONDS, limit):
                entry.path.unlink(missing_ok=True)
                if entry.kind == "objects":
                    with contextlib.suppress(OSError):  # a Megatron pair's other file is left
                        entry.path.parent.rmdir()
                freed += entry.size
        kinds = {kind: {"files": 0, "bytes": 0} for kind in _KINDS}
        for entry in _entries(base):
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
        table.add_row(name, f"{kind['files']:,}", decimal(kind["bytes"]), _KINDS[name])
    Console(highlight=False).print(table)
    return 0


def _entries(base: Path) -> Iterator[_CacheEntry]:
    """The files of every cache version. Whatever else a user keeps in the folder is left out."""
    now = time.time()
    for path in (*base.glob("v*/*/*"), *base.glob("v*/objects/*/*")):
        version, kind, key, *_ = path.relative_to(base).parts
        if (
            re.fullmatch(r"v[0-9]+", version)
            and kind in _KINDS
            and re.match(r"\.?[0-9a-f]{32}", key)
        ):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    status = path.stat()
                    used = max(status.st_atime, status.st_mtime)
                    yield _CacheEntry(path, kind, status.st_size, now - used)


def _to_prune(
    found: Iterable[_CacheEntry], idle_seconds: float, max_bytes: float
) -> Iterator[_CacheEntry]:
    """Abandoned leftovers, entries idle for too long, and the least used beyond `max_bytes`."""
    total = 0
    for entry in sorted(found, key=lambda entry: entry.idle_seconds):
        if entry.is_leftover:
            if entry.idle_seconds > _ABANDONED_SECONDS:
                yield entry
            continue
        total += entry.size
        if entry.idle_seconds > idle_seconds or total > max_bytes:
            yield entry
