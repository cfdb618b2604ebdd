"""When each microbatch of a simulated step runs, and the same as a Perfetto trace."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from scheduler_service.cli.dry_run.comparison import Comparison, Lengths
from scheduler_service.planning import CostModel, Microbatch, Plan, Topology
from scheduler_service.planning.simulation import Direction, passes

_Event = dict[str, Any]


class Span(NamedTuple):
    """One microbatch's time on one pipeline stage, in seconds from the step's start."""

    microbatch: Microbatch
    stage: int
    direction: Direction
    start: float
    end: float


def spans(plan: Plan, topology: Topology, cost: CostModel) -> Iterator[Span]:
    by_round = defaultdict(list)
    for mb in plan.microbatches:
        by_round[mb.round].append(mb)
    seconds = [mb.predicted_seconds for mb in plan.microbatches]
    for run in passes(plan.microbatches, seconds, plan.rounds, topology, cost):
        for mb in by_round[run.round]:
            start, end = float(run.starts[mb.first_rank]), float(run.ends[mb.first_rank])
            yield Span(mb, run.stage, run.direction, start, end)


def perfetto_trace(comparison: Comparison, iteration: int) -> str:
    """Trace-event JSON with a process for each plan and stage, and a thread for each rank."""
    events: list[_Event] = []
    for number, (name, run) in enumerate(comparison.by_name().items()):
        stages, ranks = run.topology.pipeline_stages, run.topology.ranks
        tracks = [_tracks(number * stages + stage, ranks) for stage in range(stages)]
        for stage, own in enumerate(tracks):
            title = f"{name}, stage {stage}" if stages > 1 else name
            events.append(_label("process_name", f"{title} (simulated)", own[0]))
            events += [_label("thread_name", f"rank {rank}", own[rank]) for rank in range(ranks)]
        for span in spans(run.plans[iteration], run.topology, run.cost):
            event, mb = _slice(span, comparison.batches[iteration]), span.microbatch
            group = tracks[span.stage][mb.first_rank : mb.first_rank + mb.cp_size]
            events += [event | track for track in group]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _tracks(process: int, ranks: int) -> list[_Event]:
    """Ids as an operating system would give them: above 0, and no thread's used twice."""
    return [{"pid": 1 + process, "tid": 10_000 + process * ranks + rank} for rank in range(ranks)]


def _slice(span: Span, lengths: Lengths) -> _Event:
    mb = span.microbatch
    own = lengths[list(mb.samples)]
    start, end = round(span.start * 1e6), round(span.end * 1e6)
    name = f"CP {mb.cp_size}" + ("" if span.direction == "both" else f" {span.direction}")
    facts = {"samples": len(own), "tokens": int(own.sum()), "longest": int(own.max())}
    args = {"round": mb.round, **facts}
    return {"name": name, "ph": "X", "ts": start, "dur": end - start, "args": args}


def _label(kind: str, name: str, track: _Event) -> _Event:
    return {"name": kind, "ph": "M", "args": {"name": name}, **track}
