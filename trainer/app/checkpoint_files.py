"""Checkpoints on disk: published whole, checked before use, and set aside if damaged.

`DIR/iter_0000100/` holds torch.distributed.checkpoint's files, and a manifest with their checksums
and everything that is not a tensor. The folder gets its name only once all of it is on disk.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import logging
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..loader.cursor import CURSOR_KEYS
from .config import CheckpointConfig

FORMAT_VERSION = 2  # format 1 has no checksums
MANIFEST = "dyncp.json"
DIVERGED = ".diverged"
RETAINED = "keep"  # a checkpoint that holds a file of this name is never pruned
_METADATA = ".metadata"
_NAME = re.compile(r"iter_(\d+)")
_PARTIAL = ".partial"
_CHECK_DISK = "check the folder's free space and permissions"

_log = logging.getLogger(__name__)


class _Damaged(Exception):
    """A checkpoint's contents are wrong. A disk that merely fails to answer is not that."""


def path_of(folder: Path, iteration: int) -> Path:
    return folder / f"iter_{iteration:07d}"


def saved_in(folder: Path) -> dict[int, Path]:
    """The finished checkpoints, by the next iteration to train, oldest first."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("iter_*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


@dataclass(frozen=True)
class Found:
    """A checkpoint that has passed its checks."""

    path: Path
    manifest: Mapping[str, Any]
    weights_only: bool


def find(config: CheckpointConfig, agreement: Agreement) -> Found | None:
    """What `--load` means: the folder itself, or the newest sound checkpoint in it. Collective."""
    with agreement.together():
        # Once a fine-tune or a new stage has saved, the same command must carry on from there.
        begins = config.finetune or config.new_stage
        restarted = bool(begins and config.save and saved_in(config.save))
        load = config.save if restarted else config.load
        candidates = _candidates(load) if load else []
    agreement.require_same(
        {
            "a checkpoint in --load": bool(candidates),
            "checkpoints": [path.name for path in candidates if path != load],
        },
        fix="all ranks must see the same --load folder",
    )
    if load is None:
        return None
    requeued = config.save is not None and load.resolve() == config.save.resolve()
    if not candidates and config.new_stage:
        raise InputError(f"no checkpoint in {load} for --new-stage to go on from; correct --load")
    if not candidates and requeued:
        _log.info("no checkpoint in %s yet, so training starts from iteration 0", load)
        return None
    if not candidates:
        raise InputError(
            f"no checkpoint in {load}; correct --load, or give --save the same folder to start "
            "afresh"
        )

    damaged: dict[Path, str] = {}
    for path in candidates:
        manifest, damage = _check(path, agreement)
        if damage is None:
            break
        damaged[path] = f"{path} is damaged: {damage}"
    else:
        raise InputError(
            f"{damaged[candidates[0]]}, and {load} has no sound checkpoint; restore it from a "
            "copy, or give --load another"
        )
    if damaged and not requeued:  # another run's folder: only the user can accept older weights
        raise InputError(f"{damaged[candidates[0]]}; the one before is --load {path}")
    with agreement.together(), reporting(f"set a checkpoint aside in {load}"):
        for each, message in damaged.items() if agreement.rank == 0 else ():
            _log.warning(
                "%s; it is kept as %s, and %s takes its place", message, _set_aside(each), path.name
            )
    return Found(path, manifest, weights_only=config.finetune and not restarted)


def find_alone(given: Path) -> Found:
    """In one process: `given` itself, or the newest checkpoint in it. It changes nothing."""
    with reporting(f"read {given}"):
        if not (candidates := _candidates(given)):
            raise InputError(f"no checkpoint in {given}; give a --save folder, or an iter_N in it")
        manifest, damage = _check_part(candidates[0], slice(None))
    if damage is not None:
        fix = f"the one before is {candidates[1]}" if candidates[1:] else "restore it from a copy"
        raise InputError(f"{candidates[0]} is damaged: {damage}; {fix}")
    return Found(candidates[0], manifest, weights_only=True)


def _candidates(load: Path) -> list[Path]:
    """Newest first."""
    if any((load / name).exists() for name in (MANIFEST, _METADATA)):
        return [load]
    return list(saved_in(load).values())[::-1]


def _set_aside(path: Path) -> str:
    names = (f"{path.name}.damaged{f'-{n}' if n else ''}" for n in itertools.count())
    return path.rename(next(p for p in map(path.with_name, names) if not p.exists())).name


def _check(path: Path, agreement: Agreement) -> tuple[dict[str, Any], str | None]:
    """The manifest, and what is wrong if anything is. Ranks share the reading."""
    with agreement.together(), reporting(f"read {path}"):
        manifest, damage = _check_part(path, slice(agreement.rank, None, agreement.size))
    return manifest, next(filter(None, agreement.gather(damage)), None)


def _check_part(path: Path, mine: slice) -> tuple[dict[str, Any], str | None]:
    try:
        manifest = _read_manifest(path)
        if manifest["format_version"] == 1:
            _check_archives(path, mine)
        for name, checksum in list(manifest.get("checksums", {}).items())[mine]:
            if _checksum(path / name) != checksum:
                raise _Damaged(f"{name} does not match its checksum")
    except FileNotFoundError as error:
        return {}, f"{Path(error.filename).name} is missing"
    except _Damaged as error:
        return {}, str(error)
    return manifest, None


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade dyncp"
            )
        missing = {"model", "schedule"} - set(manifest) or CURSOR_KEYS - set(manifest["loader"])
        if missing:
            raise KeyError(min(missing))
        if version != 1 and manifest.pop("manifest_checksum") != _json_checksum(manifest):
            raise _Damaged(f"{MANIFEST} does not match its checksum")
    except InputError:
        raise
    except KeyError as error:
        raise _Damaged(f"{MANIFEST} has no {error}") from error
    except (ValueError, TypeError) as error:
        raise _Damaged(f"{MANIFEST} is empty or garbled") from error
    return manifest


def _check_archives(path: Path, mine: slice) -> None:
    """Format 1 has no checksums of ours, but torch stores each tensor as a zip file with a CRC."""
    name = _METADATA
    try:
        for entry in list(dcp.FileSystemReader(path).read_metadata().storage_data.values())[mine]:
            with (path / (name := entry.relative_path)).open("rb") as file:
                file.seek(entry.offset)
                archive = zipfile.ZipFile(io.BytesIO(file.read(entry.length)))
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a garbled pickle raises almost anything
        raise _Damaged(f"{name} is cut short or garbled") from error


def prepare_folder(folder: Path, iteration: int, agreement: Agreement) -> None:
    """Refuse now, on all ranks, what would fail or mislead at the first save."""
    probe = folder / f"iter_{agreement.gather(uuid.uuid4().hex)[0]}{_PARTIAL}"
    with agreement.together(), reporting(f"write checkpoints in {folder}"):
        if later := [path for at, path in saved_in(folder).items() if at > iteration]:
            raise InputError(
                f"{later[-1]} is ahead of this run, which starts at iteration {iteration}; "
                f"resume it with --load {folder}, or give --save another folder"
            )
        if agreement.rank == 0:
            for remains in folder.glob(f"iter_*{_PARTIAL}"):
                shutil.rmtree(remains)
            probe.mkdir(parents=True)
    with agreement.together(), reporting(f"write in rank 0's {folder}, which all must share"):
        (probe / str(agreement.rank)).touch()
    if agreement.rank == 0:
        shutil.rmtree(probe, ignore_errors=True)


@dataclass(frozen=True)
class _Written(WriteResult):
    checksum: str  # of the whole file that holds the item


class Writer(dcp.FileSystemWriter):
    """Writes one checkpoint and publishes it, in whichever thread the save runs."""

    def __init__(
        self,
        final: Path,
        manifest: Mapping[str, Any],
        run_id: str,
        confirm_lock: Callable[[], None],
        *,
        retained: bool = False,
        published: Callable[[], None] = lambda: None,
    ) -> None:
        """Rank 0 calls `published` once the checkpoint has its name."""
        self.final = final
        # A job that was suspended in mid-save must not write into its successor's files.
        self._partial = final.with_name(f"{final.name}.{run_id}{_PARTIAL}")
        self._manifest, self._confirm_lock = manifest, confirm_lock
        self._retained, self._published = retained, published
        super().__init__(self._partial)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = super().write_data(plan, planner).wait()
        names = {result.storage_data.relative_path for result in results}
        checksums = {name: _checksum(self._partial / name) for name in names}
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [_Written(**vars(r), checksum=checksums[r.storage_data.relative_path]) for r in results]
        )
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        """On rank 0, once every rank has synced its files."""
        super().finish(metadata, results)
        written = itertools.chain.from_iterable(results)
        checksums = {result.storage_data.relative_path: result.checksum for result in written}
        checksums[_METADATA] = _checksum(self._partial / _METADATA)
        manifest = {"format_version": FORMAT_VERSION, **self._manifest, "checksums": checksums}
        manifest["manifest_checksum"] = _json_checksum(manifest)
        (self._partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        if self._retained:
            (self._partial / RETAINED).touch()
        for path in (self._partial / _METADATA, self._partial / MANIFEST, self._partial):
            _sync(path)
        self._confirm_lock()
        if self.final.suffix == DIVERGED:  # each requeue of the same command would leave one
            shutil.rmtree(self.final, ignore_errors=True)
        self._partial.rename(self.final)
        _sync(self.final.parent)
        _log.info("saved %s%s", self.final, ", to be kept" * self._retained)
        self._published()


def delete_older(newest: Path, keep: int, is_in_use: Callable[[Path], bool]) -> None:
    """Only ever called with a checkpoint that was just written and read back."""
    for path in list(saved_in(newest.parent).values())[:-keep]:
        try:
            if is_in_use(path) or (path / RETAINED).exists():
                continue
            if path.is_symlink():  # to a checkpoint that is not this run's to delete
                path.unlink()
            elif path != newest:  # renamed first, so that a kill leaves no half of a checkpoint
                shutil.rmtree(path.rename(path.with_name(path.name + _PARTIAL)))
        except OSError as error:
            _log.warning("cannot remove %s (%s); remove it by hand", path, error)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _json_checksum(value: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointException as error:  # raised on every rank, with each one's cause
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, InputError):
            raise InputError(str(cause)) from error
        raise InputError(f"rank {rank} cannot {action}: {cause!r}; {_CHECK_DISK}") from error
    except OSError as error:
        raise InputError(f"cannot {action}: {error}; {_CHECK_DISK}") from error
