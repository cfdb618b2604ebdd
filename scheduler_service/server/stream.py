"""One rank's plan stream."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

import grpc

from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, PlanSummary
from scheduler_service.server.jobs import ServedJob
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_ITERATION, MAX_WINDOW, check_limit
from scheduler_service.wire.v1 import scheduler_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

_DEFAULT_WINDOW = 4
_CONGESTION_SECONDS = 0.1


class PlanStream:
    """Sends a rank its slices of the plans, at most a window ahead of its acknowledgements.

    gRPC's own flow control would buffer megabytes for a rank that has stopped reading, and so
    says nothing of what the rank has consumed.
    """

    def __init__(
        self,
        job: ServedJob,
        spec: JobSpec,
        iterations: int | None,
        member: Member,
        request: pb.OpenStream,
    ) -> None:
        check_limit("the first iteration", request.start, MAX_ITERATION)
        check_limit("the stream's window", request.window, MAX_WINDOW)
        self._job = job
        self._spec = spec
        self._record = job.ledger.join(member)
        self._rank = member.rank
        self._window = min(request.window or _DEFAULT_WINDOW, job.queue.capacity)
        stops = request.stop if request.HasField("stop") else None, iterations
        self._stop = min(stop for stop in (*stops, 2 * MAX_ITERATION) if stop is not None)
        self._cursor = request.start
        self._unacknowledged: deque[PlanSummary] = deque()
        self._wake = asyncio.Event()
        self._ended = False  # by the client, on purpose
        self._interruption: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        """Ends the stream with `error`."""
        self._interruption = error
        self._wake.set()

    async def run(self, context: Context) -> None:
        job, record = self._job, self._record
        job.ledger.seek(record, self._cursor)
        job.queue.aim(self._spec, self._cursor, self._stop)
        record.streams += 1
        job.queue.streams += 1
        listener = asyncio.create_task(self._listen(context))
        try:
            while not self._ended and self._cursor < self._stop:
                if self._interruption:
                    raise self._interruption
                iteration = self._cursor + len(self._unacknowledged)
                if iteration < min(self._stop, self._cursor + self._window):
                    await self._send(context, iteration)
                elif listener.done():
                    return
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            listener.cancel()
            record.streams -= 1
            job.queue.streams -= 1
            record.lost = not self._ended and self._cursor < self._stop
            job.ledger.touch(record)

    async def _send(self, context: Context, iteration: int) -> None:
        """Waits for a plan and sends this rank's slice. Sends nothing if the stream ends first."""
        pending = self._job.queue.get(self._spec, iteration)
        try:
            if not pending.done():
                pending.add_done_callback(lambda _: self._wake.set())
            while not (pending.done() or self._ended or self._interruption):
                self._wake.clear()
                await self._wake.wait()
        finally:
            pending.cancel()
        if pending.cancelled():
            return
        if not pending.exception() and self._job.queue.is_congested:
            del pending
            await asyncio.sleep(_CONGESTION_SECONDS)
        else:
            self._unacknowledged.append(pending.result().summary)
            encoded = pending.result().slice(self._rank)
            del pending  # or a rank that stops reading would pin every rank's slice
            with self._job.queue.sending(len(encoded)):
                await context.write(encoded)

    async def _listen(self, context: Context) -> None:
        try:
            while (serialized := await context.read()) is not grpc.aio.EOF:
                request = convert.parse(pb.StreamPlansRequest, serialized)
                if request.WhichOneof("kind") == "end":
                    self._ended = True
                    return
                if request.WhichOneof("kind") == "open":
                    raise InputError("a stream takes `open` only once; start another stream")
                self._acknowledge(request.acknowledged)
                self._wake.set()
        except Exception as error:
            self._interruption = error
        finally:
            self._wake.set()

    def _acknowledge(self, cursor: int) -> None:
        sent = self._cursor + len(self._unacknowledged)
        if cursor > sent:
            raise InputError(f"acknowledged {cursor}, but only iterations below {sent} were sent")
        while self._cursor < cursor:
            self._job.ledger.take(self._record, self._cursor, self._unacknowledged.popleft())
            self._cursor += 1
        self._job.queue.advance(self._spec, self._cursor, self._stop)
