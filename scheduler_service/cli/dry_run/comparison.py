"""Plans the same batches with dynamic CP and with the best fixed CP size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_service.costs.derivation import cost_of, reduction_seconds
from scheduler_service.costs.fitting import (
    advice,
    fitting_setups,
    is_largest_budget,
    with_patch_budget,
    with_recompute_choices,
)
from scheduler_service.costs.settings import Settings
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.job_images import JobImages
from scheduler_service.planning import (
    CostModel,
    Microbatch,
    Plan,
    Prefixes,
    Recompute,
    Topology,
    microbatch_seconds,
    plan_batch,
)
from scheduler_service.planning.group_sizes import divisors
from scheduler_service.planning.images import Images
from scheduler_service.planning.planner import batch_bound_seconds

Lengths = NDArray[np.int64]


@dataclass(frozen=True)
class Workload:
    """The lengths of each batch.

    Attributes:
        longest: The longest sample, or pair, of the whole job. A job cannot change its fixed size
            or its budget for a later batch.
        ties: Of each batch, where some samples must share a microbatch.
        prefixes: Of each batch, if the job shares them.
        images, job: Those of each batch and of the whole job, if it has any.
    """

    batches: Sequence[Lengths]
    longest: tuple[int, ...]
    ties: Sequence[Lengths | None] = ()
    prefixes: Sequence[Prefixes | None] = ()
    images: Sequence[Images] = ()
    job: JobImages | None = None

    def __iter__(self) -> Iterator[tuple[Lengths, dict[str, Any]]]:
        """Each batch's lengths, and its further keywords for `plan_batch`."""
        columns = {"ties": self.ties, "prefixes": self.prefixes, "patches": self.images}
        for number, lengths in enumerate(self.batches):
            yield lengths, {name: column[number] for name, column in columns.items() if column}

    def fits(self, topology: Topology) -> bool:
        if self.job and not self.job.fit(topology):
            return False
        sizes = topology.cp_sizes
        return any(topology.pack_length(self.longest, n) <= topology.capacity(n) for n in sizes)


@dataclass(frozen=True)
class Candidate:
    """One way to run the job, and once planned, a plan for each batch.

    Attributes:
        setup: None where the costs come from a file and no model is named.
    """

    topology: Topology
    cost: CostModel
    setup: Setup | None = None
    plans: tuple[Plan, ...] = ()

    def on(self, topology: Topology) -> Candidate:
        """With other CP sizes. Their rings take other memory, and so change the budgets."""
        if self.setup is None:
            return Candidate(topology, self.cost)
        is_auto = is_largest_budget(self.setup)
        setup = with_recompute_choices(replace(self.setup, topology=topology), is_auto=is_auto)
        return Candidate(setup.topology, self.cost, setup)

    @property
    def step_seconds(self) -> float:
        return math.fsum(plan.predicted_seconds for plan in self.plans) / len(self.plans)

    @property
    def reduction_seconds(self) -> float:
        return reduction_seconds(self.setup) if self.setup else 0.0

    def exposed_seconds(self, mb: Microbatch, batch: Lengths) -> float:
        """The part of a microbatch's time spent on transfers that arithmetic cannot hide."""
        if mb.cp_size == 1 and not self.cost.weight_traffic:
            return 0.0
        return max(mb.predicted_seconds - self._arithmetic_seconds(mb, batch), 0.0)

    def recompute_seconds(self, mb: Microbatch, batch: Lengths) -> float:
        """The part spent on its planned recompute. It shares no time with `exposed_seconds`."""
        if mb.recompute is None or not mb.recompute.layers:
            return 0.0
        without = replace(mb, recompute=Recompute(0))
        return self._arithmetic_seconds(mb, batch) - self._arithmetic_seconds(without, batch)

    def _arithmetic_seconds(self, mb: Microbatch, batch: Lengths) -> float:
        instant = replace(self.cost.without_transfers(), weight_traffic=0)
        lengths = batch[list(mb.samples)].tolist()
        given = lengths, mb.first_rank, mb.cp_size, self.topology, instant
        decoder = microbatch_seconds(*given, recompute=mb.recompute, prefixes=mb.prefixes)
        return decoder + mb.tower_seconds


@dataclass(frozen=True)
class CpComparison:
    """If `dynamic` has planned recompute, `full_recompute` is the same job under that policy."""

    batches: Sequence[Lengths]
    dynamic: Candidate
    fixed: Candidate
    full_recompute: Candidate | None = None

    @property
    def recompute_speedup(self) -> float | None:
        if self.full_recompute is None:
            return None
        planned = self.dynamic.step_seconds
        return self.full_recompute.step_seconds / planned if planned else 1.0

    @property
    def speedup(self) -> float:
        """Where the two shard differently, the slower reduction's excess counts too."""
        excess = self.fixed.reduction_seconds - self.dynamic.reduction_seconds
        dynamic = self.dynamic.step_seconds + max(-excess, 0)
        return (self.fixed.step_seconds + max(excess, 0)) / dynamic if dynamic else 1.0

    def by_name(self) -> dict[str, Candidate]:
        return {
            f"fixed CP {self.fixed.topology.cp_sizes[0]}": self.fixed,
            "dynamic CP": self.dynamic,
        }

    def typical_iteration(self) -> int:
        """The one whose own speedup is nearest the whole's."""
        gaps = [
            abs(fixed.predicted_seconds - self.speedup * dynamic.predicted_seconds)
            for fixed, dynamic in zip(self.fixed.plans, self.dynamic.plans, strict=True)
        ]
        return gaps.index(min(gaps))


def compare(work: Workload, dynamic: Candidate, fixed_size: int | None = None) -> CpComparison:
    """The fixed size is `fixed_size`, or else the fastest that holds the longest sample."""
    topologies = _fixed_topologies(dynamic.topology, fixed_size)
    fixed = [dynamic.on(topology) for topology in topologies if work.fits(topology)]
    return _fastest_of_each(work, [dynamic], fixed)


def compare_at_best(work: Workload, setup: Setup, fixed_size: int | None) -> CpComparison:
    """As `compare`, with each side at the fastest sharding, recompute and budget that fit."""
    given, longest = setup.topology, sum(work.longest)

    def fitting(topologies: Iterable[Topology]) -> Iterator[Setup]:
        for topology in topologies:
            found = fitting_setups(replace(setup, topology=topology), longest, keep=True)
            yield from (each for each in map(with_patch_budget, found) if work.fits(each.topology))

    def priced(setups: Iterable[Setup]) -> list[Candidate]:
        setups = map(with_recompute_choices, setups)
        return [Candidate(each.topology, cost_of(each), each) for each in setups]

    # Each CP size has a communicator, so a setting that just fails to fit may do with fewer sizes.
    dynamic: dict[Settings, Setup] = {}
    for each in fitting([given, *(replace(given, min_cp_size=n) for n in given.cp_sizes[1:])]):
        dynamic.setdefault(each.settings, each)
    if not dynamic:
        raise InputError(f"this job does not fit in memory; {advice(setup, longest)}")
    fixed = fitting(_fixed_topologies(given, fixed_size))
    return _fastest_of_each(work, priced(dynamic.values()), priced(fixed))


def _fixed_topologies(dynamic: Topology, size: int | None) -> Iterator[Topology]:
    for each in [size] if size else divisors(dynamic.ranks):
        if dynamic.capacity(each):
            yield replace(dynamic, min_cp_size=each, max_cp_size=each, allowed_cp_sizes=None)


def _fastest_of_each(
    work: Workload, dynamic: list[Candidate], fixed: list[Candidate]
) -> CpComparison:
    if not fixed:
        raise InputError(f"no fixed CP size holds {sum(work.longest):,} tokens; use a larger group")
    best, full = _fastest(work, dynamic), None
    if best.topology.recompute_choices:  # its budget and its rates are those of full recompute
        one_budget = best.topology.with_budget(best.topology.max_tokens_per_rank)
        full = _fastest(work, [Candidate(one_budget, best.cost)])
    return CpComparison(work.batches, best, _fastest(work, fixed), full)


def _fastest(work: Workload, candidates: Sequence[Candidate]) -> Candidate:
    """Of equals, the first. Planning a candidate stops once its bounds show that it has lost."""
    best, to_beat = candidates[0], math.inf
    for candidate in candidates:
        topology, cost, plans = candidate.topology, candidate.cost, []
        bounds = [batch_bound_seconds(lengths, topology, cost, **more) for lengths, more in work]
        slack = (to_beat - candidate.reduction_seconds) * len(bounds) - sum(bounds)
        for (lengths, more), bound in zip(work, bounds, strict=True):
            if slack > 0:
                plans.append(plan_batch(lengths, topology, cost, **more))
                slack -= plans[-1].predicted_seconds - bound
        if slack > 0:
            best = replace(candidate, plans=tuple(plans))
            to_beat = (best.step_seconds + best.reduction_seconds) * (1 - 1e-9)
    return best
