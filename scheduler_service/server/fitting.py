"""Runs a job's calibrator beside the event loop. Plans never depend on it."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from functools import partial

from scheduler_service.calibration import Calibrator, Report
from scheduler_service.job import JobSpec, Member, Progress
from scheduler_service.server.threads import in_thread

_log = logging.getLogger(__name__)
_BACKLOG = 32  # iterations; a job that outruns its fits loses the oldest evidence


class Fitting:
    def __init__(self) -> None:
        self.calibrator: Calibrator | None = None
        self._backlog: deque[list[Report]] = deque(maxlen=_BACKLOG)
        self._task: asyncio.Task[None] | None = None
        self._warned = False

    def report(self, spec: JobSpec, member: Member, progress: Progress) -> None:
        if self.calibrator is None:  # only now, so that it starts from a profile's constants
            self.calibrator = Calibrator(spec.topology, spec.cost, member.world_size)
        reports = self.calibrator.collect(member.world_rank, member.rank, progress)
        if reports and any(report.timings for report in reports):
            self._backlog.append(reports)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._learn(self.calibrator, member.run_id))

    async def _learn(self, calibrator: Calibrator, run_id: str) -> None:
        while self._backlog:
            try:
                await in_thread(partial(calibrator.learn, self._backlog.popleft()))
            except Exception as error:
                if not self._warned:
                    _log.warning("job %s: cannot fit its timings: %r", run_id, error)
                self._warned = True
