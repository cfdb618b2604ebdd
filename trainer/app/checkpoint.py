"""Checkpoints that load on any layout, and that a kill cannot leave half written.

`DIR/iter_0000100/` holds torch.distributed.checkpoint's files, with `model.<parameter>` and
`optimizer.<parameter>.<moment>`, and a manifest with everything that is not a tensor. The folder
gets its name only once all of it is on disk.
"""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of
from scheduler_service.job import first_difference

from ..agreement import Agreement
from ..loader import Loader
from .optimizer import Optimizer

FORMAT_VERSION = 1
MANIFEST = "dyncp.json"
_NAME = re.compile(r"iter_(\d+)")
_PARTIAL = ".partial"

_log = logging.getLogger(__name__)


def saved_in(folder: Path) -> dict[int, Path]:
    """The finished checkpoints, by the next iteration to train, oldest first."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("iter_*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def find(load: Path | None, save: Path | None) -> Path | None:
    """The checkpoint that `--load` means: the folder itself, or the newest in it."""
    if load is None or (load / MANIFEST).exists():
        return load
    if found := saved_in(load):
        return found[max(found)]
    if save is not None and load.resolve() == save.resolve():  # the first try of a restarting job
        _log.info("no checkpoint in %s yet, so training starts from iteration 0", load)
        return None
    raise InputError(
        f"no checkpoint in {load}; correct --load, or give --save the same folder to start afresh"
    )


def prepare_folder(folder: Path, iteration: int, agreement: Agreement) -> None:
    """Refuse now, on all ranks, what would fail or mislead at the first save."""
    probe = folder / f"iter_{agreement.gather(uuid.uuid4().hex)[0]}{_PARTIAL}"
    with agreement.together(), _reporting(f"write checkpoints in {folder}"):
        if later := [path for at, path in saved_in(folder).items() if at > iteration]:
            raise InputError(
                f"{later[-1]} is ahead of this run, which starts at iteration {iteration}; "
                f"resume it with --load {folder}, or give --save another folder"
            )
        if agreement.rank == 0:
            for remains in folder.glob(f"iter_*{_PARTIAL}"):
                shutil.rmtree(remains)
            probe.mkdir(parents=True)
    with agreement.together(), _reporting(f"write in rank 0's {folder}, which all must share"):
        (probe / str(agreement.rank)).touch()
    if agreement.rank == 0:
        shutil.rmtree(probe, ignore_errors=True)


@dataclass
class Checkpointer:
    """`save` and `load` are collective over the world, and fail on all ranks or on none."""

    model: nn.Module
    identity: Mapping[str, Any]
    optimizer: Optimizer
    loader: Loader
    agreement: Agreement

    def save(self, folder: Path) -> None:
        final = folder / f"iter_{self.loader.iteration:07d}"
        partial = final.with_name(final.name + _PARTIAL)
        with _reporting(f"write {final}"):
            dcp.save(self._tensors(), checkpoint_id=partial, process_group=self._group)
        with self.agreement.together(), _reporting(f"write {final}"):
            if self.agreement.rank == 0:
                self._publish(partial, final)
        _log.info("saved %s", final)

    def load_weights(self, path: Path) -> None:
        with self.agreement.together():
            self._check_model(_read_manifest(path), path)
        with _reporting(f"read {path}"):
            tensors = {"model": self.model.state_dict()}
            dcp.load(tensors, checkpoint_id=path, process_group=self._group)
        _log.info("took the weights of %s", path)

    def load(self, path: Path, *, override_schedule: bool) -> None:
        with self.agreement.together():
            manifest = _read_manifest(path)
            self._check_model(manifest, path)
            if not override_schedule:
                self._check_schedule(manifest, path)
            self.loader.load_state_dict(manifest["loader"])
        self.agreement.require_same(
            {"the checkpoint's iteration": self.loader.iteration},
            fix="--load must be a folder that all ranks share",
        )
        with _reporting(f"read {path}"):
            dcp.load(self._tensors(), checkpoint_id=path, process_group=self._group)
        _log.info("resumed from %s", path)

    @cached_property
    def _group(self) -> dist.ProcessGroup:
        """Gloo, since what ranks exchange here lives on the host."""
        timeout = timedelta(seconds=self.agreement.timeout)
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
        return group

    def _tensors(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state()}

    def _publish(self, partial: Path, final: Path) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "model": dict(self.identity),
            "schedule": asdict(self.optimizer.config.schedule),
            "loader": self.loader.state_dict(),
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        _sync(partial / MANIFEST)
        _sync(partial)
        partial.rename(final)
        _sync(final.parent)

    def _check_model(self, manifest: Mapping[str, Any], path: Path) -> None:
        if difference := first_difference(manifest["model"], self.identity):
            field, saved, ours = difference
            raise InputError(
                f"{path} holds a model with {field} = {saved}, and this one has {ours}; "
                "resume with the same model flags"
            )

    def _check_schedule(self, manifest: Mapping[str, Any], path: Path) -> None:
        schedule = asdict(self.optimizer.config.schedule)
        if difference := first_difference(manifest["schedule"], schedule):
            field, saved, ours = difference
            raise InputError(
                f"{path} was trained with {flag_of(field)} {saved}, and this run has {ours}; "
                "give the saved value, or --override-opt-param-scheduler to change it"
            )


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot read {path / MANIFEST} ({error}); give --load an earlier checkpoint's folder"
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade dyncp"
        )
    return manifest


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointException as error:  # raised on every rank, with each one's cause
        rank, (cause, _) = min(error.failures.items())
        raise InputError(f"rank {rank} cannot {action}: {cause!r}") from error
    except OSError as error:
        raise InputError(f"cannot {action}: {error}") from error
