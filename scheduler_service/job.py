"""A job: what it asks for, what each of its ranks is told, and what they report."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from scheduler_service.data import BatchSpec, DatasetRef, Samples
from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.data.sampling.stage import Stage
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Prefixes, Recompute, Topology


@dataclass(frozen=True)
class JobSpec:
    """With the data and the planner's version, this decides every plan of a job."""

    batch: BatchSpec
    topology: Topology
    cost: CostModel
    datasets: tuple[str, ...] = ()  # the service's names; none means its only dataset
    weights: tuple[float, ...] = ()  # one for each dataset; none means in proportion to samples
    revision: int = 0  # rises when a running job adopts another `cost`
    _: KW_ONLY
    stage: Stage | None = None  # None is a run's first; a loader sets it from the saved state
    share_prefixes: bool = False  # preference pairs compute their prompt once

    def __post_init__(self) -> None:
        object.__setattr__(self, "datasets", tuple(self.datasets))
        object.__setattr__(self, "weights", tuple(map(float, self.weights)))
        if not all(math.isfinite(weight) and weight > 0 for weight in self.weights):
            raise InputError(f"dataset weights must be finite and above 0, got {self.weights}")
        if self.datasets and self.weights and len(self.datasets) != len(self.weights):
            raise InputError(
                f"{len(self.weights)} weights for {len(self.datasets)} datasets; "
                "give one for each, or none"
            )
        if self.revision < 0:
            raise InputError(f"revision must be at least 0, got {self.revision}")


@dataclass(frozen=True)
class Member:
    """One process of a launch. Tensor and pipeline peers share a `rank`."""

    run_id: str
    rank: int  # in the DP × CP domain
    world_rank: int
    world_size: int
    host: str = ""
    run_name: str = ""  # the user's, which outlasts a launch; only shown


@dataclass(frozen=True)
class JobInfo:
    """What a rank needs before its first iteration."""

    datasets: tuple[DatasetRef, ...]
    cp_sizes: tuple[int, ...]  # the groups to build
    iterations: int | None  # None when the data repeats for ever
    longest_sample: int
    planner_version: int
    paired: bool = False  # each microbatch's samples are pairs: chosen, then rejected


@dataclass(frozen=True)
class MicrobatchTiming:
    """One rank's forward and backward over one microbatch."""

    round: int
    first_rank: int
    cp_size: int
    tokens: int  # of the whole pack, with padding
    squared_tokens: float  # the sum of its padded lengths' squares
    seconds: float  # without `wait_seconds`
    wait_seconds: float = 0.0  # blocked on other ranks
    window_squares: float = 0.0  # these two as in `planning.cost.microbatch_load`
    halo_tokens: float = 0.0
    recompute: Recompute | None = None
    patches: float = 0.0  # these two as `planning.images.busiest_member` gives them
    patch_squares: float = 0.0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> MicrobatchTiming:
        """The inverse of `dataclasses.asdict`."""
        recompute = fields["recompute"] and Recompute(**fields["recompute"])
        return cls(**{**fields, "recompute": recompute})


@dataclass(frozen=True)
class RunStatus:
    """What a trainer knows of its run after an iteration. scheduler.proto explains each field."""

    loss: float | None = None
    valid_loss: float | None = None
    tokens: int | None = None
    iterations: int | None = None
    seconds_left: float | None = None


@dataclass(frozen=True)
class Progress:
    """A rank has finished training `iteration`."""

    iteration: int
    step_seconds: float
    wait_seconds: float  # blocked on plans and rows
    microbatches: tuple[MicrobatchTiming, ...] = ()
    summary: PlanSummary | None = None  # sent only to a service that has not made the job's slices
    status: RunStatus | None = None


class Job(Protocol):
    """One rank's handle on a job, whether a service or this process makes the plans."""

    @property
    def info(self) -> JobInfo: ...

    def plans(self, start: int, stop: int | None = None) -> Generator[PlanSlice, None, None]:
        """This rank's slices from `start`, in order and without gaps.

        Ends at `stop` or with the data. One stream is open at a time, and it may start anywhere.
        """

    def report(self, progress: Progress) -> None:
        """Never blocks and never raises. Any thread may call it."""

    def revise(self, cost: CostModel, revision: int) -> None:
        """Streams opened from now on plan with `cost`."""

    def begin(self, stage: Stage | None) -> None:
        """Makes this another stage of the run, which changes `info`. No stream may be open."""

    def fitted_cost(self) -> CostModel | None:
        """The latest constants fitted to the job's reports, if any. Never blocks."""

    def close(self) -> None:
        """Idempotent. From another thread, it also ends a stream that is waiting."""


def first_difference(
    ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> tuple[str, Any, Any] | None:
    """The dotted name and both values of the first field on which two nested mappings differ."""
    for name in dict.fromkeys([*ours, *theirs]):
        left, right = ours.get(name), theirs.get(name)
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            if inner := first_difference(left, right):
                return f"{name}.{inner[0]}", inner[1], inner[2]
        elif left != right:
            return name, left, right
    return None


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
    tokens_by_recompute: tuple[tuple[str, int], ...] = ()  # by `Recompute.kind`, if it is planned
    datasets: tuple[DatasetUse, ...] = ()  # one for each of the job's; none from an old service
    shared_tokens: int = 0  # of `tokens`, those that are borrowed and so not computed
    images: int = 0  # each temporal step of a video counts as one
    patches: int = 0


@dataclass(frozen=True)
class Assignment:
    """One microbatch, as each member of its group sees it."""

    round: int
    first_rank: int
    cp_size: int
    samples: Samples
    predicted_seconds: float
    last_for_group: bool  # no member of the group has a later microbatch in this iteration
    recompute: Recompute | None = None  # None leaves it to the model's own setting
    prefixes: Prefixes | None = None  # what `samples` share


@dataclass(frozen=True)
class PlanSlice:
    """A rank's microbatches in round order. An idle rank has none.

    Attributes:
        idle_recompute: If recompute is planned, that of a zero-weight microbatch in each round.
            It is the most in the round, so it agrees with a round that must agree.
    """

    iteration: int
    digest: str  # of the whole plan and its samples, so every rank's must be equal
    rounds: int
    microbatches: tuple[Assignment, ...]
    summary: PlanSummary
    idle_recompute: tuple[Recompute, ...] = ()
