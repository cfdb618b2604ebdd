"""What one rank receives for one iteration."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_service.data import Samples


@dataclass(frozen=True)
class PlanSummary:
    """Totals over the whole iteration, the same in every rank's slice."""

    samples: int
    tokens: int
    padding_tokens: int
    predicted_seconds: float
    lower_bound_seconds: float
    tokens_by_cp_size: tuple[tuple[int, int], ...]  # (cp_size, real tokens), ascending
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    dropped_rows: int = 0
    split_rows: int = 0


@dataclass(frozen=True)
class Assignment:
    """One microbatch, as each member of its group sees it."""

    round: int
    first_rank: int
    cp_size: int
    samples: Samples
    predicted_seconds: float
    last_for_group: bool  # no member of the group has a later microbatch in this iteration


@dataclass(frozen=True)
class PlanSlice:
    """A rank's microbatches in round order. An idle rank has none."""

    iteration: int
    digest: str  # of the whole plan and its samples, so every rank's must be equal
    rounds: int
    microbatches: tuple[Assignment, ...]
    summary: PlanSummary
