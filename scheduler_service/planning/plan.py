"""What the planner returns."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from scheduler_service.planning.prefixes import Prefixes
from scheduler_service.planning.recompute import Recompute

PLANNER_VERSION = 4
"""Raised whenever the plan for any input changes, so that ranks can tell planners apart."""


@dataclass(frozen=True)
class Microbatch:
    """One pack of samples, sharded over `cp_size` consecutive ranks from `first_rank`.

    Attributes:
        samples: Indices into the batch's lengths, never empty.
        predicted_seconds: For the whole model, so in a pipeline it covers all stages.
        recompute: What it runs again in backward. None leaves that to the model's own setting.
        prefixes: What its samples share, if anything. The order indexes `samples`, and each shared
            length is a multiple of what a sample pads to.
        tower_seconds: The vision tower's part of `predicted_seconds`.
    """

    round: int
    first_rank: int
    cp_size: int
    samples: tuple[int, ...]
    predicted_seconds: float
    recompute: Recompute | None = None
    prefixes: Prefixes | None = None
    tower_seconds: float = 0.0


@dataclass(frozen=True)
class Plan:
    """One iteration's work.

    Attributes:
        microbatches: Sorted by round, then by first rank.
        rounds: How many rounds there are, those in which every rank is idle included.
        predicted_seconds: Simulated step time under the cost model.
        lower_bound_seconds: No valid plan is faster than this under the same model.
        padding_tokens: Tokens that are computed but belong to no sample.
        model_layers: The model's decoder layers if recompute is planned, and otherwise 0.
        shared_tokens: Tokens that are not computed, because their sample borrows them from another.
        images, patches: What the vision tower encodes. Each temporal step of a video is an image.
    """

    microbatches: tuple[Microbatch, ...]
    rounds: int
    predicted_seconds: float
    lower_bound_seconds: float
    padding_tokens: int
    _: KW_ONLY
    model_layers: int = 0
    shared_tokens: int = 0
    images: int = 0
    patches: int = 0

    @cached_property
    def digest(self) -> str:
        """Equal for plans that ranks would run in the same way. Ignores predictions."""
        numbers = [self.rounds]
        for mb in self.microbatches:
            numbers += (mb.round, mb.first_rank, mb.cp_size, len(mb.samples), *mb.samples)
            # Each optional part starts with a negative tag, which no round can be mistaken for.
            if mb.recompute is not None:
                numbers += (-1, mb.recompute.layers, mb.recompute.attention)
            if mb.prefixes is not None:
                numbers += (-2, *mb.prefixes.order, *mb.prefixes.shared)
        return hashlib.sha256(np.array(numbers, dtype="<i8").tobytes()).hexdigest()[:32]


def plan_from_json(fields: Mapping[str, Any]) -> Plan:
    """The inverse of `dataclasses.asdict`, also after JSON has turned tuples into lists."""

    def microbatch(mb: dict[str, Any]) -> Microbatch:
        recompute = mb["recompute"] and Recompute(**mb["recompute"])
        mb = mb | {"samples": tuple(mb["samples"]), "recompute": recompute}
        mb["prefixes"] = mb["prefixes"] and Prefixes(**mb["prefixes"])
        return Microbatch(**mb)

    return Plan(**{**fields, "microbatches": tuple(map(microbatch, fields["microbatches"]))})
