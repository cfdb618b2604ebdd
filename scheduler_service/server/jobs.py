"""The runs that a replica is feeding. Forgetting one loses nothing but its stats."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from dataclasses import asdict, replace
from functools import partial

from grpc import StatusCode

from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, first_difference
from scheduler_service.schedule import Schedule
from scheduler_service.server.catalog import Catalog
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.fitting import Fitting
from scheduler_service.server.ledger import Ledger
from scheduler_service.server.plan_queue import PlanQueue
from scheduler_service.server.settings import Settings
from scheduler_service.server.threads import in_thread
from scheduler_service.wire.text import plain

_log = logging.getLogger(__name__)
_REMEMBERED_REVISIONS = 16


class ServedJob:
    """One run: its spec, its queue and its ranks."""

    def __init__(self, catalog: Catalog, spec: JobSpec, founder: Member, lookahead: int) -> None:
        self.run_id = founder.run_id
        self.spec = spec  # the highest revision seen
        self.world_size = founder.world_size
        self.ledger = Ledger()
        self.fitting = Fitting()
        self.queue = PlanQueue(
            self.run_id, lookahead, partial(catalog.check_unchanged, spec.datasets)
        )
        self.calls = 0  # that are using the job now, open streams included
        self.refused_rank = ""  # why one was last turned away
        self.preparing = asyncio.create_task(self._prepare(catalog))
        self._revisions = {spec.revision: (spec, founder.world_rank)}

    async def _prepare(self, catalog: Catalog) -> Schedule | Refusal:
        try:
            return await in_thread(partial(catalog.schedule, self.spec))
        except Exception as error:
            return as_refusal(error, f"preparing {self.run_id}")

    @property
    def finished(self) -> bool:
        """Every rank that came has left on purpose."""
        ranks = self.ledger.ranks.values()
        return bool(ranks) and all(record.closed for record in ranks)

    @property
    def abandoned(self) -> bool:
        """Ranks were lost, and none is streaming."""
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

    async def schedule(self, spec: JobSpec, member: Member) -> Schedule:
        """For a rank that agrees with the run."""
        if spec.revision not in self._revisions:
            self._revisions[spec.revision] = spec, member.world_rank
            if len(self._revisions) > _REMEMBERED_REVISIONS:
                del self._revisions[next(iter(self._revisions))]
            if spec.revision > self.spec.revision:
                self.spec = spec
        prepared = await asyncio.shield(self.preparing)
        if isinstance(prepared, Refusal):
            raise prepared.copy()
        return prepared.revised(spec.cost, spec.revision)


class Jobs:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.catalog = catalog
        self.by_run_id: dict[str, ServedJob] = {}
        self._settings = settings
        self._visitors = itertools.count(1)

    def find(self, spec: JobSpec, member: Member) -> ServedJob:
        """The member's run, which starts here if it is new. The spec's names must be resolved."""
        if not member.run_id:
            member = replace(member, run_id=f"(visitor {next(self._visitors)})")
        job = self.by_run_id.get(member.run_id)
        if job and (disagreement := job.disagreement(spec, member)):
            if not (job.finished or job.abandoned):
                job.refused_rank = disagreement
                raise InputError(disagreement)
            self.forget(job, "its run id was used again")
            job = None
        if job is None:
            self._make_room()
            job = ServedJob(self.catalog, spec, member, self._settings.lookahead)
            self.by_run_id[job.run_id] = job
            _log.info("job %s: opened on %d ranks", job.run_id, job.world_size)
        return job

    def forget(self, job: ServedJob, why: str) -> None:
        if self.by_run_id.get(job.run_id) is job:
            del self.by_run_id[job.run_id]
            job.queue.release()
            _log.info("job %s: evicted, as %s", job.run_id, why)

    def sweep(self) -> None:
        """Evicts the jobs that have had no stream and no message for the set time."""
        for job in list(self.by_run_id.values()):
            if job.calls:
                continue
            if time.monotonic() - job.ledger.heard > self._settings.evict_seconds:
                self.forget(job, "it has finished" if job.finished else "its ranks are silent")
            elif job.finished or job.abandoned:
                job.queue.release()

    def _make_room(self) -> None:
        limit = self._settings.max_jobs
        if len(self.by_run_id) < limit:
            return
        over = [job for job in self.by_run_id.values() if job.finished or job.abandoned]
        if not over:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the service is at its limit of {limit} jobs; end one, or raise --max-jobs",
            )
        self.forget(min(over, key=lambda job: job.ledger.heard), "a new job needs the room")
