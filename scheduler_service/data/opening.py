"""Opens a source: finds its files, digests and indexes them in parallel, and fingerprints it."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scheduler_service.data.dataset import Dataset, FileDataset, PairDataset, PassedOver
from scheduler_service.data.mock import MockDataset, canonical_config, draw_lengths, parse_config
from scheduler_service.data.shard import DigestedFile, Shard
from scheduler_service.data.source import (
    DatasetRef,
    DataSource,
    check_same_data,
    file_difference,
    other_data,
)
from scheduler_service.data.storage.cache import Cache, CacheDir
from scheduler_service.data.storage.discovery import DataFile, absolute, survey
from scheduler_service.data.storage.index import Columns, Summary
from scheduler_service.data.storage.progress import Advance, map_in_threads
from scheduler_service.data.storage.stores import is_url
from scheduler_service.errors import InputError
from scheduler_service.text import plain

_TARGETS = re.compile(r"(labels|(loss|completion|assistant|label)_masks?)$")


def open_dataset(
    source: DataSource, *, cache_dir: CacheDir = None, progress: bool = False
) -> Dataset:
    """Opens data, indexing whatever the cache does not hold.

    `progress` goes to stderr, and ends with what was passed over.
    """
    dataset = _open(source, cache_dir, progress, expected=None)
    for line in dataset.passed_over if progress else ():
        print(line, file=sys.stderr)
    return dataset


def reopen_dataset(
    ref: DatasetRef, *, path_map: Sequence[tuple[str, str]] = (), cache_dir: CacheDir = None
) -> Dataset:
    """Opens the data that another process opened, and refuses any other content.

    `path_map` holds (their folder, our folder) pairs; the longest match applies.
    """
    source = ref.source
    if source.mock is None:
        source = replace(source, path=remapped(source.path, path_map))
    elif "path" in (config := parse_config(source.mock)):
        config["path"] = remapped(config["path"], path_map)
        source = replace(source, mock=json.dumps(config))
    dataset = _open(source, cache_dir, progress=False, expected=ref)
    check_same_data(ref, dataset.ref)
    return dataset


def remapped(path: str, path_map: Sequence[tuple[str, str]]) -> str:
    """Where their path lies on this machine."""
    matches = [(Path(old), new) for old, new in path_map if Path(path).is_relative_to(old)]
    if not matches:
        return path
    old, new = max(matches, key=lambda match: len(match[0].parts))
    return "/".join((new.rstrip("/"), *Path(path).relative_to(old).parts)) or "/"


def _open(
    source: DataSource, cache_dir: CacheDir, progress: bool, expected: DatasetRef | None
) -> Dataset:
    if bool(source.path) == (source.mock is not None):
        raise InputError("a data source needs either a path or a mock config, and not both")
    if source.mock is None:
        source = replace(source, path=absolute(source.path))
        try:
            return _open_files(source, cache_dir, progress, expected)
        except OSError as error:
            cause = f"cannot read {error.filename or source.path}: {error.strerror or error}"
            raise InputError(plain(cause)) from None
        except InputError as error:  # names of files and columns may hold anything
            raise InputError(plain(str(error))) from None

    config = parse_config(source.mock)
    source = replace(source, mock=canonical_config(source.mock))
    if config["mode"] == "file":
        origin = _open(
            replace(source, path=config["path"], split=None, mock=None),
            cache_dir,
            progress,
            expected,
        )
        ref = DatasetRef(source, _fingerprint("mock", origin.ref.fingerprint), origin.ref.files)
        return MockDataset(ref, origin.lengths, origin)
    lengths = draw_lengths(config)
    fingerprint = _fingerprint("mock", hashlib.sha256(lengths.astype("<i4").data).hexdigest())
    return MockDataset(DatasetRef(source, fingerprint, ()), lengths)


def _open_files(
    source: DataSource, cache_dir: CacheDir, progress: bool, expected: DatasetRef | None
) -> Dataset:
    cache, label = Cache(cache_dir), Path(source.path).name if progress else None
    try:
        found = survey(source.path, source.split, cache_dir, label)
    except InputError as error:
        if expected is None or is_url(source.path) or Path(source.path).exists():
            raise
        raise InputError(
            f"{error}. If this machine mounts the data elsewhere, pass --data-path-map THEIRS=OURS"
        ) from None
    files = found.files
    total = sum(part.path.stat().st_size for file in files for part in file.parts)
    # Ranks that open the data together each begin at another file, and so share the work.
    first = 0 if expected is None else os.getpid() % len(files)

    def digest(file: DataFile, advance: Advance) -> tuple[DigestedFile, ...]:
        return tuple(DigestedFile(part, cache, advance) for part in file.parts)

    def index(parts: tuple[DigestedFile, ...], advance: Advance) -> Shard:
        try:
            return Shard(parts, source, cache, advance)
        except InputError as error:  # of a copy, tell where the original lies
            copy = parts[0]
            raise InputError(
                str(error).replace(str(copy.path), copy.url or str(copy.path))
            ) from None

    digested = map_in_threads(digest, files, label and f"Checking {label}", total, first)
    listing = tuple((part.name, part.digest) for parts in digested for part in parts)
    if expected is not None and (cause := file_difference(expected.files, listing)):
        raise other_data(source, cause)
    shards = map_in_threads(index, digested, label and f"Indexing {label}", total, first)
    sides = [shards]
    if rejected := _common_columns(source, shards).rejected:

        def index_rejected(shard: Shard, advance: Advance) -> Shard:
            return shard.with_column(rejected, advance)

        sides.append(map_in_threads(index_rejected, shards, label and f"Indexing {label}", total))
    names = "+".join(_common_columns(source, side).read[0] for side in sides)
    summaries = [shard.summary for side in sides for shard in side]
    _check_masks_found(source, summaries)
    digests = (digest for _, digest in listing)
    ref = DatasetRef(source, _fingerprint(names, *digests, *_departures(summaries)), listing)
    dataset = PairDataset(ref, *sides) if rejected else FileDataset(ref, shards)
    unused = dict.fromkeys(name for each in summaries for name in each.columns.passed_over)
    columns = [name for name in unused if name not in dataset.columns]
    dataset.passed_over = PassedOver(
        source.path, found.passed_over, columns, found.named_like_held_out
    )
    return dataset


def _common_columns(source: DataSource, shards: Sequence[Shard]) -> Columns:
    """The columns of the first shard with rows, once all others are seen to agree with them."""
    used: dict[Columns, str] = {}  # the first file with each set of columns
    for shard in shards:
        if shard.summary.rows:
            used.setdefault(shard.summary.columns, shard.name)
    if not used:
        skipped = sum(shard.summary.skipped_rows for shard in shards)
        cause = f"all {skipped:,} are empty or null" if skipped else "it is empty"
        raise InputError(f"{source.path} has no usable rows: {cause}")
    apart = "or open them as two datasets"
    for (ours, name), (theirs, other) in itertools.permutations(used.items(), 2):
        if (ours.read[0], ours.rejected) != (theirs.read[0], theirs.rejected):
            one, two = (
                " and ".join(map(repr, filter(None, (each.read[0], each.rejected))))
                for each in (ours, theirs)
            )
            raise InputError(
                f"{source.path}: {name} has the column {one} but {other} has {two}; "
                f"give them one name, {apart}"
            )
        if lacking := _lacking(ours, theirs):
            raise InputError(
                f"{source.path}: {name} has the column {lacking!r} but {other} has not; "
                f"add it there, pass --ignore-column {lacking}, {apart}"
            )
    return next(iter(used))


def _lacking(ours: Columns, theirs: Columns) -> str | None:
    """A mask or boundary that they lack. Their `labels` may stand in for our `loss_mask`."""

    def only(one: Columns, other: Columns) -> dict[str, str]:
        names = (name for name in one.companions if name not in other.companions)
        return {"targets" if _TARGETS.search(name) else name: name for name in names}

    return next((n for key, n in only(ours, theirs).items() if key not in only(theirs, ours)), None)


def _check_masks_found(source: DataSource, summaries: Sequence[Summary]) -> None:
    applied = {name for summary in summaries for name in summary.columns.companions}
    for name in source.mask_columns:
        if name not in applied:
            raise InputError(
                f"{source.path} has no list named {name!r} that belongs to its tokens; check "
                "--mask-column against what `dyncp inspect` shows"
            )


def _departures(summaries: Sequence[Summary]) -> list[str]:
    """How the reading differs from what the files and the column's name alone once gave."""
    marks = {f"mask {name}" for each in summaries for name in each.columns.named_masks}
    marks |= {f"ignore {name}" for each in summaries for name in each.columns.ignored}
    if any(summary.corrected for summary in summaries):
        marks.add(f"rows {sum(summary.rows for summary in summaries)}")
    return sorted(marks)


def _fingerprint(*parts: str) -> str:
    """Checkpoints record this, so what goes into it must never change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
