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
_IDLE, _GREY, _HATCHED, _DOTTED = "#eceff3", "#8c959f", "url(#hatch)", "url(#dots)"
_LETTER_WIDTH, _LINE_HEIGHT = 5.5, 12  # of the small text inside a box
_DOTS = (
    '<pattern id="dots" width="4" height="4" patternUnits="userSpaceOnUse">'
    '<circle cx="2" cy="2" r="1" opacity="0.6"/></pattern>'
)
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
    recomputes = any(plan.model_layers for plan in plans)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12" '
        'fill="#24292f">',
        "<title>One simulated training step, with fixed and with dynamic CP</title>",
        '<pattern id="hatch" width="5" height="5" patternUnits="userSpaceOnUse" '
        'patternTransform="rotate(45)"><rect width="3" height="5" fill="white" opacity="0.7"/>'
        "</pattern>",
        *[_DOTS] * recomputes,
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
    return "\n".join([*parts, *_legend(colours, recomputes), "</svg>\n"])


def _panel(
    run: Candidate, plan: Plan, batch: Lengths, left: float, scale: float, colours: dict[int, str]
) -> Iterator[str]:
    row = _PLOT_HEIGHT / run.topology.ranks
    yield _rect(left, _TOP, plan.predicted_seconds * scale, _PLOT_HEIGHT, _IDLE)
    yield f'<g stroke="white" stroke-width="{min(row / 6, 0.8):.2g}">'
    marks = []
    for span in _spans(plan, run):
        mb = span.microbatch
        if span.stage == 0:
            x, width = left + span.start * scale, (span.end - span.start) * scale
            y, height = _TOP + mb.first_rank * row, mb.cp_size * row
            yield _rect(x, y, width, height, colours[mb.cp_size])
            right = x + width
            exposed, repeated = run.exposed_seconds(mb, batch), run.recompute_seconds(mb, batch)
            for seconds, pattern in ((exposed, _HATCHED), (repeated, _DOTTED)):
                if seconds:
                    part = width * seconds / mb.predicted_seconds
                    right -= part
                    marks.append(_rect(right, y, part, height, pattern))
            label = _recompute_label(mb, plan.model_layers)
            if label and _LETTER_WIDTH * len(label) < right - x and height > _LINE_HEIGHT:
                centre = (x + right) / 2, y + height / 2 + 3
                marks.append(_text(*centre, label, "middle", ' font-size="10"'))
    yield from ("</g>", *marks)


def _recompute_label(mb: Microbatch, model_layers: int) -> str:
    if mb.recompute is None or not mb.recompute.layers:
        return ""
    return "full" if mb.recompute.attention else f"{mb.recompute.layers}/{model_layers}"


def _rank_axis(ranks: int) -> Iterator[str]:
    yield _text(_LEFT - 8, _TOP - 14, "rank", "end")
    for rank in range(0, ranks, max(ranks // 4, 1)):
        yield _text(_LEFT - 8, _TOP + (rank + 0.5) * _PLOT_HEIGHT / ranks + 4, str(rank), "end")


def _time_axis(left: float, seconds: float) -> Iterator[str]:
    bottom, power = _TOP + _PLOT_HEIGHT, 10 ** math.floor(math.log10(seconds / 8))
    step = next(power * n for n in (1, 2, 5, 10, 20) if seconds / (power * n) <= 8)
    yield _rect(left, bottom + 3, _PANEL, 1, _GREY)
    for tick in range(int(seconds / step) + 1):
        x = left + tick * step * _PANEL / seconds
        yield _rect(x, bottom + 3, 1, 5, _GREY)
        yield _text(x, bottom + 21, f"{tick * step:g}", "middle")
    yield _text(left + _PANEL / 2, bottom + 38, "simulated seconds", "middle")


def _legend(colours: dict[int, str], recomputes: bool) -> Iterator[str]:
    """Each entry is a name and the fills of its square. Recompute has a line of its own."""
    entries = [(f"CP {size}", [colour]) for size, colour in colours.items()]
    entries += [("idle", [_IDLE]), ("waiting for transfers", [_GREY, _HATCHED])]
    pitch = min(76, (_WIDTH - _LEFT - 140) / (len(entries) - 1))
    top = _HEIGHT - (38 if recomputes else 28)
    for index, (name, fills) in enumerate(entries):
        yield from _legend_entry(_LEFT + index * pitch, top, name, fills)
    if recomputes:
        name = "recomputing; a box's label is how many of the layers it repeats, or full"
        yield from _legend_entry(_LEFT, top + 19, name, [_IDLE, _DOTTED])


def _legend_entry(x: float, y: float, name: str, fills: list[str]) -> Iterator[str]:
    yield from (_rect(x, y, 13, 13, fill) for fill in fills)
    yield _text(x + 18, y + 11, name, "start")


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
        plan, lengths = run.plans[iteration], comparison.batches[iteration]
        for span in _spans(plan, run):
            event, mb = _slice(span, lengths, plan.model_layers), span.microbatch
            group = tracks[span.stage][mb.first_rank : mb.first_rank + mb.cp_size]
            events += [event | track for track in group]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _tracks(process: int, ranks: int) -> list[_Event]:
    """Ids as an operating system would give them: above 0, and no thread's used twice."""
    return [{"pid": 1 + process, "tid": 10_000 + process * ranks + rank} for rank in range(ranks)]


def _slice(span: _TimeSpan, lengths: Lengths, model_layers: int) -> _Event:
    mb = span.microbatch
    own = lengths[list(mb.samples)]
    start, end = round(span.start * 1e6), round(span.end * 1e6)
    name = f"CP {mb.cp_size}" + ("" if span.direction == "both" else f" {span.direction}")
    facts = {"samples": len(own), "tokens": int(own.sum()), "longest": int(own.max())}
    args: dict[str, int | str] = {"round": mb.round, **facts}
    if mb.recompute is not None:
        args["recompute"] = mb.recompute.kind(model_layers)
        args["recomputed_layers"] = mb.recompute.layers
    return {"name": name, "ph": "X", "ts": start, "dur": end - start, "args": args}


def _label(kind: str, name: str, track: _Event) -> _Event:
    return {"name": kind, "ph": "M", "args": {"name": name}, **track}
