"""A dry run's report, for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table

from scheduler_service.cli.dry_run.report import LOSSES, Report
from scheduler_service.costs.fitting import NO_REMEDY
from scheduler_service.costs.hardware import GIB


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    parts = [_heading(report), _lengths(report["lengths"]), _mix(report), _times(report)]
    for part in (*parts, *_memory(report)):
        console.print(part)
        console.print()
    console.print(_verdict(report))
    if command := report.get("command"):
        console.print(f"\nThe fastest setting that fits:\n{command}")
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
    if losses := [f"{lengths[n]:,} {n.replace('_', ' ')}" for n in LOSSES if lengths[n]]:
        lines.append(f"too long {', '.join(losses)}")
    return "\n".join(lines)


def _lengths(lengths: Report) -> Table:
    rows = (
        (f"{row['up_to']:,}", f"{row['samples']:,}", *_share(row["tokens"] / lengths["tokens"]))
        for row in lengths["histogram"]
    )
    return _table(("length up to", "samples", "tokens", ""), rows)


def _mix(report: Report) -> Table:
    total, by_size = report["lengths"]["tokens"], report["dynamic"]["tokens_by_cp_size"]
    rows = ((size, *_share(tokens / total)) for size, tokens in by_size.items())
    return _table(("dynamic CP size", "tokens", ""), rows)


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
        if report["sync"] != "pipeline":
            del cells["  in the bubble"]
        if "command" in report:
            settings = side["settings"]
            cells["sharding"] = settings["sharding"]
            cells["recompute"] = "yes" if settings["recompute"] else "no"
            cells["tokens per rank"] = f"{settings['max_tokens_per_rank']:,}"
            cells["reduction, besides"] = f"{side['reduction_seconds']:,.3f} s"
        return cells

    fixed, dynamic = column(report["fixed"]), column(report["dynamic"])
    rows = ((name, fixed[name], dynamic[name]) for name in fixed)
    return _table(("simulated", _fixed_name(report), "dynamic CP"), rows)


def _memory(report: Report) -> Iterator[RenderableType]:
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
