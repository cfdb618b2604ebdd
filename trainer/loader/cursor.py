"""How far a loader has read, through all stages of its run, as plain JSON that checkpoints keep."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.errors import InputError
from scheduler_service.job import Job, JobInfo, JobSpec
from scheduler_service.launches import (
    Launch,
    begun_stage,
    resumed,
    stage_index_of,
    with_counts,
    with_new_stage,
)
from scheduler_service.planning import CostModel
from scheduler_service.stages import History
from scheduler_service.text import dataset_names

from ..agreement import Agreement
from ..runtime import Runtime, comparable_cost
from .core import LoaderCore
from .revisions import Revision, Revisions
from .skipping import Skipped
from .step import Step

CURSOR_KEYS = frozenset(
    (
        "version",
        "iteration",
        "at_end_of_data",
        "batch",
        "weights",
        "datasets",
        "first_cost",
        "revisions",
    )
)

_log = logging.getLogger(__name__)


class Cursor:
    """The part of `Loader` that saves and restores its state. `Loader` sets these attributes."""

    spec: JobSpec
    info: JobInfo
    runtime: Runtime
    _job: Job
    _core: LoaderCore
    _agreement: Agreement

    def __init__(self, launch: Launch) -> None:
        self.iteration = 0
        self.iterations = _earlier(launch.train_iters, self.info.iterations)
        self.stage_settings: Mapping[str, Any] = {}
        self.skipped = Skipped()
        self._launch = launch
        self._past_stage: int | None = None  # this launch's, if the run has gone on to a later one
        # Records of the datasets' contents are slow to make, so they wait for a save or a load.
        first = begun_stage(launch, range(len(launch.refs)), 0)
        self._history = self._before_last_step = History((first,), (), 0)

    def state_dict(self) -> dict[str, Any]:
        """The cursor, as JSON. Take it after the optimizer's step; any rank's will do."""
        history = self._history_at(self.iteration)
        if self._past_stage is None:
            records = history.datasets or tuple(self._launch.records)
            history = with_counts(replace(history, datasets=records), self._launch)
            history = history.with_current(self.iteration, settings=self._settings_as_stored())
        return history.to_json() | {
            "iterations": self.iterations,
            "skipped": self.skipped.to_json(),
            "first_cost": asdict(comparable_cost(self.runtime, self.spec.cost)),
            "revisions": [asdict(each) for each in self._core.revisions.since(self.iteration)],
        }

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False, new_stage: bool = False
    ) -> None:
        """Carry on from a `state_dict`, on any number of ranks. Call it before iterating.

        With `new_stage`, this job's datasets, weights and batches may differ from the saved ones,
        and each dataset goes on from its cursor. If the state is of this stage already, the stage
        resumes. If it is of a later stage, the loader yields nothing.
        """
        history, launch, past_stage = History.from_json(state), self._launch, None
        if missing := CURSOR_KEYS - set(state):
            raise InputError(
                f"the loader's state has no {min(missing)!r}; pass a whole state_dict()"
            )
        index = stage_index_of(history, launch, self._settings_as_stored(), new_stage=new_stage)
        if index is None or index == len(history.stages) - 1:
            go_on = with_new_stage if index is None and new_stage else resumed
            history = go_on(history, launch, allow_changed_data=allow_changed_data)
            self._open_stage(history)
        else:
            self.iterations, past_stage = history.iteration, index
            if self._agreement.rank == 0:
                _log.warning(
                    "this job is stage %d, which ended before iteration %d; the saved run is at "
                    "stage %d, so there is nothing to train",
                    *(index + 1, history.end_of(index), len(history.stages)),
                )
        self._history = self._before_last_step = history
        self.iteration, self._past_stage = history.iteration, past_stage
        self.skipped = Skipped.from_json(state.get("skipped"))
        # Costs that were fitted for another model or other hardware are not taken over.
        if CostModel(**state["first_cost"]) == comparable_cost(self.runtime, self.spec.cost):
            revisions = Revisions(*map(Revision.from_json, state["revisions"]))
            self._core.revisions = revisions.following(self.spec.revision, self.spec.cost)

    @property
    def stage(self) -> int:
        """The stage that the run is at, counted from 1."""
        return len(self._history.stages)

    @property
    def stage_start(self) -> int:
        """That stage's first iteration."""
        return self._history.current.first_iteration

    @property
    def stage_is_past(self) -> bool:
        """Whether the loaded state is from a later stage, in which case this job has no steps."""
        return self._past_stage is not None

    @property
    def dataset_use(self) -> dict[str, DatasetUse]:
        """For each dataset, in the job's order: its tokens in this stage, and its epochs so far.

        Empty if the service is too old to count them.
        """
        paths = [ref.source.path for ref in self.info.datasets]
        used = None if self.stage_is_past else self._history.current.used
        return dict(zip(dataset_names(self.spec.datasets, paths), used or (), strict=False))

    def _open_stage(self, history: History) -> None:
        """Has the plans follow the history's current stage, and finds where that ends."""
        if (stage := history.stage()) != self.spec.stage:
            self._core.require_idle()
            self._job.begin(stage)
            self.spec, self.info = replace(self.spec, stage=stage), self._job.info
        self.iterations = end = _earlier(self._launch.train_iters, self.info.iterations)
        is_empty = stage is not None and end == stage.first_iteration
        if end is not None and (history.iteration > end or is_empty):
            raise InputError(
                f"the saved job has trained {history.iteration} iterations, and this one ends at "
                f"{end}; --train-iters is the run's total, and --epochs and --train-tokens are the "
                "stage's, so raise them"
            )

    def _advance(self, step: Step) -> None:
        """Counts a step as trained."""
        batch, is_last = self.spec.batch, step.iteration + 1 == self.info.iterations
        size = step.summary.samples // (1 + self.info.paired)
        is_cut_short = is_last and batch.epochs is not None and size != batch.global_batch_size
        self.iteration = step.iteration + 1
        self._before_last_step = before = self._history_at(step.iteration)
        self._history = before.after(step.iteration, step.summary.datasets, short=is_cut_short)

    def _history_at(self, iteration: int) -> History:
        """The history as of `iteration`, which a loop may have set back to undo its last step."""
        if iteration == self._before_last_step.iteration:
            return self._before_last_step
        return self._history.moved_to(iteration)

    def _settings_as_stored(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dict(self.stage_settings))))


def _earlier(*ends: int | None) -> int | None:
    return min((end for end in ends if end is not None), default=None)
