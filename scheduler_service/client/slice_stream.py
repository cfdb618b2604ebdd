"""One StreamPlans call, read with a deadline."""

from __future__ import annotations

import queue
import threading

import grpc
from grpc import StatusCode

from scheduler_service.client.connection import CallFailed, Link
from scheduler_service.job import PlanSlice
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb


class SliceStream:
    """gRPC has deadlines only for whole calls, so a thread reads and `take` waits on a queue.

    The stream's window bounds that queue.
    """

    def __init__(self, link: Link, request: pb.OpenStream) -> None:
        self.link = link
        self._cursor = request.start
        self._outbox: queue.SimpleQueue[pb.StreamPlansRequest | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[pb.PlanSlice | CallFailed] = queue.SimpleQueue()
        self._outbox.put(pb.StreamPlansRequest(open=request))
        self._call = link.call("StreamPlans", iter(self._outbox.get, None), None)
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
        return convert.read_slice(message)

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
            self._inbox.put(CallFailed(StatusCode.UNAVAILABLE, "the stream ended early"))
        except grpc.RpcError as error:
            self._inbox.put(CallFailed.of(error))
        finally:
            self._outbox.put(None)  # frees the thread in which gRPC waits for requests
