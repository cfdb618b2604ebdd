"""The calls of dyncp.v1.Scheduler.

Requests arrive as bytes, so that their size is checked before the event loop pays to parse them.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any

import grpc
from grpc import StatusCode

from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, Progress
from scheduler_service.planning import PLANNER_VERSION
from scheduler_service.server.faults import Refusal, as_refusal, check_planner
from scheduler_service.server.fork_server import ForkServer
from scheduler_service.server.jobs import Jobs, Opened, ServedJob
from scheduler_service.server.ledger import RankRecord
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.stats import add_job_stats
from scheduler_service.server.stream import Context, PlanStream
from scheduler_service.server.tasks import Tasks
from scheduler_service.server.workers import WorkerPool
from scheduler_service.text import plain
from scheduler_service.wire import convert, limits
from scheduler_service.wire.limits import check_limit
from scheduler_service.wire.transport import REFUSAL_MARK
from scheduler_service.wire.v1 import scheduler_pb2 as pb

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["Scheduler"].full_name

_log = logging.getLogger(__name__)
_READ_SECONDS = 30  # for a call's first message
_LIGHT_REPORT = 64  # timings that take under a millisecond to check
_WAIT = "wait until it is ready, or raise --scheduler-timeout"
_NOT_SERVING = {
    "indexing": f"it is still indexing its data; {_WAIT}",
    "compiling": f"it is compiling the planner, for a minute or two on a first start; {_WAIT}",
    "draining": "it is draining, to shut down; start it again, or list another replica",
}

_Call = Callable[[Any, Context], Awaitable[Any]]


class SchedulerService:
    def __init__(self, forks: ForkServer, settings: ServerSettings) -> None:
        self.state = "indexing"
        self.jobs = Jobs(forks, settings)
        self._settings = settings
        self._started = time.monotonic()
        self._version = version("dyncp")
        self._streams: set[PlanStream] = set()
        self._batch_workers = WorkerPool(forks)
        self._planned_batches = 0
        self._heavy_report = asyncio.Lock()
        self._gathering_stats = asyncio.Lock()
        self._stats = 0.0, b""  # when gathering of the latest stats began, and their bytes

    def end_streams(self) -> None:
        for stream in self._streams:
            stream.interrupt(Refusal(StatusCode.UNAVAILABLE, _NOT_SERVING["draining"]))

    def add_to(self, server: grpc.aio.Server) -> None:
        """Registers handlers on raw bytes. The generated ones would parse every message."""
        unary = grpc.unary_unary_rpc_method_handler
        calls: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "OpenJob": unary(_with_status(self.open_job)),
            "StreamPlans": grpc.stream_stream_rpc_method_handler(_with_status(self.stream_plans)),
            "ReportProgress": unary(_with_status(self.report_progress)),
            "CloseJob": unary(_with_status(self.close_job)),
            # The same on the wire as a unary call, but its request is read only when we choose.
            "PlanLengths": grpc.stream_unary_rpc_method_handler(_with_status(self.plan_lengths)),
            "GetStats": unary(_with_status(self.get_stats)),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, calls)])
        # Newer gRPC gives each registered call a queue of its own, so that GetStats does not
        # wait behind thousands of ranks that connect or report at once.
        if register := getattr(server, "add_registered_method_handlers", None):
            register(SERVICE_NAME, calls)

    async def open_job(self, serialized: bytes, context: Context) -> bytes:
        request = convert.parse(pb.OpenJobRequest, serialized)
        member, joining = self._join(request)
        async with joining as (job, _, opened):
            if opened.has_row_settings and not request.obeys_row_settings:
                raise InputError(
                    "the data is served with settings for its masks or positions that this "
                    "rank's dyncp would ignore; upgrade dyncp on the ranks"
                )
            job.ledger.join(member)
            return opened.info

    async def stream_plans(self, requests: object, context: Context) -> None:
        first = convert.parse(pb.StreamPlansRequest, await _first_message(context))
        if first.WhichOneof("kind") != "open":
            raise InputError("a stream's first message must be `open`")
        if len(self._streams) >= limits.MAX_STREAMS:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the service is at its limit of {limits.MAX_STREAMS:,} streams; use another",
            )
        check_planner(first.open)
        member, joining = self._join(first.open, first.open.fingerprints)
        async with joining as (job, spec, opened):
            self._check_serving()
            stream = PlanStream(job, spec, opened.iterations, member, first.open)
            self._streams.add(stream)
            try:
                await stream.run(context)
            finally:
                self._streams.discard(stream)

    async def report_progress(self, serialized: bytes, context: Context) -> bytes:
        request = convert.parse(pb.ReportProgressRequest, serialized)
        check_limit("the number of reports in one call", len(request.progress), limits.MAX_REPORTS)
        timings = sum(len(each.microbatches) for each in request.progress)
        check_limit("the number of timings in one call", timings, limits.MAX_TIMINGS)

        def read() -> list[Progress]:
            return [convert.read_progress(each) for each in request.progress]

        if timings <= _LIGHT_REPORT:
            reports = read()
        else:
            async with self._heavy_report:
                reports = await asyncio.to_thread(read)
        if request.HasField("spec"):
            self._check_serving()
            spec = convert.read_spec(request.spec)
            member = convert.read_member(request.member, spec.topology.ranks)
            self.jobs.with_own_batches(spec, member).ledger.join(member)
        job, record = self._known(request.member)
        for progress in reports:
            if progress.summary and not job.spec.datasets:
                if {size for size, _ in progress.summary.tokens_by_cp_size} - {
                    *job.spec.topology.cp_sizes
                }:
                    raise InputError("a step's summary has a CP size that the job's spec has not")
                job.ledger.take(record, progress.iteration, progress.summary)
            job.ledger.report(record, progress)
        job.fitting.report(job.spec, record.member, serialized, timed=timings > 0)
        proposal = job.fitting.calibration.proposal
        cost = convert.write(pb.CostModel, proposal) if proposal else None
        return pb.ReportProgressResponse(proposed_cost=cost).SerializeToString()

    async def close_job(self, serialized: bytes, context: Context) -> bytes:
        job, record = self._known(convert.parse(pb.CloseJobRequest, serialized).member)
        record.closed = True
        job.ledger.touch(record)
        return pb.CloseJobResponse().SerializeToString()

    async def plan_lengths(self, requests: object, context: Context) -> bytes:
        self._check_serving()
        async with self._batch_workers.take(context.peer()) as worker:
            request = await _first_message(context)
            plan = await worker.call("planning the batch", Tasks.plan_lengths, request)
        self._planned_batches += 1
        return plan

    async def get_stats(self, request: object = None, context: object = None) -> bytes:
        """Concurrent callers share one snapshot, as long as it was begun after they asked."""
        asked = time.monotonic()
        async with self._gathering_stats:
            if self._stats[0] <= asked:
                self._stats = time.monotonic(), (await self._gather_stats()).SerializeToString()
            return self._stats[1]

    async def _gather_stats(self) -> pb.ServiceStats:
        stats = pb.ServiceStats(
            state=self.state,
            version=self._version,
            planner_version=PLANNER_VERSION,
            uptime_seconds=time.monotonic() - self._started,
            planned_batches=self._planned_batches,
        )
        for name, dataset in self.jobs.datasets.items():
            stats.datasets.add(name=name, **vars(dataset))
        await add_job_stats(stats, self.jobs.by_run_id, self._settings.stall_seconds)
        return stats

    def _check_serving(self) -> None:
        if self.state != "serving":
            raise Refusal(StatusCode.UNAVAILABLE, _NOT_SERVING[self.state])

    def _join(
        self, request: pb.OpenJobRequest | pb.OpenStream, fingerprints: Sequence[str] = ()
    ) -> tuple[Member, AbstractAsyncContextManager[tuple[ServedJob, JobSpec, Opened]]]:
        self._check_serving()
        spec = convert.read_spec(request.spec)
        member = convert.read_member(request.member, spec.topology.ranks)
        return member, self.jobs.joined(spec, member, fingerprints)

    def _known(self, member: pb.Member) -> tuple[ServedJob, RankRecord]:
        run_id = plain(member.run_id[: limits.MAX_NAME_CHARACTERS + 1])
        job = self.jobs.by_run_id.get(run_id)
        if job is None or member.world_rank not in job.ledger.ranks:
            raise Refusal(
                StatusCode.NOT_FOUND,
                f"rank {member.world_rank} of run {run_id} is not known here; open a stream first",
            )
        return job, job.ledger.ranks[member.world_rank]


async def _first_message(context: Context) -> bytes:
    """The call's first message, or empty bytes if the client ends the call without one."""
    try:
        async with asyncio.timeout(_READ_SECONDS):
            message = await context.read()
    except TimeoutError:
        problem = f"no request came within {_READ_SECONDS} s; check the network"
        raise Refusal(StatusCode.DEADLINE_EXCEEDED, problem) from None
    return message if isinstance(message, bytes) else b""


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
