"""The jobs that this replica serves. Evicting one loses only its stats."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace

from grpc import StatusCode

from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, first_difference
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.fork_server import ForkServer
from scheduler_service.server.ledger import Ledger
from scheduler_service.server.plan_queue import PATIENCE_SECONDS, PlanMemory, PlanQueue
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Calibration, ServedDataset, Tasks
from scheduler_service.server.workers import Worker
from scheduler_service.text import plain
from scheduler_service.wire.limits import MAX_STREAMS
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_log = logging.getLogger(__name__)
_REMEMBERED_REVISIONS = 16
# The most unprocessed reports that a job keeps; above it, the oldest are dropped.
_BACKLOG_BYTES = 4 * 2**20
# The same limit until the first timings come, since idle ranks may report earlier.
_UNTIMED_BYTES = 2**14


@dataclass(frozen=True)
class Opened:
    info: bytes  # a serialized JobInfo
    iterations: int | None
    has_row_settings: bool


class Fitting:
    """Feeds a job's reports to its calibrator, in a worker of its own. Plans never wait for it."""

    def __init__(self, worker: Worker) -> None:
        self.calibration = Calibration()
        self._worker = worker
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._backlog_bytes = 0
        self._running: asyncio.Task[None] | None = None
        self._timed = self._warned = False

    def report(self, spec: JobSpec, member: Member, serialized: bytes, timed: bool) -> None:
        """`timed` says that the request has timings. A job that sends none needs no worker."""
        self._backlog.append((member.rank, serialized))
        self._backlog_bytes += len(serialized)
        self._timed |= timed
        while self._backlog_bytes > (_BACKLOG_BYTES if self._timed else _UNTIMED_BYTES):
            self._backlog_bytes -= len(self._backlog.popleft()[1])
        if self._timed and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(self._learn(spec, member))

    def release(self, *, wait: bool = False) -> None:
        """Stops the worker. With `wait`, does nothing while a fit is running."""
        if self._running and not self._running.done():
            if wait:
                return
            self._running.cancel()
        self._worker.stop()

    async def _learn(self, spec: JobSpec, member: Member) -> None:
        while self._backlog:
            requests, self._backlog, self._backlog_bytes = list(self._backlog), deque(), 0
            try:
                self.calibration = await self._worker.call(
                    "fitting its timings", Tasks.calibrate, spec, member.world_size, requests
                )
            except (Refusal, OSError) as error:
                if not self._warned:
                    _log.warning("job %s: %s", member.run_id, error)
                self._warned = True


class ServedJob:
    """One run: its spec, its queue and its ranks."""

    def __init__(
        self, spec: JobSpec, founder: Member, lookahead: int, forks: ForkServer, memory: PlanMemory
    ) -> None:
        self.run_id = founder.run_id
        self.run_name = founder.run_name
        self.founding_host = founder.host
        self.spec = spec  # the highest revision seen
        self.world_size = founder.world_size
        self.ledger = Ledger()
        self.fitting = Fitting(Worker(forks))
        worker = Worker(forks)
        self.queue = PlanQueue(self.run_id, lookahead, worker, memory)
        self.calls = 0  # that are using the job now, open streams included
        self.refused_rank = ""  # why a rank was last refused, for the stats
        self.opening = asyncio.create_task(self._open(worker))
        self._revisions = {spec.revision: (spec, founder.world_rank)}

    async def _open(self, worker: Worker) -> Opened | Refusal:
        if not self.spec.datasets:  # the ranks make their own batches, as `Trainer` does
            return Opened(b"", None, False)
        what = f"indexing the batches of {self.run_id}"
        try:
            info = await worker.call(what, Tasks.open_job, self.spec)
        except Exception as error:
            return as_refusal(error, what)
        message = pb.JobInfo.FromString(info)
        sources = [ref.source for ref in message.datasets]
        return Opened(
            info,
            message.iterations if message.HasField("iterations") else None,
            any(s.mask_columns or s.ignore_columns or s.renumber_positions for s in sources),
        )

    @property
    def finished(self) -> bool:
        """Whether every rank that connected has closed the job."""
        ranks = self.ledger.ranks.values()
        return bool(ranks) and all(record.closed for record in ranks)

    @property
    def abandoned(self) -> bool:
        """Whether some rank's stream broke off, and no rank has a stream now."""
        return not self.calls and any(r.state == "lost" for r in self.ledger.ranks.values())

    def disagreement(self, spec: JobSpec, member: Member) -> str | None:
        """How a rank differs from the run's others. Only a new revision may change the cost."""
        known = self._revisions.get(spec.revision)
        theirs, witness = known or next(iter(self._revisions.values()))
        if not known:
            theirs = replace(theirs, cost=spec.cost, revision=spec.revision)
        if spec == theirs and member.world_size == self.world_size:
            return None
        difference = first_difference(
            asdict(spec) | {"world_size": member.world_size},
            asdict(theirs) | {"world_size": self.world_size},
        )
        if difference is None:
            return None
        name, own, other = difference
        return plain(
            f"rank {member.world_rank} has {name}={own!r}, but rank {witness} of run "
            f"{self.run_id} has {other!r}; give all ranks the same flags, "
            "and each launch its own run id"
        )

    def record_revision(self, spec: JobSpec, member: Member) -> None:
        if spec.revision not in self._revisions:
            self._revisions[spec.revision] = spec, member.world_rank
            if len(self._revisions) > _REMEMBERED_REVISIONS:
                del self._revisions[next(iter(self._revisions))]
            if spec.revision > self.spec.revision:
                self.spec = spec

    async def admit(self, spec: JobSpec, member: Member) -> Opened:
        """Records the rank's cost revision, and waits until the job's batches are indexed.

        The caller has checked that the rank has no `disagreement`.
        """
        self.record_revision(spec, member)
        opened = await asyncio.shield(self.opening)
        if isinstance(opened, Refusal):
            raise opened.copy()
        return opened


class Jobs:
    def __init__(self, forks: ForkServer, settings: ServerSettings) -> None:
        self.datasets: Mapping[str, ServedDataset] = {}
        self.by_run_id: dict[str, ServedJob] = {}
        self._forks, self._settings = forks, settings
        self._memory = PlanMemory()
        self._visitors = itertools.count(1)

    @asynccontextmanager
    async def joined(
        self, spec: JobSpec, member: Member, fingerprints: Sequence[str]
    ) -> AsyncIterator[tuple[ServedJob, JobSpec, Opened]]:
        """Yields the member's job, creating it if need be. It is not evicted inside the block.

        The yielded spec names its datasets, also if the client relied on the default one.
        """
        spec = replace(spec, datasets=self._resolve(spec.datasets))
        served = [self.datasets[name].fingerprint for name in spec.datasets]
        if fingerprints and list(fingerprints) != served:
            raise Refusal(
                StatusCode.FAILED_PRECONDITION,
                f"the service's {', '.join(spec.datasets)} is not the data that the job began "
                "with; restore the data and restart the service",
            )
        job = self._find(spec, member)
        job.calls += 1
        try:
            try:
                opened = await job.admit(spec, member)
            except Refusal as refusal:
                self._forget(job, f"it cannot start: {refusal}")
                raise
            yield job, spec, opened
        finally:
            job.calls -= 1
            if not member.run_id:
                self._forget(job, "it was only a look")
            elif not (job.calls or job.opening.done()):
                asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._stop_opening, job)

    def with_own_batches(self, spec: JobSpec, member: Member) -> ServedJob:
        """Finds or creates a job whose ranks make their own batches, and only report progress."""
        if spec.datasets or not member.run_id:
            raise InputError("a report's spec names no dataset, and its member has a run id")
        job = self._find(spec, member)
        job.record_revision(spec, member)
        return job

    def sweep(self) -> None:
        """Evicts the jobs that have had no stream and no message for the set time."""
        for job in list(self.by_run_id.values()):
            if job.calls:
                continue
            if time.monotonic() - job.ledger.heard > self._settings.evict_seconds:
                self._forget(job, "it has finished" if job.finished else "its ranks are silent")
            elif job.finished or job.abandoned:
                job.queue.release()
                job.fitting.release(wait=True)

    def _resolve(self, names: Sequence[str]) -> tuple[str, ...]:
        fix = f"name one of those served: {', '.join(self.datasets) or 'none'}"
        if not names and len(self.datasets) != 1:
            raise Refusal(StatusCode.NOT_FOUND, f"the job names no dataset; {fix}")
        for name in names:
            if name not in self.datasets:
                raise Refusal(StatusCode.NOT_FOUND, f"no dataset is named {name[:200]!r}; {fix}")
        return tuple(names or self.datasets)

    def _find(self, spec: JobSpec, member: Member) -> ServedJob:
        if not member.run_id:
            member = replace(member, run_id=f"(visitor {next(self._visitors)})")
        job = self.by_run_id.get(member.run_id)
        if job and (disagreement := job.disagreement(spec, member)):
            # A loader opens its job first, and learns its training stage later, from
            # load_state_dict. So a spec that differs only in its stage replaces the job.
            restaged = not job.disagreement(replace(spec, stage=job.spec.stage), member)
            if job.calls or not (job.finished or job.abandoned or restaged):
                job.refused_rank = disagreement
                raise InputError(disagreement)
            self._forget(job, "it is at another stage" if restaged else "its run id was used again")
            job = None
        if job is None:
            self._make_room(member.host)
            job = ServedJob(spec, member, self._settings.lookahead, self._forks, self._memory)
            self.by_run_id[job.run_id] = job
            name = f" for {job.run_name}" if job.run_name else ""
            _log.info("job %s: opened on %d ranks%s", job.run_id, job.world_size, name)
        return job

    def _stop_opening(self, job: ServedJob) -> None:
        if not (job.calls or job.opening.done()):
            self._forget(job, "its ranks left while its batches were being indexed")

    def _forget(self, job: ServedJob, why: str) -> None:
        if self.by_run_id.get(job.run_id) is job:
            del self.by_run_id[job.run_id]
            job.opening.cancel()
            job.queue.release()
            job.fitting.release()
            _log.info("job %s: evicted, as %s", job.run_id, why)

    def _make_room(self, host: str) -> None:
        """Evicts jobs until a new one from `host` fits within the limits.

        Finished and abandoned jobs go first. After them go jobs with no open stream, if their host
        has opened more than half of the allowed jobs and at least two more than `host`.

        A job with an open stream is never evicted, so the new one may be refused.
        """
        jobs, limit = self.by_run_id.values(), self._settings.max_jobs
        while len(jobs) >= limit or sum(len(job.ledger.ranks) for job in jobs) > MAX_STREAMS:
            idle = [job for job in jobs if not job.calls]
            held = Counter(job.founding_host for job in jobs)
            over = [job for job in idle if job.finished or job.abandoned] or [
                job for job in idle if held[job.founding_host] > max(held[host] + 1, limit // 2)
            ]
            if not over:
                raise Refusal(
                    StatusCode.RESOURCE_EXHAUSTED,
                    f"the service is at its limit of {limit} jobs; end one, or raise --max-jobs"
                    if len(jobs) >= limit
                    else f"the service is at its limit of {MAX_STREAMS:,} ranks; use another",
                )
            self._forget(min(over, key=lambda job: job.ledger.heard), "a new job needs the room")
