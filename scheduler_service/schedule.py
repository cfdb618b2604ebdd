"""Joins data and planner: a job's plan for any iteration, as a pure function."""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from scheduler_service.data import Batch, Batches, Dataset, Samples
from scheduler_service.data.dataset import PairDataset
from scheduler_service.data.sampling.stage import Stage
from scheduler_service.errors import InputError
from scheduler_service.job import Assignment, JobInfo, JobSpec, PlanSlice, PlanSummary, Progress
from scheduler_service.job_images import JobImages
from scheduler_service.planning import (
    PLANNER_VERSION,
    CostModel,
    Plan,
    Prefixes,
    Recompute,
    plan_batch,
)
from scheduler_service.planning.planner import refuse_images
from scheduler_service.planning.recompute import RECOMPUTE_KINDS
from scheduler_service.prefix_finding import PairPrefixes


class IterationPlan:
    """One iteration's batch and plan, ready to be cut into slices."""

    def __init__(self, iteration: int, batch: Batch, plan: Plan, ranks: int) -> None:
        self.iteration = iteration
        self.plan = plan
        self.samples = samples = batch.samples

        digest = hashlib.blake2b(f"{iteration} {plan.digest}".encode(), digest_size=16)
        for column in (samples.datasets, samples.rows, samples.starts, samples.lengths):
            digest.update(np.asarray(column, "<i8").tobytes())
        self.digest = digest.hexdigest()

        last_round = np.full(ranks, -1)
        for mb in plan.microbatches:
            last_round[mb.first_rank : mb.first_rank + mb.cp_size] = mb.round
        tokens: Counter[int] = Counter()
        recomputed: Counter[str] = Counter()
        self._by_rank: list[list[Assignment]] = [[] for _ in range(ranks)]
        for mb in plan.microbatches:
            members = slice(mb.first_rank, mb.first_rank + mb.cp_size)
            assignment = Assignment(
                round=mb.round,
                first_rank=mb.first_rank,
                cp_size=mb.cp_size,
                samples=samples.take(np.asarray(mb.samples, np.int64)),
                predicted_seconds=mb.predicted_seconds,
                last_for_group=bool(last_round[members].max() == mb.round),
                recompute=mb.recompute,
                prefixes=mb.prefixes,
            )
            real_tokens = int(assignment.samples.lengths.sum())
            tokens[mb.cp_size] += real_tokens
            if mb.recompute is not None:
                recomputed[mb.recompute.kind(plan.model_layers)] += real_tokens
            for assignments in self._by_rank[members]:
                assignments.append(assignment)

        self.summary = PlanSummary(
            samples=len(samples),
            tokens=tokens.total(),
            padding_tokens=plan.padding_tokens,
            predicted_seconds=plan.predicted_seconds,
            lower_bound_seconds=plan.lower_bound_seconds,
            tokens_by_cp_size=tuple(sorted(tokens.items())),
            truncated_tokens=batch.truncated_tokens,
            dropped_tokens=batch.dropped_tokens,
            dropped_rows=batch.dropped_rows,
            split_rows=batch.split_rows,
            tokens_by_recompute=tuple(
                (kind, recomputed[kind]) for kind in RECOMPUTE_KINDS if kind in recomputed
            ),
            datasets=batch.datasets,
            shared_tokens=plan.shared_tokens,
            images=plan.images,
            patches=plan.patches,
        )
        self.idle_recompute = _idle_recompute(plan)

    def slice(self, rank: int) -> PlanSlice:
        microbatches = tuple(self._by_rank[rank])
        head = self.iteration, self.digest, self.plan.rounds
        return PlanSlice(*head, microbatches, self.summary, self.idle_recompute)


def _idle_recompute(plan: Plan) -> tuple[Recompute, ...]:
    """The most of each round. A round with no microbatch gets the least of the plan."""
    chosen = [(mb.round, mb.recompute) for mb in plan.microbatches if mb.recompute is not None]
    if not chosen:
        return ()
    by_round = [min(recompute for _, recompute in chosen)] * plan.rounds
    for number, recompute in chosen:
        by_round[number] = max(by_round[number], recompute)
    return tuple(by_round)


def slice_in_memory(
    plan: Plan, samples: Samples | ArrayLike, ranks: int, rank: int, iteration: int = 0
) -> PlanSlice:
    """A rank's slice of a plan for a batch that the caller holds. Of lengths, the nth is row n."""
    if not isinstance(samples, Samples):
        lengths = np.asarray(samples, np.int64)
        zeros = np.zeros_like(lengths)
        samples = Samples(zeros, np.arange(len(lengths)), zeros, lengths)
    return IterationPlan(iteration, Batch(samples, 0, 0, 0, 0), plan, ranks).slice(rank)


class Schedule:
    """Every plan of one job. Safe to share between threads."""

    def __init__(
        self, datasets: Sequence[Dataset], spec: JobSpec, *, cache_dir: Path | None = None
    ) -> None:
        """Refuses now a sample that would not fit, however late its turn would come."""
        if spec.weights and len(spec.weights) != len(datasets):
            raise InputError(f"{len(spec.weights)} weights for {len(datasets)} datasets")
        self.spec, self._datasets, self._cache_dir = spec, datasets, cache_dir
        self.batches = Batches(
            datasets, spec.weights, spec.batch, stage=spec.stage, cache_dir=cache_dir
        )

        longest, where = self.batches.longest()
        topology = spec.topology
        if longest > topology.max_sample_length:
            raise InputError(
                f"the sample at {where} has {longest} tokens, and the largest group holds "
                f"{topology.max_sample_length} ({topology.cp_sizes[-1]} ranks × "
                f"{topology.max_tokens_per_rank} tokens). Raise --max-seqlen-per-dp-cp-rank, use "
                f"a larger group, or give --seq-length {topology.max_sample_length} with "
                "--overlong truncate, split or drop"
            )
        self._check_pairs_fit()
        self.images = JobImages.of(datasets, self.batches)
        if self.images:
            refuse_images(topology, spec.share_prefixes)
            self.images.check_room(topology)
        if spec.share_prefixes and not self.batches.paired:
            raise InputError(
                "--share-prefixes shares the prompts of preference pairs, and this data holds "
                "none; drop it, or plan samples in memory with RolloutLoader"
            )
        pairs = [dataset for dataset in datasets if isinstance(dataset, PairDataset)]
        self._pair_prefixes = PairPrefixes(pairs) if spec.share_prefixes else None
        self.info = JobInfo(
            datasets=tuple(dataset.ref for dataset in datasets),
            cp_sizes=topology.cp_sizes,
            iterations=self.batches.iterations,
            longest_sample=longest,
            planner_version=PLANNER_VERSION,
            paired=self.batches.paired,
        )

    def _check_pairs_fit(self) -> None:
        topology = self.spec.topology
        room = {size: topology.capacity(size) for size in topology.cp_sizes}
        surely_fits = max(room[size] - 2 * (topology.sample_unit(size) - 1) for size in room)
        for lengths, where in self.batches.pairs_above(surely_fits):
            chosen, rejected = pair = lengths.tolist()
            if all(topology.pack_length(pair, size) > room[size] for size in room):
                size = max(room, key=room.__getitem__)
                unit = topology.sample_unit(size)
                raise InputError(
                    f"the pair at {where} has {chosen} + {rejected} tokens, which share a "
                    f"microbatch and pad to {topology.pack_length(pair, size)}, and the largest "
                    f"group holds {room[size]}. Raise --max-seqlen-per-dp-cp-rank, use a larger "
                    f"group, or give --seq-length {room[size] // (2 * unit) * unit} with "
                    "--overlong truncate or drop"
                )

    def plan(self, iteration: int) -> IterationPlan:
        batch = self.batches.batch(iteration)
        topology, cost = self.spec.topology, self.spec.cost
        images = self.images.of_samples(batch.samples) if self.images else None
        lengths, prefixes = batch.samples.lengths, self.prefixes(batch)
        plan = plan_batch(lengths, topology, cost, batch.ties, prefixes=prefixes, patches=images)
        return IterationPlan(iteration, batch, plan, topology.ranks)

    def prefixes(self, batch: Batch) -> Prefixes | None:
        """The shape of the batch's prefix tree, if the job shares prefixes."""
        return self._pair_prefixes.of(batch.samples) if self._pair_prefixes else None

    def revised(self, cost: CostModel, revision: int) -> Schedule:
        """The same batches under other cost constants."""
        schedule = copy.copy(self)
        schedule.spec = replace(self.spec, cost=cost, revision=revision)
        return schedule

    def at_stage(self, stage: Stage | None) -> Schedule:
        return Schedule(self._datasets, replace(self.spec, stage=stage), cache_dir=self._cache_dir)


class LocalJob:
    """Implements `Job`."""

    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._schedule = schedule
        self._rank = rank

    @property
    def info(self) -> JobInfo:
        return self._schedule.info

    def plans(self, start: int, stop: int | None = None) -> Generator[PlanSlice, None, None]:
        schedule = self._schedule
        ends = [end for end in (stop, self.info.iterations) if end is not None]
        for iteration in range(start, min(ends)) if ends else itertools.count(start):
            yield schedule.plan(iteration).slice(self._rank)

    def report(self, progress: Progress) -> None:
        """There is nobody to tell."""

    def revise(self, cost: CostModel, revision: int) -> None:
        self._schedule = self._schedule.revised(cost, revision)

    def begin(self, stage: Stage | None) -> None:
        self._schedule = self._schedule.at_stage(stage)

    def fitted_cost(self) -> CostModel | None:
        return None

    def close(self) -> None:
        """Nothing is held open."""
