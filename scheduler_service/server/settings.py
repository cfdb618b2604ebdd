"""What an operator can tune."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_service.wire.limits import MAX_LOOKAHEAD, check_limit


@dataclass(frozen=True)
class Settings:
    """The flags of `dyncp serve` describe each field."""

    lookahead: int = 16
    max_jobs: int = 256
    stall_seconds: float = 30.0
    evict_seconds: float = 600.0
    drain_seconds: float = 0.0

    def __post_init__(self) -> None:
        check_limit("--lookahead", self.lookahead, MAX_LOOKAHEAD)
