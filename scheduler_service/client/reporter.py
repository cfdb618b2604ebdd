"""Sends a rank's progress without ever making the rank wait."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections import deque

from grpc import StatusCode

from scheduler_service.client.connection import CallFailed, Connection
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.job import Progress
from scheduler_service.planning import CostModel
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_REPORTS, MAX_TIMINGS
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_log = logging.getLogger(__name__)
GOODBYE_SECONDS = 3.0  # only a frozen or swamped service takes this long
_CALL_SECONDS = 10.0
_RETRY_SECONDS = 0.5
_JOB_CALLS_PER_SECOND = 1000  # over all ranks; a larger or faster job sends reports in batches
_NOT_RECEIVED = (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND, StatusCode.CANCELLED)


class Reporter:
    """Follows the plan stream's replica. Through an outage, it keeps the newest reports.

    A job that holds its own batches has no stream. It gives its `spec`, which makes it known to
    whichever replica answers. It also sets `revision` when it adopts other cost constants, so that
    the stats can tell that it is calibrated. The constants themselves go with each batch to plan.
    """

    def __init__(
        self, connection: Connection, member: pb.Member, spec: pb.JobSpec | None = None
    ) -> None:
        self._connection, self._member, self._spec = connection, member, spec
        self.proposed_cost: CostModel | None = None
        self.revision = 0
        self._waiting: deque[Progress] = deque(maxlen=MAX_REPORTS)
        self._unsent: deque[pb.Progress] = deque(maxlen=MAX_REPORTS)
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._warned = False
        self._thread = threading.Thread(target=self._run, name="dyncp-reports", daemon=True)
        self._thread.start()

    def report(self, progress: Progress) -> None:
        self._waiting.append(progress)
        self._wake.set()

    def close(self) -> None:
        """Sends what is left, and says that the rank has gone."""
        self._closing.set()
        self._wake.set()
        self._thread.join(GOODBYE_SECONDS)

    def _run(self) -> None:
        with contextlib.suppress(CallFailed, ServiceError):
            closing = False
            while not closing:
                self._wake.wait(_RETRY_SECONDS if self._unsent else None)
                self._wake.clear()
                closing = self._closing.is_set()
                self._encode()
                self._send()
                self._closing.wait(self._member.world_size / _JOB_CALLS_PER_SECOND)
            request = pb.CloseJobRequest(member=self._member)
            self._connection.channel().call("CloseJob", request, _CALL_SECONDS)

    def _encode(self) -> None:
        while self._waiting:
            try:
                message = convert.write(pb.Progress, self._waiting.popleft())
                if self._spec is None:  # the service made the plan, so it has the summary
                    message.ClearField("summary")
                if len(message.microbatches) > MAX_TIMINGS:
                    message.ClearField("microbatches")
                    self._warn(f"a step has more than {MAX_TIMINGS:,} timings")
                convert.read_progress(message)  # or one bad report would sink those beside it
                self._unsent.append(message)
            except InputError as error:
                self._warn(str(error))

    def _send(self) -> None:
        while self._unsent:
            totals = itertools.accumulate(len(each.microbatches) for each in self._unsent)
            count = sum(total <= MAX_TIMINGS for total in totals)
            reports = itertools.islice(self._unsent, count)
            if self._spec is not None:
                self._spec.revision = self.revision
            request = pb.ReportProgressRequest(
                member=self._member, progress=reports, spec=self._spec
            )
            channel = self._connection.channel()
            try:
                answer = channel.call("ReportProgress", request, _CALL_SECONDS)
                proposed = answer.HasField("proposed_cost")
                self.proposed_cost = (
                    convert.read(CostModel, answer.proposed_cost) if proposed else None
                )
            except CallFailed as failure:
                if self._spec is not None and failure.code == StatusCode.NOT_FOUND:
                    self._warn("the service is too old to show this job; upgrade it")
                elif failure.code in _NOT_RECEIVED:
                    if self._spec is not None:
                        self._connection.move_on(channel)
                    return
                else:
                    self._warn(failure.details)
            for _ in range(count):
                self._unsent.popleft()

    def _warn(self, cause: str) -> None:
        if not self._warned:
            _log.warning("a progress report was left out of the service's stats: %s", cause)
        self._warned = True
