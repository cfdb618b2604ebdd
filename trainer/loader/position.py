"""A loader's place in its run, and how a checkpoint saves and restores that."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.errors import InputError
from scheduler_service.job import Job, JobInfo, JobSpec
from scheduler_service.text import dataset_names

from ..agreement import Agreement
from ..runtime import Runtime, comparable_cost
from .core import LoaderCore
from .cursor import Cursor, revisions_to_json, saved_revisions
from .skipping import Skipped
from .step import Step

_log = logging.getLogger(__name__)


class Position:
    """The base class of `Loader`, whose constructor sets these attributes."""

    iteration: int
    iterations: int | None
    stage_settings: Mapping[str, Any]
    skipped: Skipped
    spec: JobSpec
    info: JobInfo
    runtime: Runtime
    _job: Job
    _core: LoaderCore
    _cursor: Cursor
    _agreement: Agreement

    def state_dict(self) -> dict[str, Any]:
        """The cursor, as JSON. Take it after the optimizer's step; any rank's will do."""
        first_cost = comparable_cost(self.runtime, self.spec.cost)
        return (
            self._cursor.to_json(self.iteration, self._settings_as_stored())
            | {"iterations": self.iterations, "skipped": self.skipped.to_json()}
            | revisions_to_json(first_cost, self._core.revisions.since(self.iteration))
        )

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False, new_stage: bool = False
    ) -> None:
        """Carry on from a `state_dict`, on any number of ranks. Call it before iterating.

        With `new_stage`, this job's datasets, weights and batches may differ from the saved ones,
        and each dataset goes on from its cursor. If the state is of this stage already, the stage
        resumes. If it is of a later stage, the loader yields nothing.
        """
        cursor = self._cursor.loaded(
            state,
            self._settings_as_stored(),
            new_stage=new_stage,
            allow_changed_data=allow_changed_data,
        )
        history, train_iters = cursor.history, cursor.launch.train_iters
        iteration = history.iteration
        if cursor.past_stage is not None:
            self.iterations = iteration
            if self._agreement.rank == 0:
                _log.warning(
                    "this job is stage %d, which ended before iteration %d; the saved run is at "
                    "stage %d, so there is nothing to train",
                    *(cursor.past_stage + 1, history.end_of(cursor.past_stage)),
                    len(history.stages),
                )
        else:
            if (stage := history.stage()) != self.spec.stage:
                self._core.require_idle()
                self._job.begin(stage)
                self.spec, self.info = replace(self.spec, stage=stage), self._job.info
            self.iterations = end = earlier(train_iters, self.info.iterations)
            is_empty = stage is not None and end == stage.first_iteration
            if end is not None and (iteration > end or is_empty):
                raise InputError(
                    f"the saved job has trained {iteration} iterations, and this one ends at "
                    f"{end}; --train-iters is the run's total, and --epochs and --train-tokens "
                    "are the stage's, so raise them"
                )
        self._cursor, self.iteration = cursor, iteration
        if revisions := saved_revisions(state, comparable_cost(self.runtime, self.spec.cost)):
            self._core.revisions = revisions.following(self.spec.revision, self.spec.cost)
        self.skipped = Skipped.from_json(state.get("skipped"))

    @property
    def stage(self) -> int:
        """The stage that the run is at, counted from 1."""
        return len(self._cursor.history.stages)

    @property
    def stage_start(self) -> int:
        """That stage's first iteration."""
        return self._cursor.history.current.first_iteration

    @property
    def stage_is_past(self) -> bool:
        """Whether the loaded state is from a later stage, in which case this job has no steps."""
        return self._cursor.past_stage is not None

    @property
    def dataset_use(self) -> dict[str, DatasetUse]:
        """For each dataset, in the job's order: its tokens in this stage, and its epochs so far.

        Empty if the service is too old to count them.
        """
        paths = [ref.source.path for ref in self.info.datasets]
        used = None if self.stage_is_past else self._cursor.history.current.used
        return dict(zip(dataset_names(self.spec.datasets, paths), used or (), strict=False))

    def _settings_as_stored(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dict(self.stage_settings))))

    def _is_cut_short(self, step: Step) -> bool:
        """Whether the step's batch might have been larger with more epochs."""
        batch, is_last = self.spec.batch, step.iteration + 1 == self.info.iterations
        size = step.summary.samples // (1 + self.info.paired)
        return is_last and batch.epochs is not None and size != batch.global_batch_size


def earlier(*ends: int | None) -> int | None:
    return min((end for end in ends if end is not None), default=None)
