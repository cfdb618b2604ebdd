"""One simulated step as ranks by time, fixed CP beside dynamic: in SVG, or for Perfetto."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from scheduler_service.cli.dry_run.comparison import Candidate, CpComparison, Lengths
from scheduler_service.planning import Microbatch, Plan
from scheduler_service.planning.simulation import Direction, passes

_Event = dict[str, Any]

_WIDTH, _HEIGHT = 960, 440
_LEFT, _TOP, _GAP, _PLOT_HEIGHT = 52, 44, 36, 312
_PANEL = (_WIDTH - _LEFT - _GAP - 20) / 2
_IDLE, _HATCHED = "#eceff3", "url(#hatch)"
_COLOURS = (
    *("#9ecae9", "#4c8ac9", "#59b198", "#e9c64f"),
    *("#ee8f45", "#d1504b", "#9a62b3", "#5b4a8c"),
)


class _TimeSpan(NamedTuple):
    """One microbatch's time on one pipeline stage, in seconds from the step's start."""

    microbatch: Microbatch
    stage: int
    direction: Direction
    start: float
    end: float


def _spans(plan: Plan, job: Candidate) -> Iterator[_TimeSpan]:
    by_round = defaultdict(list)
    for mb in plan.microbatches:
        by_round[mb.round].append(mb)
    for run in passes(plan, job.topology, job.cost):
        for mb in by_round[run.round]:
            start, end = float(run.starts[mb.first_rank]), float(run.ends[mb.first_rank])
            yield _TimeSpan(mb, run.stage, run.direction, start, end)


def svg_picture(comparison: CpComparison, iteration: int) -> str:
    """Both panels share one time scale. Of a pipeline, the first stage is shown."""
    runs, batch = comparison.by_name(), comparison.batches[iteration]
    plans = [run.plans[iteration] for run in runs.values()]
    seconds = max(plan.predicted_seconds for plan in plans) or 1.0
    sizes = sorted({mb.cp_size for plan in plans for mb in plan.microbatches})
    colours = {size: _COLOURS[index % len(_COLOURS)] for index, size in enumerate(sizes)}
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12" '
        'fill="#24292f">',
        "<title>One simulated training step, with fixed and with dynamic CP</title>",
        '<pattern id="hatch" width="5" height="5" patternUnits="userSpaceOnUse" '
        'patternTransform="rotate(45)"><rect width="3" height="5" fill="white" opacity="0.7"/>'
        "</pattern>",
        _rect(0, 0, _WIDTH, _HEIGHT, "white"),
        *_rank_axis(comparison.dynamic.topology.ranks),
    ]
    for index, (name, run) in enumerate(runs.items()):
        left = _LEFT + index * (_PANEL + _GAP)
        stage = ", first stage" if run.topology.pipeline_stages > 1 else ""
        title = f"{name}{stage}: {plans[index].predicted_seconds:.2f} s"
        parts.append(_text(left, _TOP - 14, title, "start", ' font-size="15" font-weight="bold"'))
        parts += _panel(run, plans[index], batch, left, _PANEL / seconds, colours)
        parts += _time_axis(left, seconds)
    return "\n".join([*parts, *_legend(colours), "</svg>\n"])


def _panel(
    run: Candidate, plan: Plan, batch: Lengths, left: float, scale: float, colours: dict[int, str]
) -> Iterator[str]:
    row = _PLOT_HEIGHT / run.topology.ranks
    yield _rect(left, _TOP, plan.predicted_seconds * scale, _PLOT_HEIGHT, _IDLE)
    yield f'<g stroke="white" stroke-width="{min(row / 6, 0.8):.2g}">'
    hatching = []
    for span in _spans(plan, run):
        mb = span.microbatch
        if span.stage == 0:
            x, width = left + span.start * scale, (span.end - span.start) * scale
            y, height = _TOP + mb.first_rank * row, mb.cp_size * row
            yield _rect(x, y, width, height, colours[mb.cp_size])
            if exposed := run.exposed_seconds(mb, batch):
                part = width * exposed / mb.predicted_seconds
                hatching.append(_rect(x + width - part, y, part, height, _HATCHED))
    yield from ("</g>", *hatching)


def _rank_axis(ranks: int) -> Iterator[str]:
    yield _text(_LEFT - 8, _TOP - 14, "rank", "end")
    for rank in range(0, ranks, max(ranks // 4, 1)):
        yield _text(_LEFT - 8, _TOP + (rank + 0.5) * _PLOT_HEIGHT / ranks + 4, str(rank), "end")


def _time_axis(left: float, seconds: float) -> Iterator[str]:
    bottom, power = _TOP + _PLOT_HEIGHT, 10 ** math.floor(math.log10(seconds / 8))
    step = next(power * n for n in (1, 2, 5, 10, 20) if seconds / (power * n) <= 8)
    yield _rect(left, bottom + 3, _PANEL, 1, "#8c959f")
    for tick in range(int(seconds / step) + 1):
        x = left + tick * step * _PANEL / seconds
        yield _rect(x, bottom + 3, 1, 5, "#8c959f")
        yield _text(x, bottom + 21, f"{tick * step:g}", "middle")
    yield _text(left + _PANEL / 2, bottom + 38, "simulated seconds", "middle")


def _legend(colours: dict[int, str]) -> Iterator[str]:
    entries = [(f"CP {size}", colour) for size, colour in colours.items()]
    entries += [("idle", _IDLE), ("waiting for transfers", "#8c959f")]
    pitch = min(76, (_WIDTH - _LEFT - 140) / (len(entries) - 1))
    for index, (name, colour) in enumerate(entries):
        yield _rect(_LEFT + index * pitch, _HEIGHT - 28, 13, 13, colour)
        yield _text(_LEFT + index * pitch + 18, _HEIGHT - 17, name, "start")
    yield _rect(_LEFT + (len(entries) - 1) * pitch, _HEIGHT - 28, 13, 13, _HATCHED)


def _rect(x: float, y: float, width: float, height: float, fill: str) -> str:
    return (
        f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" fill="{fill}"/>'
    )


def _text(x: float, y: float, text: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{text}</text>'


def perfetto_trace(comparison: CpComparison, iteration: int) -> str:
    """Trace-event JSON with a process for each plan and stage, and a thread for each rank."""
    events: list[_Event] = []
    for number, (name, run) in enumerate(comparison.by_name().items()):
        stages, ranks = run.topology.pipeline_stages, run.topology.ranks
        tracks = [_tracks(number * stages + stage, ranks) for stage in range(stages)]
        for stage, own in enumerate(tracks):
            title = f"{name}, stage {stage}" if stages > 1 else name
            events.append(_label("process_name", f"{title} (simulated)", own[0]))
            events += [_label("thread_name", f"rank {rank}", own[rank]) for rank in range(ranks)]
        for span in _spans(run.plans[iteration], run):
            event, mb = _slice(span, comparison.batches[iteration]), span.microbatch
            group = tracks[span.stage][mb.first_rank : mb.first_rank + mb.cp_size]
            events += [event | track for track in group]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _tracks(process: int, ranks: int) -> list[_Event]:
    """Ids as an operating system would give them: above 0, and no thread's used twice."""
    return [{"pid": 1 + process, "tid": 10_000 + process * ranks + rank} for rank in range(ranks)]


def _slice(span: _TimeSpan, lengths: Lengths) -> _Event:
    mb = span.microbatch
    own = lengths[list(mb.samples)]
    start, end = round(span.start * 1e6), round(span.end * 1e6)
    name = f"CP {mb.cp_size}" + ("" if span.direction == "both" else f" {span.direction}")
    facts = {"samples": len(own), "tokens": int(own.sum()), "longest": int(own.max())}
    args = {"round": mb.round, **facts}
    return {"name": name, "ph": "X", "ts": start, "dur": end - start, "args": args}


def _label(kind: str, name: str, track: _Event) -> _Event:
    return {"name": kind, "ph": "M", "args": {"name": name}, **track}
