"""`dyncp stats`: the queues and ranks of every job.

All text from the service goes through `Text`, so that a name is never read as markup.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from scheduler_service.client import SchedulerClient, add_client_arguments
from scheduler_service.flags import seconds
from scheduler_service.text import distinct
from scheduler_service.wire.transport import DEFAULT_ADDRESS

_Json = dict[str, Any]

_FASTEST_REFRESH_SECONDS = 0.1
_PIPE_WIDTH = 200  # wide enough that a reason stays on one line for grep
_LISTED_RANKS = 8
_LISTED_DATASETS = 16
_FAR_OFF = 1.5  # measured over predicted step time, or the inverse
_STYLES = {  # in the order in which jobs are shown
    "failed": "bold red",
    "stalled": "bold red",
    "paused": "yellow",
    "abandoned": "yellow",
    "running": "green",
    "idle": "dim",
    "finished": "dim",
}
_MAX_DETAILED_JOBS = 3  # beyond this, only jobs in trouble get more than their row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one a line")
    parser.add_argument(
        "--watch",
        nargs="?",
        type=seconds,
        const=2.0,
        metavar="SECONDS",
        help="refresh until Ctrl-C (default: every 2 s)",
    )
    parser.add_argument("--ranks", action="store_true", help="list every rank of every job")
    add_client_arguments(parser)
    parser.set_defaults(scheduler_addr=DEFAULT_ADDRESS, scheduler_timeout=5.0)


def run(args: argparse.Namespace) -> int:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    in_place = console.is_terminal and args.watch is not None and not args.json
    with (
        SchedulerClient.from_args(args) as client,
        Live(console=console, auto_refresh=False) if in_place else nullcontext() as live,
    ):
        stats = client.stats()  # a wrong address ends even a watch
        with suppress(KeyboardInterrupt):
            while True:
                if args.json:
                    print(json.dumps(stats, indent=2 if args.watch is None else None), flush=True)
                elif live:
                    live.update(render(stats, all_ranks=args.ranks), refresh=True)
                else:
                    console.print(render(stats, all_ranks=args.ranks))
                if args.watch is None:
                    break
                if not (live or args.json):
                    console.print()
                time.sleep(max(args.watch, _FASTEST_REFRESH_SECONDS))
                stats = client.stats(check=False)
    return 0


def render(stats: _Json, *, all_ranks: bool = False) -> RenderableType:
    """`stats` is what `SchedulerClient.stats` returns."""
    return Group(*(part for replica in stats["replicas"] for part in _replica(replica, all_ranks)))


def _replica(replica: _Json, all_ranks: bool) -> Iterator[RenderableType]:
    address = (replica["address"], "bold")
    if replica["error"]:
        yield Text.assemble(address, (f"  no answer: {replica['error']}", "red"))
        return
    datasets = ", ".join(f"{each['name']} ({each['rows']:,} rows)" for each in replica["datasets"])
    yield Text.assemble(
        address,
        f"  {replica['state']} {datasets}".rstrip(),
        f"; dyncp {replica['version']}, up {_duration(replica['uptime_seconds'])}",
    )
    urgency = {state: order for order, state in enumerate(_STYLES)}
    jobs = sorted(replica["jobs"], key=lambda job: urgency.get(job["state"], 0))
    if not jobs:
        yield Text("no jobs")
        return
    yield _overview(jobs)
    for job in jobs:
        in_trouble = urgency.get(job["state"], 0) < urgency["running"]
        if in_trouble or all_ranks or len(jobs) <= _MAX_DETAILED_JOBS:
            yield Text()
            reason = f": {job['reason']}" if job["reason"] else ""
            state = (job["state"] + reason, _STYLES.get(job["state"], ""))
            yield Text.assemble((_title(job), "bold"), " ", state)
            yield Padding(_details(job), (0, 0, 0, 2), expand=False)
            if job["ranks"] and (in_trouble or all_ranks):
                yield Padding(_ranks(job, all_ranks), (0, 0, 0, 2), expand=False)


def _title(job: _Json) -> str:
    return f"{job['run_name']} ({job['run_id']})" if job["run_name"] else str(job["run_id"])


def _missing_count(job: _Json) -> int:
    """A service of the first release sends the list of missing ranks, and no count."""
    return int(job["missing_rank_count"]) or len(job["missing_ranks"])


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True, padding=(0, 2))
    for name in left:
        table.add_column(name, overflow="fold")
    for name in right:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _overview(jobs: Sequence[_Json]) -> Table:
    # Only our trainer reports a status, and only a service of this release passes it on.
    has_status = any(job["status"] for job in jobs)
    numbers = ["ranks", "queue", "planned", "completed", "tokens/s"]
    table = _table(["job", "state"], numbers + ["loss", "left"] * has_status)
    for job in jobs:
        status = _status(job)
        speed = job["tokens_per_second"]
        present = job["world_size"] - _missing_count(job)
        table.add_row(
            Text(_title(job)),
            Text(job["state"], _STYLES.get(job["state"], "")),
            f"{present}/{job['world_size']}",
            f"{job['queue_depth']}/{job['queue_capacity']}",
            f"{job['planned_iterations']:,}",
            f"{job['completed_iterations']:,}",
            "-" if speed is None else f"{speed:,.0f}",
            *[status.get("loss", "-"), status.get("seconds_left", "-")] * has_status,
        )
    return table


def _status(job: _Json) -> dict[str, str]:
    """The fields that the trainer has reported, as text."""
    formats: dict[str, Callable[[Any], str]] = {
        "loss": "{:.4f}".format,
        "valid_loss": "{:.4f}".format,
        "tokens": "{:,}".format,
        "iterations": "{:,}".format,
        "seconds_left": _duration,
    }
    reported = (job["status"] or {}).items()
    return {name: formats[name](value) for name, value in reported if value is not None}


def _details(job: _Json) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, parts in _facts(job).items():
        if parts:
            grid.add_row(label, Text(", ".join(parts)))
    return grid


def _facts(job: _Json) -> dict[str, list[str]]:
    totals = job["totals"]
    step = [
        f"{_duration(job[f'{kind}_step_seconds'])} {kind}"
        for kind in ("measured", "predicted")
        if job[f"{kind}_step_seconds"] is not None
    ]
    warning = _misprediction(job)
    if job["bound_ratio"] is not None and not warning:
        step.append(f"{job['bound_ratio']:.2f} × the bound")
    planning = [f"{name} {_duration(n)}" for name, n in (job["planning_seconds"] or {}).items()]
    tokens, mix = [], []
    if total := totals["tokens"]:
        shared = totals["shared_tokens"]
        padding = totals["padding_tokens"] / (total - shared + totals["padding_tokens"])
        tokens = [
            f"{total:,} taken up",
            *([f"{shared / total:.1%} saved by shared prefixes"] if shared else []),
            f"{padding:.1%} padding",
            f"{totals['truncated_tokens']:,} cut",
            f"{totals['dropped_tokens']:,} dropped",
        ]
        mix = [f"cp{n['cp_size']} {n['tokens'] / total:.0%}" for n in totals["tokens_by_cp_size"]]
    status = _status(job)

    def phrases(**texts: str) -> list[str]:
        return [text.format(status[name]) for name, text in texts.items() if name in status]

    return {
        "loss": phrases(loss="{} in training", valid_loss="{} in validation"),
        "progress": phrases(
            iterations=f"{job['completed_iterations']:,} of {{}} iterations",
            tokens="{} tokens so far",
            seconds_left="{} left",
        ),
        "step": step,
        "warning": warning,
        "planning": planning,
        "waited": [f"{_duration(job['wait_seconds'])} for plans and rows, on the worst rank"],
        "tokens": tokens,
        "encoded": [f"{totals[name]:,} {name}" for name in ("images", "patches") if totals[name]],
        "stage": [str(job["stage"])] if job["stage"] > 1 else [],
        "datasets": _datasets(job),
        "CP mix": mix,
        "recompute": [
            f"{n['kind']} {n['tokens'] / total:.0%}" for n in totals["tokens_by_recompute"] if total
        ],
        "cost fit": _fit(job),
        "slow": [
            f"{name} is {slow['slowdown']:.2f} × slower than its work predicts"
            for slow in job["slow_ranks"][:_LISTED_RANKS]
            for name in _names(job, [slow["world_rank"]])
        ],
        "slowest": _names(job, job["slowest_ranks"]),
        "missing": _names(job, job["missing_ranks"], _missing_count(job)),
    }


def _datasets(job: _Json) -> list[str]:
    """A line for each. A service of an earlier release does not count them."""
    uses = list(zip(distinct(job["datasets"]), job["totals"]["datasets"], strict=False))
    uses.sort(key=lambda each: -each[1]["tokens"])
    lines = [
        f"{name}: {use['tokens'] / job['totals']['tokens']:.1%} of the tokens, "
        f"{use['epochs']:,.2f} epochs"
        + ("" if use["long_epochs"] is None else f" ({use['long_epochs']:,.2f} of its long rows)")
        for name, use in uses[:_LISTED_DATASETS]
    ]
    if more := len(uses) - len(lines):
        lines.append(f"{more:,} more; --json lists all")
    return ["\n".join(lines)] if lines else []


def _misprediction(job: _Json) -> list[str]:
    """The bound comes from the same cost model as the prediction, so it fails along with it."""
    measured, predicted = job["measured_step_seconds"], job["predicted_step_seconds"]
    if not (measured and predicted) or 1 / _FAR_OFF < measured / predicted < _FAR_OFF:
        return []
    if not job["revision"]:
        how = "--calibrate, or with a --cost-file"
        if not job["datasets"]:  # it holds its own batches, as Hugging Face's trainers do
            how = "calibrate=True, or with a cost_file"
        advice = (
            f"train with {how} measured on this cluster. If the job is calibrating already, its "
            "first fit can take 20 steps"
        )
    elif measured < predicted:
        advice = "the costs are calibrated, but the mean may still include steps from before that"
    else:
        advice = (
            "the costs are calibrated, so look for a slow rank, and for time outside forward and "
            "backward, such as the optimizer, gradient reduction and waiting for rows"
        )
    return [
        f"the prediction is far off: steps take {measured / predicted:.3g} × as long, so the plans "
        f"may be badly balanced; {advice}"
    ]


def _fit(job: _Json) -> list[str]:
    if job["fit"] is None:
        return []
    constants = [f"{name} {value:.2g}" for name, value in job["fit"]["cost"].items() if value]
    return [f"{job['fit']['error']:.0%} median error", *constants, f"revision {job['revision']}"]


def _names(job: _Json, ranks: Sequence[int], count: int = 0) -> list[str]:
    hosts = {each["world_rank"]: f" ({each['host']})" for each in job["ranks"] if each["host"]}
    names = [f"rank {rank}{hosts.get(rank, '')}" for rank in ranks[:_LISTED_RANKS]]
    more = (count or len(ranks)) - len(names)
    return names + [f"{more:,} more"] * (more > 0)


def _ranks(job: _Json, all_ranks: bool) -> Table:
    ranks = job["ranks"]
    table = _table(["rank", "host", "state"], ["cursor", "completed", "step", "waited", "silent"])
    if not all_ranks and len(ranks) > _LISTED_RANKS:
        table.caption = f"the {_LISTED_RANKS} worst of {len(ranks):,}; --ranks lists all"
        ranks = sorted(
            ranks, key=lambda r: (r["state"] != "lost", r["completed_iterations"], r["cursor"])
        )[:_LISTED_RANKS]
    for rank in ranks:
        table.add_row(
            str(rank["world_rank"]),
            Text(rank["host"]),
            Text(rank["state"], "red" if rank["state"] == "lost" else ""),
            f"{rank['cursor']:,}",
            f"{rank['completed_iterations']:,}",
            *(
                _duration(rank[key])
                for key in ("step_seconds", "wait_seconds", "seconds_since_seen")
            ),
        )
    return table


def _duration(seconds: float) -> str:
    for unit, size, least in (("d", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.1f} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
