"""The figures of a dry run, as JSON values and as tables for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from rich.console import Console, RenderableType
from rich.table import Column, Table

from scheduler_service.cli.dry_run.comparison import Candidate, CpComparison
from scheduler_service.costs.fitting import NO_REMEDY, flags_of, what_would_fit
from scheduler_service.costs.hardware import GIB
from scheduler_service.costs.memory import fits, memory_of, usable_bytes
from scheduler_service.costs.setup import Setup
from scheduler_service.data import Batch, Batches
from scheduler_service.data.length_counts import LengthCounts
from scheduler_service.data.sampling.batches import OVERLONG_COUNTS
from scheduler_service.planning.recompute import RECOMPUTE_KINDS

Report = dict[str, Any]

_WORTHWHILE = 1.02  # a smaller gain is within the error of any cost model


def make_report(
    comparison: CpComparison, batches: Sequence[Batch], longest: int, to_hold: int
) -> Report:
    """What `--json` prints. Times and rounds are means; other counts are totals.

    `longest` is the job's longest sample, and `to_hold` the tokens of that or of its longest pair.
    """
    counts = LengthCounts.of(np.concatenate(comparison.batches).astype(np.int32))
    topology, setup = comparison.dynamic.topology, comparison.dynamic.setup
    return {
        "simulated": True,
        "iterations": len(batches),
        "ranks": topology.ranks,
        "ranks_per_node": topology.ranks_per_node,
        "max_tokens_per_rank": topology.max_tokens_per_rank,
        "recompute_budgets": list(topology.recompute_budgets),
        "max_patches_per_rank": topology.max_patches_per_rank,
        "sync": topology.sync,
        "pipeline_stages": topology.pipeline_stages,
        "ring": topology.ring,
        "cost": asdict(comparison.dynamic.cost),
        "memory": _memory(setup, to_hold) if setup else None,
        "lengths": {
            "samples": int(counts.counts.sum()),
            "tokens": counts.tokens,
            **{f"p{percent}": counts.percentile(percent) for percent in (50, 90, 99)},
            "max": int(counts.lengths[-1]),
            "max_in_job": longest,
            "images": sum(plan.images for plan in comparison.dynamic.plans),
            "patches": sum(plan.patches for plan in comparison.dynamic.plans),
            "histogram": [
                {"up_to": bucket.up_to, "samples": bucket.rows, "tokens": bucket.tokens}
                for bucket in counts.histogram()
            ],
            **{name: sum(getattr(batch, name) for batch in batches) for name in OVERLONG_COUNTS},
        },
        "dynamic": _figures(comparison, comparison.dynamic),
        "fixed": _figures(comparison, comparison.fixed),
        "speedup": comparison.speedup,
        "worthwhile": comparison.speedup >= _WORTHWHILE,
        "recompute_speedup": comparison.recompute_speedup,
    }


def blend_report(batches: Batches, names: Sequence[str], iterations: int) -> Report:
    """What so many iterations take from each dataset."""
    uses, exact = batches._usage(iterations)
    total = sum(use.tokens for use in uses)
    datasets = [
        {"name": name, "token_share": use.tokens / total}
        | {key: getattr(use, key) for key in ("samples", "tokens", "epochs", "long_epochs")}
        for name, use in zip(names, uses, strict=True)
    ]
    return {"iterations": iterations, "exact": exact, "datasets": datasets}


def _figures(comparison: CpComparison, run: Candidate) -> Report:
    topology, count = run.topology, len(run.plans)
    tokens: Counter[int] = Counter()
    by_recompute: Counter[str] = Counter()
    mean_busy = most_busy = exposed = tower = 0.0
    for iteration, plan in enumerate(run.plans):
        lengths, busy = comparison.batches[iteration], np.zeros(topology.ranks)
        for mb in plan.microbatches:
            own = int(lengths[list(mb.samples)].sum())
            tokens[mb.cp_size] += own
            if mb.recompute is not None:
                by_recompute[mb.recompute.kind(plan.model_layers)] += own
            busy[mb.first_rank : mb.first_rank + mb.cp_size] += mb.predicted_seconds
            exposed += mb.cp_size * run.exposed_seconds(mb, lengths)
            tower += mb.cp_size * mb.tower_seconds / (topology.ranks * count)
        mean_busy += float(busy.mean()) / topology.pipeline_stages / count
        most_busy += float(busy.max()) / topology.pipeline_stages / count
    step = run.step_seconds
    exposed /= topology.ranks * topology.pipeline_stages * count
    padding = sum(plan.padding_tokens for plan in run.plans)
    shared = sum(plan.shared_tokens for plan in run.plans)

    def unused(seconds: float) -> float:
        return max(1 - seconds / step, 0.0) if step else 0.0

    return {
        "cp_sizes": list(topology.cp_sizes),
        "settings": _choices(run.setup) if run.setup else None,
        "step_seconds": step,
        "reduction_seconds": run.reduction_seconds,
        "lower_bound_seconds": sum(plan.lower_bound_seconds for plan in run.plans) / count,
        "idle_share": unused(mean_busy),
        "bubble_share": unused(most_busy) if topology.sync == "pipeline" else 0.0,
        "transfer_share": exposed / step if step else 0.0,
        "tower_share": tower / step if step else 0.0,
        "padding_share": padding / (padding + tokens.total() - shared),
        "shared_tokens": shared,
        "rounds": sum(plan.rounds for plan in run.plans) / count,
        "tokens_by_cp_size": {str(size): tokens[size] for size in sorted(tokens)},
        "tokens_by_recompute": {n: by_recompute[n] for n in RECOMPUTE_KINDS if n in by_recompute},
    }


def _memory(setup: Setup, longest: int) -> Report:
    memory, others = memory_of(setup), () if fits(setup) else what_would_fit(setup, longest)
    return {
        **{f"{part}_bytes": size for part, size in asdict(memory).items()},
        "total_bytes": memory.total_bytes,
        "usable_bytes": usable_bytes(setup),
        "fits": fits(setup),
        "would_fit": [
            {"ranks": other.topology.ranks, **_choices(other), "flags": " ".join(flags_of(other))}
            for other in others
        ],
    }


def _choices(setup: Setup) -> Report:
    return {
        "sharding": setup.settings.sharding,
        "recompute": setup.settings.policy is not None,
        "recompute_policy": setup.settings.policy,
        "max_tokens_per_rank": setup.topology.max_tokens_per_rank,
    }


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    parts = [_heading(report), *_blend(report["blend"]), _lengths(report["lengths"])]
    for part in (*parts, *_mixes(report), _times(report), *_memory_tables(report)):
        console.print(part)
        console.print()
    console.print(_verdict(report))
    if gain := report["recompute_speedup"]:
        console.print(f"Planned recompute is {gain:.2f}× as fast as full recompute (simulated).")
    if command := report.get("command"):
        console.print(f"\nThe fastest setting that fits:\n{command}")
        if problems := report["command_problems"]:
            console.print("\nDo not run this command as it stands:", *problems, sep="\n  - ")
    elif "command" in report:
        console.print(
            "\nThere is no command line for this: dyncp's trainer has tensor and pipeline "
            "parallelism only for its built-in model. Megatron Core has them for others."
        )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Labels come first, then figures; a column with no title holds bars."""
    columns = [
        Column(title, justify="right" if title and number else "left", overflow="fold")
        for number, title in enumerate(header)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def _share(share: float) -> tuple[str, str]:
    return f"{share:.1%}", "#" * round(40 * share)


def _heading(report: Report) -> RenderableType:
    stages = f" with {report['pipeline_stages']} stages" if report["sync"] == "pipeline" else ""
    lengths = report["lengths"]
    lines = [
        f"cluster  {report['ranks']:,} ranks, {report['ranks_per_node']} to a node, "
        f"{report['max_tokens_per_rank']:,} tokens each, sync {report['sync']}{stages}, "
        f"ring {report['ring']}",
        f"planned  {report['iterations']:,} iterations, {lengths['samples']:,} samples, "
        f"{lengths['tokens']:,} tokens",
        f"lengths  p50 {lengths['p50']:,}, p90 {lengths['p90']:,}, p99 {lengths['p99']:,}, "
        f"max {lengths['max']:,} (in the whole job: {lengths['max_in_job']:,})",
    ]
    if budgets := report["recompute_budgets"]:
        lines.insert(
            1,
            f"budgets  {budgets[0]:,} tokens a rank with no recompute, {budgets[-1]:,} with "
            f"keep-attention, {report['max_tokens_per_rank']:,} with full",
        )
    if lengths["images"]:
        room = f"; {report['max_patches_per_rank']:,} patches would fill a rank"
        lines.append(
            f"images   {lengths['images']:,}, of {lengths['patches']:,} patches"
            + (room if report["max_patches_per_rank"] else "")
        )
    if losses := [f"{lengths[n]:,} {n.replace('_', ' ')}" for n in OVERLONG_COUNTS if lengths[n]]:
        lines.append(f"too long {', '.join(losses)}")
    return "\n".join(lines)


def _blend(blend: Report) -> Iterator[Table]:
    """Left out for one dataset whose rows all have one weight."""
    datasets = blend["datasets"]
    weighted = any(each["long_epochs"] is not None for each in datasets)
    if len(datasets) == 1 and not weighted:
        return
    header = [f"in {blend['iterations']:,} iterations", "tokens" if blend["exact"] else "≈ tokens"]
    header += ["share", "epochs", *["of long rows"] * weighted]
    rows = (
        [
            *(each["name"], f"{each['tokens']:,}", f"{each['token_share']:.1%}"),
            *("" if n is None else f"{n:,.2f}" for n in (each["epochs"], each["long_epochs"])),
        ][: len(header)]
        for each in datasets
    )
    yield _table(header, rows)


def _lengths(lengths: Report) -> Table:
    rows = (
        (f"{row['up_to']:,}", f"{row['samples']:,}", *_share(row["tokens"] / lengths["tokens"]))
        for row in lengths["histogram"]
    )
    return _table(("length up to", "samples", "tokens", ""), rows)


def _mixes(report: Report) -> Iterator[Table]:
    total, dynamic = report["lengths"]["tokens"], report["dynamic"]
    titles = {"tokens_by_cp_size": "dynamic CP size", "tokens_by_recompute": "planned recompute"}
    for key, title in titles.items():
        if rows := [(name, *_share(tokens / total)) for name, tokens in dynamic[key].items()]:
            yield _table((title, "tokens", ""), rows)


def _times(report: Report) -> Table:
    # One bound for both columns, so that they compare.
    bound = min(report[name]["lower_bound_seconds"] for name in ("dynamic", "fixed"))

    def column(side: Report) -> dict[str, str]:
        cells = {
            "step": f"{side['step_seconds']:,.3f} s",
            "above the bound": f"{side['step_seconds'] / bound - 1 if bound else 0:.1%}",
            "idle": f"{side['idle_share']:.1%}",
            "  in the bubble": f"{side['bubble_share']:.1%}",
            "in transfers": f"{side['transfer_share']:.1%}",
            "padding": f"{side['padding_share']:.2%}",
            "rounds": f"{side['rounds']:,.1f}",
        }
        if any(report[name]["shared_tokens"] for name in ("dynamic", "fixed")):
            saved = side["shared_tokens"] / report["lengths"]["tokens"]
            cells["tokens saved by shared prefixes"] = f"{saved:.1%}"
        if report["lengths"]["images"]:
            cells["in the vision tower"] = f"{side['tower_share']:.1%}"
        if report["sync"] != "pipeline":
            del cells["  in the bubble"]
        if "command" in report:
            settings = side["settings"]
            cells["sharding"] = settings["sharding"]
            cells["recompute"] = settings["recompute_policy"] or "none"
            cells["tokens per rank"] = f"{settings['max_tokens_per_rank']:,}"
            cells["reduction, besides"] = f"{side['reduction_seconds']:,.3f} s"
        return cells

    fixed, dynamic = column(report["fixed"]), column(report["dynamic"])
    rows = ((name, fixed[name], dynamic[name]) for name in fixed)
    return _table(("simulated", _fixed_name(report), "dynamic CP"), rows)


def _memory_tables(report: Report) -> Iterator[RenderableType]:
    if not (memory := report["memory"]):
        return
    sizes = {name: f"{size / GIB:,.1f}" for name, size in memory.items() if name.endswith("_bytes")}
    rows = ((name.removesuffix("_bytes"), size) for name, size in sizes.items())
    yield _table(("memory per GPU, estimated", "GiB"), rows)
    if memory["fits"]:
        return
    fault = f"This job does not fit: it needs {sizes['total_bytes']} GiB of {sizes['usable_bytes']}"
    if not (others := memory["would_fit"]):
        yield f"{fault}, and {NO_REMEDY}."
        return
    where = "" if others[0]["ranks"] == report["ranks"] else f" on {others[0]['ranks']:,} ranks"
    lines = [f"{fault}. These would fit{where}; --recommend finds the fastest:"]
    yield "\n".join(lines + [f"  {other['flags']}" for other in others])


def _fixed_name(report: Report) -> str:
    return f"fixed CP {report['fixed']['cp_sizes'][0]}"


def _verdict(report: Report) -> str:
    gain = f"CP is {report['speedup']:.2f}× as fast as {_fixed_name(report)} (simulated)."
    if report["worthwhile"]:
        return f"Dynamic {gain}"
    return f"There is nothing to gain here: dynamic {gain}"
