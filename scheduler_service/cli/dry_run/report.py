"""The figures of a dry run, as JSON values and as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from scheduler_service.cli.dry_run.comparison import Comparison, Run
from scheduler_service.data import Batch
from scheduler_service.data.length_counts import LengthCounts

Report = dict[str, Any]

_WORTHWHILE = 1.02  # a smaller gain is within the error of any cost model
_LOSSES = ("truncated_tokens", "dropped_tokens", "dropped_rows", "split_rows")


def make_report(comparison: Comparison, batches: Sequence[Batch], longest: int) -> Report:
    """What `--json` prints. Times and rounds are means; other counts are totals."""
    counts = LengthCounts.of(np.concatenate(comparison.batches).astype(np.int32))
    topology = comparison.dynamic.topology
    return {
        "simulated": True,
        "iterations": len(batches),
        "ranks": topology.ranks,
        "ranks_per_node": topology.ranks_per_node,
        "max_tokens_per_rank": topology.max_tokens_per_rank,
        "sync": topology.sync,
        "pipeline_stages": topology.pipeline_stages,
        "cost": asdict(comparison.cost),
        "lengths": {
            "samples": int(counts.counts.sum()),
            "tokens": counts.tokens,
            **{f"p{percent}": counts.percentile(percent) for percent in (50, 90, 99)},
            "max": int(counts.lengths[-1]),
            "max_in_job": longest,
            "histogram": [
                {"up_to": bucket.up_to, "samples": bucket.rows, "tokens": bucket.tokens}
                for bucket in counts.histogram()
            ],
            **{name: sum(getattr(batch, name) for batch in batches) for name in _LOSSES},
        },
        "dynamic": _figures(comparison, comparison.dynamic),
        "fixed": _figures(comparison, comparison.fixed),
        "speedup": comparison.speedup,
        "worthwhile": comparison.speedup >= _WORTHWHILE,
    }


def _figures(comparison: Comparison, run: Run) -> Report:
    topology, count = run.topology, len(run.plans)
    tokens: Counter[int] = Counter()
    mean_busy = most_busy = exposed = 0.0
    for iteration, plan in enumerate(run.plans):
        lengths, busy = comparison.batches[iteration], np.zeros(topology.ranks)
        for mb in plan.microbatches:
            tokens[mb.cp_size] += int(lengths[list(mb.samples)].sum())
            busy[mb.first_rank : mb.first_rank + mb.cp_size] += mb.predicted_seconds
            exposed += mb.cp_size * comparison.exposed_seconds(mb, iteration)
        mean_busy += float(busy.mean()) / topology.pipeline_stages / count
        most_busy += float(busy.max()) / topology.pipeline_stages / count
    step = run.step_seconds
    exposed /= topology.ranks * topology.pipeline_stages * count
    padding = sum(plan.padding_tokens for plan in run.plans)

    def unused(seconds: float) -> float:
        return max(1 - seconds / step, 0.0) if step else 0.0

    return {
        "cp_sizes": list(topology.cp_sizes),
        "step_seconds": step,
        "lower_bound_seconds": sum(plan.lower_bound_seconds for plan in run.plans) / count,
        "idle_share": unused(mean_busy),
        "bubble_share": unused(most_busy) if topology.sync == "pipeline" else 0.0,
        "transfer_share": exposed / step if step else 0.0,
        "padding_share": padding / (padding + tokens.total()),
        "rounds": sum(plan.rounds for plan in run.plans) / count,
        "tokens_by_cp_size": {str(size): tokens[size] for size in sorted(tokens)},
    }


def as_text(report: Report) -> str:
    parts = (_heading(report), _lengths(report["lengths"]), _mix(report), _times(report))
    return "\n\n".join("\n".join(lines) for lines in (*parts, [_verdict(report)]))


def _heading(report: Report) -> list[str]:
    stages = f" with {report['pipeline_stages']} stages" if report["sync"] == "pipeline" else ""
    lengths = report["lengths"]
    lines = [
        f"cluster  {report['ranks']:,} ranks, {report['ranks_per_node']} to a node, "
        f"{report['max_tokens_per_rank']:,} tokens each, sync {report['sync']}{stages}",
        f"planned  {report['iterations']:,} iterations, {lengths['samples']:,} samples, "
        f"{lengths['tokens']:,} tokens",
        f"lengths  p50 {lengths['p50']:,}, p90 {lengths['p90']:,}, p99 {lengths['p99']:,}, "
        f"max {lengths['max']:,} (in the whole job: {lengths['max_in_job']:,})",
    ]
    if losses := [f"{lengths[n]:,} {n.replace('_', ' ')}" for n in _LOSSES if lengths[n]]:
        lines.append(f"too long {', '.join(losses)}")
    return lines


def _lengths(lengths: Report) -> list[str]:
    return [f"{'length up to':>12} {'samples':>10} {'tokens':>7}"] + [
        f"{row['up_to']:>12,} {row['samples']:>10,} {_bar(row['tokens'] / lengths['tokens'])}"
        for row in lengths["histogram"]
    ]


def _mix(report: Report) -> list[str]:
    return [f"{'dynamic CP size':>23} {'tokens':>7}"] + [
        f"{size:>23} {_bar(tokens / report['lengths']['tokens'])}"
        for size, tokens in report["dynamic"]["tokens_by_cp_size"].items()
    ]


def _bar(share: float) -> str:
    return f"{share:>7.1%}  {'#' * round(40 * share)}".rstrip()


def _times(report: Report) -> list[str]:
    # One bound for both columns, so that they compare.
    bound = min(report[name]["lower_bound_seconds"] for name in ("dynamic", "fixed"))
    columns = [
        {
            "simulated": title,
            "step": f"{run['step_seconds']:,.3f} s",
            "above the bound": f"{run['step_seconds'] / bound - 1 if bound else 0:.1%}",
            "idle": f"{run['idle_share']:.1%}",
            "  in the bubble": f"{run['bubble_share']:.1%}",
            "in transfers": f"{run['transfer_share']:.1%}",
            "padding": f"{run['padding_share']:.2%}",
            "rounds": f"{run['rounds']:,.1f}",
        }
        for title, run in (
            (_fixed_name(report), report["fixed"]),
            ("dynamic CP", report["dynamic"]),
        )
    ]
    rows = [row for row in columns[0] if "bubble" not in row or report["sync"] == "pipeline"]
    return [f"{row:<16}" + "".join(f"{column[row]:>15}" for column in columns) for row in rows]


def _fixed_name(report: Report) -> str:
    return f"fixed CP {report['fixed']['cp_sizes'][0]}"


def _verdict(report: Report) -> str:
    if report["worthwhile"]:
        return (
            f"Dynamic CP is {report['speedup']:.2f}× as fast as {_fixed_name(report)} (simulated)."
        )
    return (
        f"There is nothing to gain here: dynamic CP is {report['speedup']:.2f}× as fast as "
        f"{_fixed_name(report)} (simulated)."
    )
