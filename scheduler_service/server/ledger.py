"""Tracks the progress of a job's ranks for the stats, in bounded memory.

A rank *takes up* a plan when it acknowledges it on its stream, which it does as it starts to
prefetch the rows. It *completes* the iteration when it reports the trained step.
"""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field

from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.job import Member, PlanSummary, Progress, RunStatus

_RECENT_ITERATIONS = 128


@dataclass
class RankRecord:
    member: Member
    streams: int = 0
    lost: bool = False  # its last stream broke off
    closed: bool = False
    cursor: int = 0
    completed: int = 0
    step_seconds: float = 0.0
    busy_seconds: float = 0.0  # of that step, the part not spent waiting for peers, if known
    wait_seconds: float = 0.0
    seen: float = field(default_factory=time.monotonic)

    @property
    def state(self) -> str:
        if self.closed:
            return "closed"
        return "streaming" if self.streams else "lost" if self.lost else "idle"

    @property
    def name(self) -> str:
        host = f" ({self.member.host})" if self.member.host else ""
        return f"{self.member.world_rank}{host}"


@dataclass
class StepRecord:
    """An iteration's plan summary and measured time, which separate calls bring in any order."""

    summary: PlanSummary | None = None
    measured_seconds: float = 0.0  # the slowest rank's


class Ledger:
    def __init__(self) -> None:
        self.ranks: dict[int, RankRecord] = {}
        self.recent: dict[int, StepRecord] = {}
        self.totals: Counter[str] = Counter()  # by PlanSummary's field names
        self.tokens_by_cp_size: Counter[int] = Counter()
        self.tokens_by_recompute: Counter[str] = Counter()
        self.datasets: tuple[DatasetUse, ...] = ()
        self.status: RunStatus | None = None
        self.has_reports = False
        self.progressed = self.heard = time.monotonic()
        self._counted_to = self._status_iteration = 0

    def join(self, member: Member) -> RankRecord:
        record = self.ranks.setdefault(member.world_rank, RankRecord(member))
        record.member, record.closed, record.lost = member, False, False
        self.touch(record)
        return record

    def touch(self, record: RankRecord) -> None:
        record.seen = self.heard = time.monotonic()

    def seek(self, record: RankRecord, start: int) -> None:
        """Records that a stream opens at `start`. Each validation goes back, and so counts anew."""
        record.cursor = start
        record.completed = min(record.completed, start)
        self.progressed = time.monotonic()

    def take(self, record: RankRecord, iteration: int, summary: PlanSummary) -> None:
        record.cursor = iteration + 1
        self.touch(record)
        self.progressed = self.heard
        self._step(iteration).summary = summary
        if iteration >= self._counted_to:
            self._counted_to = iteration + 1
            numbers = dict(vars(summary))
            self.tokens_by_cp_size.update(dict(numbers.pop("tokens_by_cp_size")))
            self.tokens_by_recompute.update(dict(numbers.pop("tokens_by_recompute")))
            uses = numbers.pop("datasets")
            self.datasets = tuple(map(DatasetUse.then, self.datasets, uses)) or uses
            self.totals.update(numbers)

    def report(self, record: RankRecord, progress: Progress) -> None:
        record.completed = progress.iteration + 1
        record.step_seconds = progress.step_seconds
        timings = progress.microbatches
        record.busy_seconds = sum(t.seconds for t in timings) if timings else progress.step_seconds
        record.wait_seconds += progress.wait_seconds
        self.has_reports = True
        if progress.status and progress.iteration >= self._status_iteration:
            self.status, self._status_iteration = progress.status, progress.iteration
        self.touch(record)
        self.progressed = self.heard
        step = self._step(progress.iteration)
        step.measured_seconds = max(step.measured_seconds, progress.step_seconds)

    def _step(self, iteration: int) -> StepRecord:
        if iteration not in self.recent:
            if len(self.recent) >= _RECENT_ITERATIONS:
                del self.recent[next(iter(self.recent))]
            self.recent[iteration] = StepRecord()
        return self.recent[iteration]
