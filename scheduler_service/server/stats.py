"""Builds a job's stats, with its state and the reason for any stall."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from scheduler_service.planning.recompute import RECOMPUTE_KINDS
from scheduler_service.server.jobs import ServedJob
from scheduler_service.server.ledger import Ledger, RankRecord
from scheduler_service.text import listed
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_LISTED_RANKS
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_NAMED_RANKS = 4
_RANKS_AT_ONCE = 4096  # about 10 ms of the event loop
_SHORTEST_STEP_SECONDS = 1e-9  # keeps tokens per second finite
_SLOW_STEP_FACTOR = 3  # a job counts as stalled only after this many of its own step times


async def add_job_stats(
    stats: pb.ServiceStats, jobs: Mapping[str, ServedJob], stall_seconds: float
) -> None:
    """Adds every job's stats. It yields to the event loop often, so that plans keep being sent."""
    work = 0
    for _, job in sorted(jobs.items()):
        records = [job.ledger.ranks[rank] for rank in sorted(job.ledger.ranks)]
        stats.jobs.append(_job_stats(job, records, stall_seconds))
        ranks, now = stats.jobs[-1].ranks, time.monotonic()
        work += _RANKS_AT_ONCE // 16
        for record in records:
            ranks.append(_rank_stats(record, now))
            work += 1
            if work >= _RANKS_AT_ONCE:
                work = 0
                await asyncio.sleep(0)


def _job_stats(job: ServedJob, records: Sequence[RankRecord], stall_seconds: float) -> pb.JobStats:
    ledger, queue, now = job.ledger, job.queue, time.monotonic()
    missing, missing_count = [], 0
    if not job.finished:
        lost = [record.member.world_rank for record in records if record.state == "lost"]
        unseen = (rank for rank in range(job.world_size) if rank not in ledger.ranks)
        missing = sorted(itertools.islice(itertools.chain(lost, unseen), MAX_LISTED_RANKS))
        missing_count = len(lost) + job.world_size - len(records)
    behind = _behind(records)
    slowest = behind
    if not behind and ledger.has_reports:
        slowest = [max(records, key=lambda record: record.busy_seconds)]
    state, reason = _verdict(job, missing, behind, stall_seconds)

    stats = pb.JobStats(
        run_id=job.run_id,
        run_name=job.run_name,
        state=state,
        reason=reason,
        datasets=job.spec.datasets,
        revision=job.spec.revision,
        stage=job.spec.stage.number if job.spec.stage else 1,
        world_size=job.world_size,
        seconds_since_progress=now - ledger.progressed,
        queue_depth=queue.depth,
        queue_capacity=queue.capacity,
        planned_iterations=queue.planned,
        completed_iterations=min((record.completed for record in records), default=0),
        wait_seconds=max((record.wait_seconds for record in records), default=0.0),
        missing_ranks=missing,
        missing_rank_count=missing_count,
        slowest_ranks=[record.member.world_rank for record in slowest],
        totals=pb.PlanSummary(**ledger.totals),  # type: ignore[arg-type]
    )
    for cp_size, tokens in sorted(ledger.tokens_by_cp_size.items()):
        stats.totals.tokens_by_cp_size.add(cp_size=cp_size, tokens=tokens)
    for kind in RECOMPUTE_KINDS:
        if tokens := ledger.tokens_by_recompute[kind]:
            stats.totals.tokens_by_recompute.add(kind=kind, tokens=tokens)
    stats.totals.datasets.extend(convert.write(pb.DatasetUse, use) for use in ledger.datasets)
    if queue.planning_seconds:
        p50, p90, p99 = np.percentile(queue.planning_seconds, [50, 90, 99])
        stats.planning_seconds.CopyFrom(pb.Percentiles(p50=p50, p90=p90, p99=p99))
    _add_step_times(stats, ledger)
    if ledger.status:
        stats.status.CopyFrom(convert.write(pb.RunStatus, ledger.status))
        if state in ("finished", "abandoned", "failed"):
            stats.status.ClearField("seconds_left")
    if (calibration := job.fitting.calibration).fit:
        stats.fit.CopyFrom(convert.write(pb.CostFit, calibration.fit))
        for rank, slowdown in calibration.slow_ranks.items():
            stats.slow_ranks.add(world_rank=rank, slowdown=slowdown)
    return stats


def _rank_stats(record: RankRecord, now: float) -> pb.RankStats:
    return pb.RankStats(
        world_rank=record.member.world_rank,
        rank=record.member.rank,
        host=record.member.host,
        state=record.state,
        cursor=record.cursor,
        completed_iterations=record.completed,
        step_seconds=record.step_seconds,
        wait_seconds=record.wait_seconds,
        seconds_since_seen=now - record.seen,
    )


def _add_step_times(stats: pb.JobStats, ledger: Ledger) -> None:
    steps = [
        (step.summary, step.measured_seconds) for step in ledger.recent.values() if step.summary
    ]
    measured = [
        (summary, seconds) for summary, seconds in steps if seconds > _SHORTEST_STEP_SECONDS
    ]
    summaries = [summary for summary, _ in measured or steps]
    if not summaries:
        return
    stats.predicted_step_seconds = fmean(summary.predicted_seconds for summary in summaries)
    if bound := fmean(summary.lower_bound_seconds for summary in summaries):
        stats.bound_ratio = stats.predicted_step_seconds / bound
    if measured:
        stats.measured_step_seconds = fmean(seconds for _, seconds in measured)
        tokens = fmean(summary.tokens for summary in summaries)
        stats.tokens_per_second = tokens / stats.measured_step_seconds


def _behind(records: Sequence[RankRecord]) -> list[RankRecord]:
    """The ranks that are furthest behind, or none if all are at the same iteration."""
    for positions in ([r.completed for r in records], [r.cursor for r in records]):
        if len(set(positions)) > 1:
            least = min(positions)
            return [r for r, position in zip(records, positions, strict=True) if position == least]
    return []


def _verdict(
    job: ServedJob, missing: Sequence[int], behind: Sequence[RankRecord], stall_seconds: float
) -> tuple[str, str]:
    ledger = job.ledger
    records = ledger.ranks.values()
    quiet = time.monotonic() - ledger.progressed
    longest_step = max((record.step_seconds for record in records), default=0.0)
    is_quiet = quiet > max(stall_seconds, _SLOW_STEP_FACTOR * longest_step)

    if job.queue.failure:
        return "failed", job.queue.failure.message
    if job.finished:
        return "finished", ""
    if job.abandoned:
        return "abandoned", f"no rank is streaming; {_absent(job, missing)}"
    if not job.opening.done():
        return "stalled" if is_quiet else "running", f"indexing the job's batches for {quiet:.0f} s"
    if (wait := job.queue.longest_wait()) and wait[1] > stall_seconds:
        return "stalled", f"the service has been planning iteration {wait[0]} for {wait[1]:.0f} s"
    if missing:
        refusal = f"; refused: {job.refused_rank}" if job.refused_rank else ""
        return "stalled" if is_quiet else "running", _absent(job, missing) + refusal
    if not is_quiet:
        return "running", ""
    if not job.calls and job.spec.datasets:  # a job with its own batches never has a stream
        return "idle", "no rank is asking for plans, as between evaluations"
    if left := [record.name for record in records if record.closed]:
        return "stalled", f"{_list_ranks(left)} left, and the others are still streaming"
    if behind:
        last = behind[0]
        return "stalled", (
            f"waiting for {_list_ranks([record.name for record in behind])}: trained "
            f"{last.completed} iterations and took up {last.cursor}, where the fastest trained "
            f"{max(r.completed for r in records)} and took up {max(r.cursor for r in records)}"
        )
    return "paused", (
        f"all ranks are level and have plans, but none has moved for {quiet:.0f} s: "
        "they are evaluating, saving, or stuck outside the scheduler"
    )


def _absent(job: ServedJob, missing: Sequence[int]) -> str:
    seen = job.ledger.ranks
    lost = [record.name for _, record in sorted(seen.items()) if record.state == "lost"]
    unseen = [str(rank) for rank in missing if rank not in seen]
    parts = [f"lost {_list_ranks(lost)}"] if lost else []
    if unseen:
        ranks = _list_ranks(unseen, job.world_size - len(seen))
        parts.append(f"{ranks} never connected to this replica")
    return "; ".join(parts)


def _list_ranks(names: Sequence[str], count: int = 0) -> str:
    """Names the first few ranks. Give the total `count` if `names` is already cut short."""
    return f"rank{'s' * (len(names) > 1)} {listed(names, _NAMED_RANKS, count)}"
