"""How a call fails."""

from __future__ import annotations

import logging

from grpc import StatusCode

from scheduler_service.errors import DyncpError, InputError
from scheduler_service.planning import PLANNER_VERSION
from scheduler_service.text import plain
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_log = logging.getLogger(__name__)
_MAX_CHARACTERS = 1500  # gRPC replaces a status above 8 KB with an error of its own


class Refusal(DyncpError):
    """Ends a call with a status. The proto lists what each code tells a client to do."""

    def __init__(self, code: StatusCode, message: str) -> None:
        self.code = code
        self.message = plain(message[:_MAX_CHARACTERS])[:_MAX_CHARACTERS]
        super().__init__(self.message)

    def __reduce__(self) -> tuple[type[Refusal], tuple[StatusCode, str]]:
        return Refusal, (self.code, self.message)

    def copy(self) -> Refusal:
        """A new instance for each call. One that is raised many times keeps every traceback."""
        return Refusal(self.code, self.message)


def check_planner(request: pb.OpenStream | pb.PlanLengthsRequest) -> None:
    if request.HasField("planner_version") and request.planner_version != PLANNER_VERSION:
        raise Refusal(
            StatusCode.FAILED_PRECONDITION,
            f"the service has planner version {PLANNER_VERSION} and the job has version "
            f"{request.planner_version}, so their plans would differ; serve with the job's "
            "release of dyncp, or restart the job with the service's",
        )


def as_refusal(error: Exception, task: str) -> Refusal:
    """Turns an error of `task` into a gRPC status, and logs the traceback if it is unexpected."""
    if isinstance(error, Refusal):
        return error.copy()
    if isinstance(error, InputError):
        return Refusal(StatusCode.INVALID_ARGUMENT, str(error))
    _log.error("%s failed", task, exc_info=error)
    return Refusal(
        StatusCode.ABORTED, f"{task} failed with {error!r}; the service's log has the traceback"
    )
