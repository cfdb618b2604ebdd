"""What workers do: everything that takes time or memory, from bytes or a spec to bytes."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from scheduler_service.calibration import Calibrator, CostFit
from scheduler_service.data import Dataset
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.planning import PLANNER_VERSION, CostModel, Prefixes, Topology, plan_batch
from scheduler_service.planning.demand import planning_demand
from scheduler_service.planning.images import Images
from scheduler_service.schedule import IterationPlan, Schedule
from scheduler_service.server.faults import Refusal, check_planner
from scheduler_service.server.settings import ServerSettings
from scheduler_service.wire import convert, limits
from scheduler_service.wire.limits import check_limit
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_DATA_CHECK_SECONDS = 1.0
_SAMPLED_ROWS = 4096  # of each dataset, to foresee the size of a job's plans


@dataclass(frozen=True)
class ServedDataset:
    fingerprint: str
    rows: int
    skipped_rows: int


@dataclass(frozen=True)
class Calibration:
    """The attributes of a job's `Calibrator`."""

    fit: CostFit | None = None
    proposal: CostModel | None = None
    slow_ranks: dict[int, float] = field(default_factory=dict)


class EncodedPlan:
    """An iteration's slices, ready to send.

    Protobuf parses concatenated messages as one merged message. So each microbatch is encoded once
    for all ranks of its group, and the event loop only has to concatenate bytes.
    """

    def __init__(self, plan: IterationPlan, ranks: int) -> None:
        self.summary = plan.summary
        head = pb.PlanSlice(
            iteration=plan.iteration,
            digest=plan.digest,
            rounds=plan.plan.rounds,
            summary=convert.write(pb.PlanSummary, plan.summary),
            idle_recompute=[convert.write(pb.Recompute, each) for each in plan.idle_recompute],
        )
        self._parts = [head.SerializeToString()]
        numbers: dict[tuple[int, int], int] = {}
        order, bounds = [], [0]
        for rank in range(ranks):
            order.append(0)
            for assignment in plan.slice(rank).microbatches:
                key = assignment.round, assignment.first_rank
                if key not in numbers:
                    numbers[key] = len(self._parts)
                    message = pb.PlanSlice(microbatches=[convert.write(pb.Assignment, assignment)])
                    self._parts.append(message.SerializeToString())
                order.append(numbers[key])
            bounds.append(len(order))
        self._order, self._bounds = np.array(order, np.uint32), np.array(bounds, np.uint32)
        self.size_bytes = sum(48 + len(part) for part in self._parts) + 4 * (len(order) + ranks)

    def slice(self, rank: int) -> bytes:
        """A serialized PlanSlice."""
        numbers = self._order[self._bounds[rank] : self._bounds[rank + 1]].tolist()
        return b"".join([self._parts[number] for number in numbers])


class Tasks:
    """The methods that workers run. A job's worker also caches its schedule or calibrator here."""

    def __init__(
        self,
        datasets: Mapping[str, Dataset],
        settings: ServerSettings,
        cache_dir: Path | None = None,
    ) -> None:
        self._datasets, self._settings, self._cache_dir = dict(datasets), settings, cache_dir
        # Sampling also loads the lengths before any fork, so that all workers share them.
        self._sampled = {
            name: each.lengths[:: -(-len(each) // _SAMPLED_ROWS)].astype(np.int64)
            for name, each in datasets.items()
        }
        self._images_per_row = {
            name: int(index.pieces.sum(dtype=np.int64)) / len(each)
            for name, each in datasets.items()
            if (index := each.visual_index)
        }
        self._schedule: Schedule | None = None
        self._calibrator: Calibrator | None = None
        self._data_checked = -_DATA_CHECK_SECONDS

    def describe_datasets(self) -> dict[str, ServedDataset]:
        return {
            name: ServedDataset(each.ref.fingerprint, len(each), each.skipped_rows)
            for name, each in self._datasets.items()
        }

    def open_job(self, spec: JobSpec) -> bytes:
        """A serialized JobInfo. May index every row."""
        answer = convert.write(pb.JobInfo, self._schedule_of(spec).info).SerializeToString()
        check_limit("the size of the job's file lists", len(answer), limits.MAX_INFO_BYTES)
        return answer

    def plan(self, spec: JobSpec, iteration: int) -> EncodedPlan:
        return EncodedPlan(self._schedule_of(spec).plan(iteration), spec.topology.ranks)

    def plan_lengths(self, serialized: bytes) -> bytes:
        """From a PlanLengthsRequest to a Plan."""
        request = convert.parse(pb.PlanLengthsRequest, serialized, limits.MAX_REQUEST_BYTES)
        check_planner(request)
        convert.refuse_unknown_fields(request)
        check_limit("the number of samples", len(request.lengths), limits.MAX_BATCH_SAMPLES)
        topology, cost = convert.read_topology(request.topology), convert.read_cost(request)
        lengths = np.fromiter(request.lengths, np.uint64)
        shares = request.HasField("prefixes")
        images = None
        if request.HasField("images"):
            columns = request.images.counts, request.images.patches
            images = Images(*(np.fromiter(column, np.int64) for column in columns))
        if len(lengths):
            self._check_demand(lengths, len(lengths), topology, shares, len(request.images.patches))
        prefixes = convert.read(Prefixes, request.prefixes) if shares else None
        ties = np.fromiter(request.ties, np.int64) if request.ties else None
        plan = plan_batch(lengths, topology, cost, ties, prefixes=prefixes, patches=images)
        answer = convert.write(pb.Plan, plan)
        answer.tied, answer.planner_version = ties is not None, PLANNER_VERSION
        return answer.SerializeToString()

    def calibrate(
        self, spec: JobSpec, world_size: int, requests: Sequence[tuple[int, bytes]]
    ) -> Calibration:
        """Learns from (rank, serialized ReportProgressRequest) pairs."""
        calibrator = self._calibrator or Calibrator(spec.topology, spec.cost, world_size)
        self._calibrator = calibrator
        for rank, serialized in requests:
            request = pb.ReportProgressRequest.FromString(serialized)
            for progress in map(convert.read_progress, request.progress):
                reports = calibrator.collect(request.member.world_rank, rank, progress)
                if reports and any(report.timings for report in reports):
                    calibrator.learn(reports)
        return Calibration(calibrator.fit, calibrator.proposal, calibrator.slow_ranks)

    def _schedule_of(self, spec: JobSpec) -> Schedule:
        """The specs that one worker sees differ only in cost and revision."""
        if time.monotonic() - self._data_checked >= _DATA_CHECK_SECONDS:
            self._check_unchanged(spec.datasets)
            self._data_checked = time.monotonic()
        if self._schedule is None:
            self._check_batches(spec)
            datasets = [self._datasets[name] for name in spec.datasets]
            self._schedule = Schedule(datasets, spec, cache_dir=self._cache_dir)
        return self._schedule.revised(spec.cost, spec.revision)

    def _check_unchanged(self, names: Sequence[str]) -> None:
        for name in dict.fromkeys(names):
            try:
                self._datasets[name].check_unchanged()
            except InputError as error:
                raise Refusal(
                    StatusCode.FAILED_PRECONDITION,
                    f"{error} (a service reads dataset {name} anew only when it restarts)",
                ) from None

    def _check_batches(self, spec: JobSpec) -> None:
        for name in dict.fromkeys(spec.datasets):
            lengths = self._sampled[name].clip(max=spec.batch.seq_length or 2**62)
            samples = (spec.batch.global_batch_size or 0) * (1 + self._datasets[name].paired)
            if tokens := spec.batch.global_batch_tokens:
                samples = int(tokens / lengths.mean())
                what = f"the number of samples expected in a batch of {tokens:,} tokens"
                check_limit(what, samples, limits.MAX_BATCH_SAMPLES)
            images = math.ceil(samples * self._images_per_row.get(name, 0))
            self._check_demand(lengths, samples, spec.topology, spec.share_prefixes, images)

    def _check_demand(
        self,
        lengths: NDArray[np.integer],
        samples: int,
        topology: Topology,
        share_prefixes: bool,
        images: int = 0,
    ) -> None:
        """Refuses a batch of `samples` with such lengths, if planning it would exceed a limit."""
        fitting = np.minimum(lengths, topology.max_sample_length).astype(np.int64)
        # Each sample is padded for the smallest group that holds it, which can be very large.
        units = np.empty_like(fitting)
        for size in reversed(topology.cp_sizes):
            units[fitting <= topology.capacity(size)] = topology.sample_unit(size)
        tokens = int(samples * (fitting + -fitting % units).mean())
        shares = max(
            tokens // topology.max_tokens_per_rank, topology.ranks * topology.round_multiple
        )
        check_limit("the expected number of rounds × ranks", shares, limits.MAX_PLAN_SHARES)

        demand, settings = (
            planning_demand(samples, tokens, topology, share_prefixes, images),
            self._settings,
        )
        if demand.memory_bytes > settings.work_bytes or demand.cpu_seconds > settings.work_seconds:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"a batch of {samples:,} samples may take {demand.memory_bytes / 2**30:.2f} GiB "
                f"and {demand.cpu_seconds:.1f} s to plan; make it smaller, or raise the service's "
                f"--work-gib {settings.work_gib:g} or --work-seconds {settings.work_seconds:g}",
            )
