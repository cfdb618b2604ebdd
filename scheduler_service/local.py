"""A job without a service: this process makes the plans that a service would send."""

from __future__ import annotations

import itertools
from collections.abc import Generator

from scheduler_service.job import JobInfo, Progress
from scheduler_service.planning import CostModel
from scheduler_service.schedule import Schedule
from scheduler_service.slices import PlanSlice


class LocalJob:
    """Implements `Job`."""

    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._schedule = schedule
        self._rank = rank

    @property
    def info(self) -> JobInfo:
        return self._schedule.info

    def plans(self, start: int, stop: int | None = None) -> Generator[PlanSlice, None, None]:
        schedule = self._schedule
        ends = [end for end in (stop, self.info.iterations) if end is not None]
        for iteration in range(start, min(ends)) if ends else itertools.count(start):
            yield schedule.plan(iteration).slice(self._rank)

    def report(self, progress: Progress) -> None:
        """There is nobody to tell."""

    def revise(self, cost: CostModel, revision: int) -> None:
        self._schedule = self._schedule.revised(cost, revision)

    def fitted_cost(self) -> CostModel | None:
        return None

    def close(self) -> None:
        """Nothing is held open."""
