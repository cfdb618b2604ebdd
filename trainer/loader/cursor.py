"""How far a loader has read, through all stages of its run, as plain JSON that checkpoints keep."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.job import PlanSummary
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

from .revisions import Revision, Revisions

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


class Cursor:
    """Keeps a run's history up to date as its loader yields steps.

    Attributes:
        history: The run's stages and each dataset's position. Its records of the datasets' contents
            are slow to make, so they are left out until a state is loaded or saved.
        past_stage: The index of this launch's stage, if the run has gone on to a later one.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.past_stage: int | None = None
        first = begun_stage(launch, range(len(launch.refs)), 0)
        self.history = self._before = History((first,), (), 0)

    def advance(self, iteration: int, summary: PlanSummary, *, short: bool) -> None:
        self._before = self._at(iteration)
        self.history = self._before.after(iteration, summary.datasets, short=short)

    def to_json(self, iteration: int, settings: Mapping[str, Any]) -> dict[str, Any]:
        history = self._at(iteration)
        if self.past_stage is None:
            records = history.datasets or tuple(self.launch.records)
            history = with_counts(replace(history, datasets=records), self.launch)
            history = history.with_current(iteration, settings=dict(settings))
        return history.to_json()

    def loaded(
        self,
        state: Mapping[str, Any],
        settings: Mapping[str, Any],
        *,
        new_stage: bool,
        allow_changed_data: bool,
    ) -> Cursor:
        """The cursor that goes on from a state. The topology is free to differ from the saved one.

        Without `new_stage`, it refuses a launch whose batches would not continue the saved ones.
        """
        saved = History.from_json(state)
        if missing := CURSOR_KEYS - set(state):
            raise InputError(
                f"the loader's state has no {min(missing)!r}; pass a whole state_dict()"
            )
        cursor, launch = Cursor(self.launch), self.launch
        index = stage_index_of(saved, launch, settings, new_stage=new_stage)
        if index is None and new_stage:
            history = with_new_stage(saved, launch, allow_changed_data=allow_changed_data)
        elif index in (None, len(saved.stages) - 1):
            history = resumed(saved, launch, allow_changed_data=allow_changed_data)
        else:
            history, cursor.past_stage = saved, index
        cursor.history = cursor._before = history
        return cursor

    def _at(self, iteration: int) -> History:
        """The history as of `iteration`, which a loop may have set back to undo its last step."""
        if iteration == self._before.iteration:
            return self._before
        return self.history.moved_to(iteration)


def revisions_to_json(first_cost: CostModel, revisions: list[Revision]) -> dict[str, Any]:
    return {"first_cost": asdict(first_cost), "revisions": [each.to_json() for each in revisions]}


def saved_revisions(state: Mapping[str, Any], first_cost: CostModel) -> Revisions | None:
    """The saved cost revisions, or None if they were fitted for another model or hardware."""
    if CostModel(**state["first_cost"]) != first_cost:
        return None
    return Revisions(*map(Revision.from_json, state["revisions"]))
