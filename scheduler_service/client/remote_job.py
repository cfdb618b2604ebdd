"""A job whose plans come from a service."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Generator
from dataclasses import replace
from functools import partial

from grpc import StatusCode

from scheduler_service.client.connection import CallFailed, Connection, Link, Target
from scheduler_service.client.reporter import Reporter
from scheduler_service.client.slice_stream import SliceStream
from scheduler_service.data import check_same_data
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.job import JobInfo, JobSpec, Member, PlanSlice, Progress
from scheduler_service.planning import CostModel
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_ITERATION
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_GOODBYE_SECONDS = 3.0  # only a frozen or swamped service takes this long


class RemoteJob:
    """Implements `Job`. It holds the cursor, so it can carry on with any replica."""

    def __init__(self, target: Target, spec: JobSpec, member: Member) -> None:
        if not member.run_id:
            raise InputError("the run id is empty; give one that all ranks of the launch share")
        self._spec = spec
        self._member = convert.write(pb.Member, member)
        request = pb.OpenJobRequest(spec=convert.write(pb.JobSpec, spec), member=self._member)
        self._connection = Connection(target)
        try:
            self._info = convert.read_info(self._connection.call("OpenJob", request))
        except BaseException:
            self._connection.close()
            raise
        self._reporter = Reporter(self._connection, self._member)
        self._stream: SliceStream | None = None  # the newest
        self._closing = threading.Lock()
        self.closed = False

    @property
    def info(self) -> JobInfo:
        return self._info

    def plans(self, start: int, stop: int | None = None) -> Generator[PlanSlice, None, None]:
        if not 0 <= start <= MAX_ITERATION:
            raise InputError(f"cannot start at iteration {start}; give 0 to {MAX_ITERATION:,}")
        ends = [end for end in (stop, self._info.iterations) if end is not None]
        request = pb.OpenStream(
            spec=convert.write(pb.JobSpec, self._spec),
            member=self._member,
            stop=min(max(min(ends), 0), 2 * MAX_ITERATION) if ends else None,
            planner_version=self._info.planner_version,
            fingerprints=[ref.fingerprint for ref in self._info.datasets],
        )
        stream: SliceStream | None = None

        def take(iteration: int, link: Link, patience_seconds: float) -> PlanSlice:
            nonlocal stream
            if stream is None or stream.link is not link:
                request.start = iteration
                stream = self._stream = SliceStream(link, request)
            try:
                return stream.take(patience_seconds)
            except CallFailed as failure:
                if self.closed:  # keep the link, which the last reports still need
                    raise ServiceError("the job is closed") from None
                if failure.code == StatusCode.FAILED_PRECONDITION:
                    self._name_changed_file(link, request.spec, patience_seconds)
                raise

        try:
            for iteration in range(start, min(ends)) if ends else itertools.count(start):
                if self.closed:
                    return
                yield self._connection.persist(partial(take, iteration))
        except ServiceError:
            if not self.closed:
                raise
        finally:
            if stream:
                stream.end()

    def report(self, progress: Progress) -> None:
        self._reporter.report(progress)

    def revise(self, cost: CostModel, revision: int) -> None:
        self._spec = replace(self._spec, cost=cost, revision=revision)

    def fitted_cost(self) -> CostModel | None:
        return self._reporter.proposed_cost

    def close(self) -> None:
        with self._closing:
            if self.closed:
                return
            self.closed = True
            if stream := self._stream:
                stream.end()  # first, so that the last acknowledgements precede the last reports
                stream.wait_until_ended(_GOODBYE_SECONDS)
            self._reporter.close(_GOODBYE_SECONDS)
            self._connection.close()

    def _name_changed_file(self, link: Link, spec: pb.JobSpec, patience_seconds: float) -> None:
        """A stream carries only fingerprints, since a list of files can run to megabytes."""
        try:
            answer = link.call("OpenJob", pb.OpenJobRequest(spec=spec), patience_seconds)
        except CallFailed:
            return
        try:
            for ours, theirs in zip(
                self._info.datasets, convert.read_info(answer).datasets, strict=False
            ):
                check_same_data(ours, theirs)
        except InputError as error:
            raise CallFailed(StatusCode.FAILED_PRECONDITION, str(error)) from None
