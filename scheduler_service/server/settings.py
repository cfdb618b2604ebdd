"""What an operator can tune."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_service.errors import InputError
from scheduler_service.wire.limits import MAX_LOOKAHEAD, check_limit

_MOST_WORK = 10**6


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `dyncp serve` describe each field."""

    lookahead: int = 16
    max_jobs: int = 256
    stall_seconds: float = 30.0
    evict_seconds: float = 600.0
    drain_seconds: float = 0.0
    work_seconds: float = 300.0
    work_gib: float = 4.0

    def __post_init__(self) -> None:
        check_limit("--lookahead", self.lookahead, MAX_LOOKAHEAD)
        for flag, value in (("--work-seconds", self.work_seconds), ("--work-gib", self.work_gib)):
            if not 0 < value <= _MOST_WORK:
                raise InputError(f"{flag} is {value:g}; give more than 0 and at most 1,000,000")

    @property
    def work_bytes(self) -> float:
        return self.work_gib * 2**30
