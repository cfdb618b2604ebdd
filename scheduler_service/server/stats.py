"""A job's stats, and the verdict on why it is or is not moving."""

from __future__ import annotations

import time
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from scheduler_service.server.jobs import ServedJob
from scheduler_service.server.ledger import Ledger, RankRecord
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_NAMED_RANKS = 4
_SHORTEST_STEP_SECONDS = 1e-9  # keeps tokens per second finite
_SLOW_STEP_FACTOR = 3  # a job is quiet only after this many of its own steps


def job_stats(job: ServedJob, stall_seconds: float) -> pb.JobStats:
    ledger, queue, now = job.ledger, job.queue, time.monotonic()
    records = [ledger.ranks[rank] for rank in sorted(ledger.ranks)]
    present = {record.member.world_rank for record in records if record.state != "lost"}
    missing = [] if job.finished else [r for r in range(job.world_size) if r not in present]
    behind = _behind(records)
    slowest = behind
    if not behind and ledger.has_reports:
        slowest = [max(records, key=lambda record: record.busy_seconds)]
    state, reason = _verdict(job, missing, behind, stall_seconds)

    stats = pb.JobStats(
        run_id=job.run_id,
        state=state,
        reason=reason,
        datasets=job.spec.datasets,
        revision=job.spec.revision,
        world_size=job.world_size,
        seconds_since_progress=now - ledger.progressed,
        queue_depth=queue.depth,
        queue_capacity=queue.capacity,
        planned_iterations=queue.planned,
        completed_iterations=min((record.completed for record in records), default=0),
        wait_seconds=max((record.wait_seconds for record in records), default=0.0),
        ranks=[_rank_stats(record, now) for record in records],
        missing_ranks=missing,
        slowest_ranks=[record.member.world_rank for record in slowest],
        totals=pb.PlanSummary(**ledger.totals),  # type: ignore[arg-type]
    )
    for cp_size, tokens in sorted(ledger.tokens_by_cp_size.items()):
        stats.totals.tokens_by_cp_size.add(cp_size=cp_size, tokens=tokens)
    if queue.planning_seconds:
        p50, p90, p99 = np.percentile(queue.planning_seconds, [50, 90, 99])
        stats.planning_seconds.CopyFrom(pb.Percentiles(p50=p50, p90=p90, p99=p99))
    _add_step_times(stats, ledger)
    if (calibrator := job.fitting.calibrator) and calibrator.fit:
        stats.fit.CopyFrom(convert.write(pb.CostFit, calibrator.fit))
        for rank, slowdown in calibrator.slow_ranks.items():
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
    """The ranks that have come least far, unless all are level."""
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
        return "abandoned", f"no rank is streaming; {_absent(ledger, missing)}"
    if not job.preparing.done():
        return "stalled" if is_quiet else "running", f"indexing the job's batches for {quiet:.0f} s"
    if (wait := job.queue.longest_wait()) and wait[1] > stall_seconds:
        return "stalled", f"the service has been planning iteration {wait[0]} for {wait[1]:.0f} s"
    if missing:
        refusal = f"; refused: {job.refused_rank}" if job.refused_rank else ""
        return "stalled" if is_quiet else "running", _absent(ledger, missing) + refusal
    if not is_quiet:
        return "running", ""
    if not job.calls:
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


def _absent(ledger: Ledger, missing: Sequence[int]) -> str:
    lost = [ledger.ranks[rank].name for rank in missing if rank in ledger.ranks]
    unseen = [str(rank) for rank in missing if rank not in ledger.ranks]
    parts = [f"lost {_list_ranks(lost)}"] if lost else []
    if unseen:
        parts.append(f"{_list_ranks(unseen)} never connected to this replica")
    return "; ".join(parts)


def _list_ranks(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED_RANKS} more" if len(names) > _NAMED_RANKS else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:_NAMED_RANKS])}{more}"
