"""Saves a run's state, and restores it on any layout.

Tensors are named `model.<parameter>` and `optimizer.<parameter>.<moment>` on every layout.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of
from scheduler_service.job import first_difference

from ..agreement import Agreement, host_group
from ..loader import Loader
from .checkpoint_files import Found, Writer, reporting
from .config import CheckpointConfig
from .optimizer import Optimizer

_log = logging.getLogger(__name__)


@dataclass
class Checkpointer:
    """Its methods are collective over the world, and fail on all ranks or on none."""

    config: CheckpointConfig
    model: nn.Module
    identity: Mapping[str, Any]
    optimizer: Optimizer
    loader: Loader
    agreement: Agreement
    budget: Mapping[str, Any]  # the tokens per rank, for a resume that chooses them itself
    overrides: Mapping[str, str]  # of the model's config, as JSON
    _saved_iteration: int = field(default=0, init=False)
    _in_background: tuple[Future[Any], Path, int] | None = field(default=None, init=False)

    def save(self, *, background: bool = False) -> None:
        """Save, unless there is no `--save` or nothing new.

        In the `background`, training waits only for a copy of the state in host memory.
        """
        self.wait()
        iteration = self.loader.iteration
        if self.config.save is None or iteration == self._saved_iteration:
            return
        manifest = {
            "model": dict(self.identity),
            "schedule": asdict(self.optimizer.config.schedule),
            "loader": self.loader.state_dict(),
            "budget": dict(self.budget),
            "model_config": dict(self.overrides),
        }
        writer = Writer(self.config.save, iteration, manifest, self.config.keep)
        options: dict[str, Any] = {"storage_writer": writer, "process_group": self._group}
        with reporting(f"write {writer.final}"):
            if background:
                # The tensors are on the host by then. Copying ahead would have the writing
                # thread of every rank open a context on GPU 0.
                writer.per_thread_copy_ahead = 0
                started = dcp.async_save(self._tensors(), async_stager=self._stager, **options)
                self._in_background = cast(Future[Any], started), writer.final, iteration
            else:
                dcp.save(self._tensors(), **options)
                self._saved_iteration = iteration

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows already that `wait` will raise."""
        future = self._in_background and self._in_background[0]
        return bool(future and future.done() and future.exception())

    def wait(self) -> None:
        """Until a save in the background is on disk."""
        if self._in_background is not None:
            (future, path, iteration), self._in_background = self._in_background, None
            with reporting(f"write {path}"):
                future.result()
            self._saved_iteration = iteration

    def load(self, found: Found) -> None:
        path, manifest = found.path, found.manifest
        with self.agreement.together():
            self._check_model(manifest, path)
            if not found.weights_only:
                self._check_overrides(manifest, path)
                if not self.config.override_schedule:
                    self._check_schedule(manifest, path)
                self.loader.load_state_dict(
                    manifest["loader"], allow_changed_data=self.config.allow_changed_data
                )
        self.agreement.require_same(
            {"the checkpoint's iteration": self.loader.iteration},
            fix="--load must be a folder that all ranks share",
        )
        tensors = {"model": self.model.state_dict()} if found.weights_only else self._tensors()
        with reporting(f"read {path}"):
            dcp.load(tensors, checkpoint_id=path, process_group=self._group)
        self._saved_iteration = self.loader.iteration
        _log.info("took the weights of %s" if found.weights_only else "resumed from %s", path)

    @cached_property
    def _group(self) -> dist.ProcessGroup:
        """Its own, since a save in the background talks while training does."""
        return host_group(timedelta(seconds=self.agreement.timeout))

    @cached_property
    def _stager(self) -> BlockingAsyncStager:
        """It keeps its host memory between saves: faulting in fresh pages is most of a copy."""
        stager = BlockingAsyncStager(cache_staged_state_dict=True)
        if self.loader.device.type != "cuda":  # left to itself it pins that memory, through CUDA
            stager.state_dict_cache = BlockingAsyncStager().stage(self._tensors())
        return stager

    def _tensors(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state()}

    def _check_model(self, manifest: Mapping[str, Any], path: Path) -> None:
        if difference := first_difference(manifest["model"], self.identity):
            field, saved, ours = difference
            raise InputError(
                f"{path} holds a model with {field} = {saved}, and this one has {ours}; "
                "resume with the same model flags"
            )

    def _check_overrides(self, manifest: Mapping[str, Any], path: Path) -> None:
        if difference := first_difference(manifest.get("model_config", {}), self.overrides):
            key, saved, ours = difference
            raise InputError(
                f"{path} was trained with --model-config {key} = {saved or 'nothing'}, and this "
                f"run has {ours or 'nothing'}; give the saved value, or --finetune to start anew "
                "from its weights"
            )

    def _check_schedule(self, manifest: Mapping[str, Any], path: Path) -> None:
        schedule = asdict(self.optimizer.config.schedule)
        if difference := first_difference(manifest["schedule"], schedule):
            field, saved, ours = difference
            raise InputError(
                f"{path} was trained with {flag_of(field)} {saved}, and this run has {ours}; "
                "give the saved value, or --override-opt-param-scheduler to change it"
            )
