"""The figures of a dry run, as JSON values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from scheduler_service.cli.dry_run.comparison import Candidate, Comparison
from scheduler_service.costs.fitting import flags_of, what_would_fit
from scheduler_service.costs.memory import fits, memory_of, usable_bytes
from scheduler_service.costs.setup import Setup
from scheduler_service.data import Batch
from scheduler_service.data.length_counts import LengthCounts

Report = dict[str, Any]

_WORTHWHILE = 1.02  # a smaller gain is within the error of any cost model
LOSSES = ("truncated_tokens", "dropped_tokens", "dropped_rows", "split_rows")


def make_report(
    comparison: Comparison, batches: Sequence[Batch], longest: int, to_hold: int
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
        "sync": topology.sync,
        "pipeline_stages": topology.pipeline_stages,
        "ring": topology.ring,
        "cost": asdict(comparison.dynamic.cost),
        "memory": _memory(setup) | _remedies(setup, to_hold) if setup else None,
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
            **{name: sum(getattr(batch, name) for batch in batches) for name in LOSSES},
        },
        "dynamic": _figures(comparison, comparison.dynamic),
        "fixed": _figures(comparison, comparison.fixed),
        "speedup": comparison.speedup,
        "worthwhile": comparison.speedup >= _WORTHWHILE,
    }


def _figures(comparison: Comparison, run: Candidate) -> Report:
    topology, count = run.topology, len(run.plans)
    tokens: Counter[int] = Counter()
    mean_busy = most_busy = exposed = 0.0
    for iteration, plan in enumerate(run.plans):
        lengths, busy = comparison.batches[iteration], np.zeros(topology.ranks)
        for mb in plan.microbatches:
            tokens[mb.cp_size] += int(lengths[list(mb.samples)].sum())
            busy[mb.first_rank : mb.first_rank + mb.cp_size] += mb.predicted_seconds
            exposed += mb.cp_size * run.exposed_seconds(mb, lengths)
        mean_busy += float(busy.mean()) / topology.pipeline_stages / count
        most_busy += float(busy.max()) / topology.pipeline_stages / count
    step = run.step_seconds
    exposed /= topology.ranks * topology.pipeline_stages * count
    padding = sum(plan.padding_tokens for plan in run.plans)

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
        "padding_share": padding / (padding + tokens.total()),
        "rounds": sum(plan.rounds for plan in run.plans) / count,
        "tokens_by_cp_size": {str(size): tokens[size] for size in sorted(tokens)},
    }


def _memory(setup: Setup) -> Report:
    memory = memory_of(setup)
    return {
        **{f"{part}_bytes": size for part, size in asdict(memory).items()},
        "total_bytes": memory.total_bytes,
        "usable_bytes": usable_bytes(setup),
        "fits": fits(setup),
    }


def _choices(setup: Setup) -> Report:
    return {
        "sharding": setup.settings.sharding,
        "recompute": setup.settings.recompute,
        "max_tokens_per_rank": setup.topology.max_tokens_per_rank,
    }


def _remedies(setup: Setup, longest: int) -> Report:
    if fits(setup):
        return {"would_fit": []}
    return {
        "would_fit": [
            {"ranks": other.topology.ranks, **_choices(other), "flags": " ".join(flags_of(other))}
            for other in what_would_fit(setup, longest)
        ]
    }
