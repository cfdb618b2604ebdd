"""Opens a source: finds its files, digests and indexes them in parallel, and fingerprints it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scheduler_service.data.dataset import Dataset, FileDataset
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
from scheduler_service.data.storage.discovery import DataFile, absolute, find_files
from scheduler_service.data.storage.progress import Advance, map_in_threads
from scheduler_service.errors import InputError


def open_dataset(
    source: DataSource, *, cache_dir: CacheDir = None, progress: bool = False
) -> Dataset:
    """Opens data, indexing whatever the cache does not hold. `progress` goes to stderr."""
    return _open(source, cache_dir, progress, expected=None)


def reopen_dataset(
    ref: DatasetRef, *, path_map: Sequence[tuple[str, str]] = (), cache_dir: CacheDir = None
) -> Dataset:
    """Opens the data that another process opened, and refuses any other content.

    `path_map` holds (their folder, our folder) pairs; the longest match applies.
    """
    source = ref.source
    if source.mock is None:
        source = replace(source, path=_remapped(source.path, path_map))
    elif "path" in (config := parse_config(source.mock)):
        config["path"] = _remapped(config["path"], path_map)
        source = replace(source, mock=json.dumps(config))
    dataset = _open(source, cache_dir, progress=False, expected=ref)
    check_same_data(ref, dataset.ref)
    return dataset


def _remapped(path: str, path_map: Sequence[tuple[str, str]]) -> str:
    matches = [(Path(old), new) for old, new in path_map if Path(path).is_relative_to(old)]
    if not matches:
        return path
    old, new = max(matches, key=lambda match: len(match[0].parts))
    return str(Path(new, Path(path).relative_to(old)))


def _open(
    source: DataSource, cache_dir: CacheDir, progress: bool, expected: DatasetRef | None
) -> Dataset:
    if bool(source.path) == (source.mock is not None):
        raise InputError("a data source needs either a path or a mock config, and not both")
    if source.mock is None:
        source = replace(source, path=absolute(source.path))
        try:
            return _open_files(source, Cache(cache_dir), progress, expected)
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename or source.path}: {error.strerror or error}"
            ) from None

    config = parse_config(source.mock)
    source = replace(source, mock=canonical_config(source.mock))
    if config["mode"] == "file":
        origin = _open(DataSource(config["path"], source.column), cache_dir, progress, expected)
        ref = DatasetRef(source, _fingerprint("mock", origin.ref.fingerprint), origin.ref.files)
        return MockDataset(ref, origin.lengths, origin)
    lengths = draw_lengths(config)
    fingerprint = _fingerprint("mock", hashlib.sha256(lengths.astype("<i4").data).hexdigest())
    return MockDataset(DatasetRef(source, fingerprint, ()), lengths)


def _open_files(
    source: DataSource, cache: Cache, progress: bool, expected: DatasetRef | None
) -> Dataset:
    try:
        files = find_files(source.path, source.split)
    except InputError as error:
        if expected is None or Path(source.path).exists():
            raise
        raise InputError(
            f"{error}. If this machine mounts the data elsewhere, pass --data-path-map THEIRS=OURS"
        ) from None
    total = sum(part.path.stat().st_size for file in files for part in file.parts)
    label = Path(source.path).name if progress else None
    # Ranks that open the data together each begin at another file, and so share the work.
    first = 0 if expected is None else os.getpid() % len(files)

    def digest(file: DataFile, advance: Advance) -> tuple[DigestedFile, ...]:
        return tuple(DigestedFile(part, cache, advance) for part in file.parts)

    def index(parts: tuple[DigestedFile, ...], advance: Advance) -> Shard:
        return Shard(parts, source.column, cache, advance)

    digested = map_in_threads(digest, files, label and f"Checking {label}", total, first)
    listing = tuple((part.name, part.digest) for parts in digested for part in parts)
    if expected is not None and (cause := file_difference(expected.files, listing)):
        raise other_data(source, cause)
    shards = map_in_threads(index, digested, label and f"Indexing {label}", total, first)
    column = _common_column(source.path, shards)
    fingerprint = _fingerprint(column, *(digest for _, digest in listing))
    return FileDataset(DatasetRef(source, fingerprint, listing), shards)


def _common_column(path: str, shards: Sequence[Shard]) -> str:
    used = [shard for shard in shards if shard.summary.rows]
    if not used:
        skipped = sum(shard.summary.skipped_rows for shard in shards)
        cause = f"all {skipped:,} are empty or null" if skipped else "it is empty"
        raise InputError(f"{path} has no usable rows: {cause}")
    names = [shard.summary.columns.read[0] for shard in used]
    for shard, name in zip(used, names, strict=True):
        if name != names[0]:
            raise InputError(
                f"{path}: {used[0].name} has the column {names[0]!r} but {shard.name} has "
                f"{name!r}; give them one name, or open them as two datasets"
            )
    return names[0]


def _fingerprint(*parts: str) -> str:
    """Checkpoints record this, so what goes into it must never change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
