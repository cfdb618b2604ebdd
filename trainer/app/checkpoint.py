"""Saves a run's state, and restores it on any layout.

Tensors are named `model.<parameter>` and `optimizer.<parameter>.<moment>` on every layout.
"""

from __future__ import annotations

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from scheduler_service.output_locks import OutputLocks

from ..agreement import Agreement, host_group
from ..divergence import DivergenceError, weights_are_finite
from ..loader import Loader
from .after_save import AfterSave
from .checkpoint_files import DIVERGED, Found, Writer, delete_older, path_of, reporting, saved_in
from .config import CheckpointConfig
from .optimizer import Optimizer
from .resuming import RunRecord
from .staging import begins_stage

_log = logging.getLogger(__name__)


@dataclass
class Checkpointer:
    """Its methods are collective over the world, and fail on all ranks or on none.

    Attributes:
        after_save: Rank 0 gives it each checkpoint.
        non_finite_iterations: Those skipped for a non-finite gradient, in this or any launch.
    """

    config: CheckpointConfig
    model: nn.Module
    optimizer: Optimizer
    loader: Loader
    agreement: Agreement
    record: RunRecord
    locks: OutputLocks
    after_save: AfterSave | None = None
    non_finite_iterations: list[int] = field(default_factory=list, init=False)
    _saved_iteration: int = field(default=0, init=False)
    _in_background: tuple[Future[Any], Path, int] | None = field(default=None, init=False)

    def save(self, *, background: bool = False, prune: bool = True) -> None:
        """Save, unless there is no `--save` or nothing new. Refuses weights that are not finite.

        In the `background`, training waits only for a copy of the state in host memory. Without
        `prune`, `--keep-checkpoints` waits for the next save.
        """
        self.wait()
        iteration = self.loader.iteration
        if self.config.save is None or iteration == self._saved_iteration:
            return
        self.require_finite_weights()
        path = path_of(self.config.save, iteration)
        published = partial(self._published, path, prune)
        writer = self._writer(path, retained=self._is_milestone(iteration), published=published)
        if self.after_save is not None:
            self.after_save.expect(path)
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

    def save_as_diverged(self) -> Path | None:
        """Saves as `iter_N.diverged`, a name that both resuming and pruning ignore."""
        self.wait()
        if self.config.save is None:
            return None
        path = path_of(self.config.save, self.loader.iteration).with_suffix(DIVERGED)
        writer = self._writer(path)
        with reporting(f"write {path}"):
            dcp.save(self._tensors(), storage_writer=writer, process_group=self._group)
        return path

    def require_finite_weights(self) -> None:
        if not weights_are_finite(self.model, self.agreement):
            self.wait()
            raise DivergenceError(
                f"the weights before iteration {self.loader.iteration} are not finite, so they "
                f"were not saved; {self.how_to_go_back()}"
            )

    def how_to_go_back(self) -> str:
        """Advice for a run whose present weights are ruined. Not collective."""
        newest = list(saved_in(self.config.save).values())[-1:] if self.config.save else []
        start = f"resume from {newest[0]}" if newest else "start again"
        return f"{start} with a lower --lr{' and --override-opt-param-scheduler' * bool(newest)}"

    def is_overtaken(self) -> bool:
        """Whether `--save` holds a later checkpoint than this job knows of. Not collective."""
        ours = self._in_background[2] if self._in_background else self._saved_iteration
        return self.config.save is not None and max(saved_in(self.config.save), default=0) > ours

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows already that `wait` will raise."""
        future = self._in_background and self._in_background[0]
        return bool(future and future.done() and future.exception())

    def wait(self) -> None:
        """Blocks until a save in the background is on disk, and raises its error."""
        if self._in_background is not None:
            future, path, iteration = self._in_background
            try:
                with reporting(f"write {path}"):
                    future.result()
                self._saved_iteration = iteration
            finally:
                self._in_background = None

    def load(self, found: Found) -> None:
        """Loads the tensors. `staging.position_loader` has already restored the loader."""
        path = found.path
        self.record.compare(found, self.loader.iteration, begins_stage=begins_stage(self.loader))
        tensors = {"model": self.model.state_dict()} if found.weights_only else self._tensors()
        with reporting(f"read {path}"):
            dcp.load(tensors, checkpoint_id=path, process_group=self._group)
        self._saved_iteration = self.loader.iteration
        if not found.weights_only:
            self.non_finite_iterations = list(found.manifest.get("non_finite_iterations", ()))
        _log.info("took the weights of %s" if found.weights_only else "resumed from %s", path)

    @cached_property
    def _group(self) -> dist.ProcessGroup:
        """A group of its own, since an asynchronous save communicates while training does."""
        return host_group(timedelta(seconds=self.agreement.timeout))

    @cached_property
    def _stager(self) -> BlockingAsyncStager:
        """Reuses its host buffers, since page faults on fresh ones take most of a copy's time."""
        stager = BlockingAsyncStager(cache_staged_state_dict=True)
        if self.loader.device.type != "cuda":  # left to itself it pins that memory, through CUDA
            stager.state_dict_cache = BlockingAsyncStager().stage(self._tensors())
        return stager

    def _tensors(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state()}

    def _is_milestone(self, iteration: int) -> bool:
        """Whether a checkpoint is never pruned.

        That holds for the first at or after each multiple of --save-retain-interval, and the last.
        """
        if (interval := self.config.retain_interval) is None:
            return False
        is_last = iteration == self.loader.iterations
        return is_last or iteration // interval > self._saved_iteration // interval

    def _published(self, path: Path, prune: bool) -> None:
        commands = self.after_save
        if commands is not None:
            commands.submit(path)
        if prune and self.config.keep:
            delete_older(path, self.config.keep, commands.needs if commands else lambda _: False)

    def _writer(self, path: Path, **options: Any) -> Writer:
        confirm_lock = partial(self.locks.confirm, path.parent)
        with self.agreement.together():
            confirm_lock()
        manifest = self.record.as_json | {"loader": self.loader.state_dict()}
        manifest["non_finite_iterations"] = list(self.non_finite_iterations)
        return Writer(path, manifest, self.loader.run_id, confirm_lock, **options)
