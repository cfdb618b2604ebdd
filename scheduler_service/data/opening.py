"""Opens a source: finds its files, digests and indexes them in parallel, and fingerprints it."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from scheduler_service.data.dataset import Dataset, FileDataset, PairDataset, PassedOver
from scheduler_service.data.mock import MockDataset, canonical_config, draw_lengths, parse_config
from scheduler_service.data.shard import Shard
from scheduler_service.data.source import (
    DatasetRef,
    DataSource,
    check_same_data,
    file_difference,
    other_data,
)
from scheduler_service.data.storage.cache import Cache, CacheDir
from scheduler_service.data.storage.discovery import absolute, find_files
from scheduler_service.data.storage.index import Columns, Summary
from scheduler_service.data.storage.progress import Advance, map_in_threads
from scheduler_service.data.storage.stores import is_url
from scheduler_service.data.storage.trees import DataFile
from scheduler_service.errors import InputError
from scheduler_service.text import plain

_T = TypeVar("_T")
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
    """Where another machine's path lies on this one."""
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
        found = find_files(source.path, source.split)
    except InputError as error:
        if expected is None or is_url(source.path) or Path(source.path).exists():
            raise
        raise InputError(
            f"{error}. If this machine mounts the data elsewhere, pass --data-path-map THEIRS=OURS"
        ) from None
    files = found.tree.on_disk(found.root, found.paths, cache, label)
    parts = [part for file in files for part in file]

    def in_threads(verb: str, work: Callable[[Any, Advance], _T], items: Sequence[Any]) -> list[_T]:
        total, is_rank = sum(part.size for part in parts), expected is not None
        return map_in_threads(work, items, label and f"{verb} {label}", total, staggered=is_rank)

    def index(file: tuple[DataFile, ...], advance: Advance) -> Shard:
        try:
            return Shard(file, source, cache, advance)
        except InputError as error:  # name the object's URL, and not its copy in the cache
            raise InputError(str(error).replace(str(file[0].path), file[0].location)) from None

    in_threads("Checking", DataFile.take_digest, parts)
    listing = tuple((part.name, part.digest) for part in parts)
    if expected is not None and (cause := file_difference(expected.files, listing)):
        raise other_data(source, cause)
    shards = in_threads("Indexing", index, files)
    sides = [shards]
    if rejected := _common_columns(source, shards).rejected:
        sides.append(in_threads("Indexing", lambda s, on: s.with_column(rejected, on), shards))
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
    """A mask or boundary column that `theirs` lacks. Any kind of loss mask replaces another."""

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
    """What else decides the rows, beyond the files and the token column.

    This is empty for data that is read as release 0.1 read it, whose fingerprint so stays the same.
    """
    marks = {f"mask {name}" for each in summaries for name in each.columns.named_masks}
    marks |= {f"ignore {name}" for each in summaries for name in each.columns.ignored}
    if any(summary.corrected for summary in summaries):
        marks.add(f"rows {sum(summary.rows for summary in summaries)}")
    return sorted(marks)


def _fingerprint(*parts: str) -> str:
    """Checkpoints record this, so what goes into it must never change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
