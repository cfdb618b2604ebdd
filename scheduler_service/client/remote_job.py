"""A job whose plans come from a service."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import grpc
from grpc import StatusCode

from scheduler_service.client.connection import CallFailed, Channel, Connection, Target, is_forked
from scheduler_service.client.reporter import GOODBYE_SECONDS, Reporter
from scheduler_service.data import check_same_data
from scheduler_service.data.sampling.stage import Stage
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.job import JobInfo, JobSpec, Member, PlanSlice, Progress
from scheduler_service.planning import CostModel
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_ITERATION
from scheduler_service.wire.v1 import scheduler_pb2 as pb


class RemoteJob:
    """Implements `Job`. It holds the cursor, so it can carry on with any replica."""

    def __init__(self, target: Target, spec: JobSpec, member: Member) -> None:
        if not member.run_id:
            raise InputError("the run id is empty; give one that all ranks of the launch share")
        self._spec = spec
        self._member = convert.write(pb.Member, member)
        self._connection = Connection(target)
        try:
            self._info = self._open(spec)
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

        def take(iteration: int, channel: Channel, patience_seconds: float) -> PlanSlice:
            nonlocal stream
            if stream is None or stream.channel is not channel:
                request.start = iteration
                stream = self._stream = SliceStream(channel, request)
            try:
                return stream.take(patience_seconds)
            except CallFailed as failure:
                if self.closed:  # keep the channel, which the last reports still need
                    raise ServiceError("the job is closed") from None
                if failure.code == StatusCode.FAILED_PRECONDITION and not failure.unknown:
                    self._name_changed_file(channel, request.spec, patience_seconds)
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

    def begin(self, stage: Stage | None) -> None:
        spec = replace(self._spec, stage=stage)
        info = self._open(spec)
        for before, now in zip(self._info.datasets, info.datasets, strict=True):
            check_same_data(before, now)
        self._spec, self._info = spec, info

    def fitted_cost(self) -> CostModel | None:
        return self._reporter.proposed_cost

    def close(self) -> None:
        if is_forked():  # the job is the parent's
            return
        with self._closing:
            if self.closed:
                return
            self.closed = True
            if stream := self._stream:
                stream.end()  # first, so that the last acknowledgements precede the last reports
                stream.wait_until_ended(GOODBYE_SECONDS)
            self._reporter.close()
            self._connection.close()

    def _open(self, spec: JobSpec) -> JobInfo:
        request = pb.OpenJobRequest(
            spec=convert.write(pb.JobSpec, spec), member=self._member, obeys_row_settings=True
        )
        later = convert.later_settings(request.spec)
        answer = self._connection.persist(
            lambda channel, patience: channel.call("OpenJob", request, patience, later)
        )
        return convert.read(JobInfo, answer)

    def _name_changed_file(
        self, channel: Channel, spec: pb.JobSpec, patience_seconds: float
    ) -> None:
        """A stream carries only fingerprints, since a list of files can run to megabytes."""
        try:
            request = pb.OpenJobRequest(spec=spec, obeys_row_settings=True)
            answer = channel.call("OpenJob", request, patience_seconds)
        except CallFailed:
            return
        try:
            for ours, theirs in zip(
                self._info.datasets, convert.read(JobInfo, answer).datasets, strict=False
            ):
                check_same_data(ours, theirs)
        except InputError as error:
            raise CallFailed(StatusCode.FAILED_PRECONDITION, str(error)) from None


class SliceStream:
    """gRPC has deadlines only for whole calls, so a thread reads and `take` waits on a queue.

    The stream's window bounds that queue.
    """

    def __init__(self, channel: Channel, request: pb.OpenStream) -> None:
        self.channel = channel
        self._cursor = request.start
        self._later = convert.later_settings(request.spec)
        self._outbox: queue.SimpleQueue[pb.StreamPlansRequest | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[pb.PlanSlice | CallFailed] = queue.SimpleQueue()
        self._outbox.put(pb.StreamPlansRequest(open=request))
        self._call = channel.call("StreamPlans", iter(self._outbox.get, None), None)
        self._reader = threading.Thread(target=self._read, name="dyncp-plans", daemon=True)
        self._reader.start()

    def take(self, patience_seconds: float) -> PlanSlice:
        """The next slice, or CallFailed."""
        try:
            message = self._inbox.get(timeout=patience_seconds)
        except queue.Empty:
            raise CallFailed(StatusCode.DEADLINE_EXCEEDED, "no plan came") from None
        if isinstance(message, CallFailed):
            raise message
        if message.iteration != self._cursor:
            wrong = f"it sent iteration {message.iteration} in place of {self._cursor}"
            raise CallFailed(StatusCode.ABORTED, wrong)
        self._cursor += 1
        self._outbox.put(pb.StreamPlansRequest(acknowledged=self._cursor))
        return convert.read(PlanSlice, message)

    def end(self) -> None:
        """Tells the service that the rank is done with this stream, not lost. Never blocks."""
        self._outbox.put(pb.StreamPlansRequest(end=pb.EndStream()))
        self._outbox.put(None)
        self._inbox.put(CallFailed(StatusCode.CANCELLED, "the stream was ended"))  # wakes `take`

    def wait_until_ended(self, seconds: float) -> None:
        self._reader.join(seconds)

    def _read(self) -> None:
        try:
            for message in self._call:
                self._inbox.put(message)
            self._inbox.put(
                CallFailed(StatusCode.UNAVAILABLE, "the stream ended early", refused=True)
            )
        except grpc.RpcError as error:
            self._inbox.put(CallFailed.of(error, self._later))
        finally:
            self._outbox.put(None)  # frees the thread in which gRPC waits for requests
