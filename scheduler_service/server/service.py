"""The calls of dyncp.v1.Scheduler."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import grpc
from grpc import StatusCode

from scheduler_service.errors import InputError
from scheduler_service.job import Member
from scheduler_service.planning import PLANNER_VERSION, plan_batch
from scheduler_service.schedule import Schedule
from scheduler_service.server.catalog import Catalog
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.jobs import Jobs, ServedJob
from scheduler_service.server.ledger import RankRecord
from scheduler_service.server.settings import Settings
from scheduler_service.server.stats import job_stats
from scheduler_service.server.stream import Context, PlanStream
from scheduler_service.server.threads import in_thread
from scheduler_service.wire import convert, limits
from scheduler_service.wire.limits import check_limit
from scheduler_service.wire.options import REFUSAL_MARK
from scheduler_service.wire.text import plain
from scheduler_service.wire.v1 import scheduler_pb2 as pb

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["Scheduler"].full_name

_log = logging.getLogger(__name__)
_OPEN_SECONDS = 30  # for a stream's first message
_MAX_WAITING_BATCHES = 256

_Call = Callable[[Any, Context], Awaitable[Any]]


class SchedulerService:
    def __init__(self, settings: Settings) -> None:
        self.state = "indexing"
        self.jobs = Jobs(Catalog({}), settings)
        self._settings = settings
        self._started = time.monotonic()
        self._version = version("dyncp")
        self._streams: set[PlanStream] = set()
        self._batch_planners = asyncio.Semaphore(max(2, os.cpu_count() or 1))
        self._batches: set[asyncio.Task[pb.Plan]] = set()
        self._planned_batches = 0

    def start(self, catalog: Catalog) -> None:
        self.jobs = Jobs(catalog, self._settings)
        self.state = "serving"

    def end_streams(self) -> None:
        for stream in self._streams:
            stream.interrupt(Refusal(StatusCode.UNAVAILABLE, "the service is draining"))

    def add_to(self, server: grpc.aio.Server) -> None:
        """Not the generated registration, which could not send slices that are encoded already."""

        def unary(call: _Call, request: Any, response: Any) -> grpc.RpcMethodHandler[Any, Any]:
            return grpc.unary_unary_rpc_method_handler(
                _with_status(call), request.FromString, response.SerializeToString
            )

        calls = {
            "OpenJob": unary(self.open_job, pb.OpenJobRequest, pb.JobInfo),
            "StreamPlans": grpc.stream_stream_rpc_method_handler(
                _with_status(self.stream_plans), pb.StreamPlansRequest.FromString
            ),
            "ReportProgress": unary(
                self.report_progress, pb.ReportProgressRequest, pb.ReportProgressResponse
            ),
            "CloseJob": unary(self.close_job, pb.CloseJobRequest, pb.CloseJobResponse),
            "PlanLengths": unary(self.plan_lengths, pb.PlanLengthsRequest, pb.Plan),
            "GetStats": unary(self.get_stats, pb.GetStatsRequest, pb.ServiceStats),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, calls)])
        # Newer gRPC gives each registered call a queue of its own, so that GetStats does not
        # wait behind thousands of ranks that connect or report at once.
        if register := getattr(server, "add_registered_method_handlers", None):
            register(SERVICE_NAME, calls)

    async def open_job(self, request: pb.OpenJobRequest, context: Context) -> pb.JobInfo:
        async with self._joined(request) as (job, schedule, member):
            job.ledger.join(member)
            return convert.write_info(schedule.info)

    async def stream_plans(self, requests: object, context: Context) -> None:
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                first = await context.read()
        except TimeoutError:
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, "no `open` message came") from None
        if first is grpc.aio.EOF or first.WhichOneof("kind") != "open":
            raise InputError("a stream's first message must be `open`")
        if len(self._streams) >= limits.MAX_STREAMS:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the service is at its limit of {limits.MAX_STREAMS:,} streams; use another",
            )
        _check_planner(first.open)
        async with self._joined(first.open, first.open.fingerprints) as (job, schedule, member):
            stream = PlanStream(job, schedule, member, first.open)
            self._streams.add(stream)
            try:
                await stream.run(context)
            finally:
                self._streams.discard(stream)

    async def report_progress(
        self, request: pb.ReportProgressRequest, context: Context
    ) -> pb.ReportProgressResponse:
        check_limit("the number of reports in one call", len(request.progress), limits.MAX_REPORTS)
        reports = [convert.read_progress(each) for each in request.progress]
        job, record = self._known(request.member)
        for progress in reports:
            job.ledger.report(record, progress)
            job.fitting.report(job.spec, record.member, progress)
        calibrator = job.fitting.calibrator
        if calibrator is None or calibrator.proposal is None:
            return pb.ReportProgressResponse()
        return pb.ReportProgressResponse(
            proposed_cost=convert.write(pb.CostModel, calibrator.proposal)
        )

    async def close_job(self, request: pb.CloseJobRequest, context: Context) -> pb.CloseJobResponse:
        job, record = self._known(request.member)
        record.closed = True
        job.ledger.touch(record)
        return pb.CloseJobResponse()

    async def plan_lengths(self, request: pb.PlanLengthsRequest, context: Context) -> pb.Plan:
        self._check_serving()
        _check_planner(request)
        check_limit("the number of samples", len(request.lengths), limits.MAX_BATCH_SAMPLES)
        topology, cost = convert.read_topology(request.topology), convert.read_cost(request)
        if len(self._batches) >= _MAX_WAITING_BATCHES:
            raise Refusal(StatusCode.UNAVAILABLE, "too many batches are waiting to be planned")

        def work() -> pb.Plan:
            lengths = list(request.lengths)
            mean = min(sum(lengths) / max(len(lengths), 1), topology.max_sample_length)
            limits.check_plan_size(len(lengths), mean, topology)
            answer = convert.write_plan(
                plan_batch(lengths, topology, cost, list(request.ties) or None)
            )
            answer.tied = bool(request.ties)
            return answer

        async def plan() -> pb.Plan:
            async with self._batch_planners:
                return await in_thread(work)

        # A thread cannot be cancelled, so it keeps its place even when its caller gives up.
        task = asyncio.create_task(plan())
        self._batches.add(task)
        task.add_done_callback(self._batches.discard)
        result = await asyncio.shield(task)
        self._planned_batches += 1
        return result

    async def get_stats(self, request: object = None, context: object = None) -> pb.ServiceStats:
        stats = pb.ServiceStats(
            state=self.state,
            version=self._version,
            planner_version=PLANNER_VERSION,
            uptime_seconds=time.monotonic() - self._started,
            planned_batches=self._planned_batches,
        )
        for name, dataset in self.jobs.catalog.datasets.items():
            stats.datasets.add(
                name=name,
                fingerprint=dataset.ref.fingerprint,
                rows=len(dataset.lengths),
                skipped_rows=dataset.skipped_rows,
            )
        for _, job in sorted(self.jobs.by_run_id.items()):
            stats.jobs.append(job_stats(job, self._settings.stall_seconds))
            await asyncio.sleep(0)  # let slices go out between large jobs
        return stats

    def _check_serving(self) -> None:
        if self.state != "serving":
            raise Refusal(StatusCode.UNAVAILABLE, f"it is still {self.state}")

    @asynccontextmanager
    async def _joined(
        self, request: pb.OpenJobRequest | pb.OpenStream, fingerprints: Sequence[str] = ()
    ) -> AsyncIterator[tuple[ServedJob, Schedule, Member]]:
        """The caller's job, which is not evicted meanwhile."""
        self._check_serving()
        spec = convert.read_spec(request.spec)
        member = convert.read_member(request.member, spec.topology.ranks)
        catalog = self.jobs.catalog
        spec = replace(spec, datasets=catalog.resolve(spec.datasets))
        served = [catalog.datasets[name].ref.fingerprint for name in spec.datasets]
        if fingerprints and list(fingerprints) != served:
            raise Refusal(
                StatusCode.FAILED_PRECONDITION,
                f"the service's {', '.join(spec.datasets)} is not the data that the job began "
                "with; restore the data and restart the service",
            )
        job = self.jobs.find(spec, member)
        job.calls += 1
        try:
            try:
                schedule = await job.schedule(spec, member)
            except Refusal as refusal:
                self.jobs.forget(job, f"it cannot start: {refusal}")
                raise
            self._check_serving()
            yield job, schedule, member
        finally:
            job.calls -= 1
            if not member.run_id:
                self.jobs.forget(job, "it was only a look")

    def _known(self, member: pb.Member) -> tuple[ServedJob, RankRecord]:
        run_id = plain(member.run_id[: limits.MAX_NAME_CHARACTERS + 1])
        job = self.jobs.by_run_id.get(run_id)
        if job is None or member.world_rank not in job.ledger.ranks:
            raise Refusal(
                StatusCode.NOT_FOUND,
                f"rank {member.world_rank} of run {run_id} is not known here; open a stream first",
            )
        return job, job.ledger.ranks[member.world_rank]


def _check_planner(request: pb.OpenStream | pb.PlanLengthsRequest) -> None:
    if request.HasField("planner_version") and request.planner_version != PLANNER_VERSION:
        raise Refusal(
            StatusCode.FAILED_PRECONDITION,
            f"the service has planner version {PLANNER_VERSION} and the job has version "
            f"{request.planner_version}, so their plans would differ; serve with the job's "
            "release of dyncp, or restart the job with the service's",
        )


def _with_status(call: _Call) -> _Call:
    async def guarded(request: Any, context: Context) -> Any:
        try:
            return await call(request, context)
        except grpc.aio.BaseError:  # the peer has gone, so there is nobody to tell
            return None
        except Exception as error:
            refusal = as_refusal(error, call.__name__)
        if refusal.code not in (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND):
            _log.warning("refused %s from %s: %s", call.__name__, context.peer(), refusal)
        await context.abort(refusal.code, refusal.message, (REFUSAL_MARK,))

    return guarded
