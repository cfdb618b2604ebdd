"""What the planner returns."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

PLANNER_VERSION = 4
"""Raised whenever the plan for any input changes, so that ranks can tell planners apart."""


@dataclass(frozen=True)
class Microbatch:
    """One pack of samples, sharded over `cp_size` consecutive ranks from `first_rank`.

    `samples` index the batch's lengths and are never empty. `predicted_seconds` is for the whole
    model, so in a pipeline it covers all stages.
    """

    round: int
    first_rank: int
    cp_size: int
    samples: tuple[int, ...]
    predicted_seconds: float


@dataclass(frozen=True)
class Plan:
    """One iteration's work.

    Attributes:
        microbatches: Sorted by round, then by first rank.
        rounds: How many rounds there are, those in which every rank is idle included.
        predicted_seconds: Simulated step time under the cost model.
        lower_bound_seconds: No valid plan is faster than this under the same model.
        padding_tokens: Tokens that are computed but belong to no sample.
    """

    microbatches: tuple[Microbatch, ...]
    rounds: int
    predicted_seconds: float
    lower_bound_seconds: float
    padding_tokens: int

    @cached_property
    def digest(self) -> str:
        """Equal for plans that put the same samples in the same places. Ignores predictions."""
        numbers = [self.rounds]
        for mb in self.microbatches:
            numbers += (mb.round, mb.first_rank, mb.cp_size, len(mb.samples), *mb.samples)
        return hashlib.sha256(np.array(numbers, dtype="<i8").tobytes()).hexdigest()[:32]
