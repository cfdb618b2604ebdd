"""Simulated step time of our plans, beside the lower bound, fixed CP and Megatron Core's plans.

Megatron's dynamic scheduler is included if megatron-core is installed. In a pipeline it gets the
best of four token budgets, since it cannot shorten its rounds by itself.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np
from plan_inputs import COST, HAS_MEGATRON, as_plan, draw_batches, megatron_scheduler, topology_for

from scheduler_service.cli.dry_run.comparison import Candidate, Workload, compare
from scheduler_service.planning import Topology, step_seconds
from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import lower_bound_seconds

SYNCS = ("free", "lockstep", "pipeline")


def mean_step(plans, batches, topology: Topology) -> float:
    pairs = zip(plans, batches, strict=True)
    return mean(step_seconds(plan, lengths, topology, COST) for plan, lengths in pairs)


def megatron_steps(batches, ranks: int, budget: int) -> dict[str, float]:
    steps = dict.fromkeys(SYNCS, np.inf)
    for quarters in (4, 3, 2, 1):
        tokens = budget * quarters // 4
        if max(map(max, batches)) <= Topology(ranks, 8, tokens).max_sample_length:
            plans = [as_plan(rounds) for rounds in map(megatron_scheduler(ranks, tokens), batches)]
            for sync in SYNCS if quarters == 4 else ["pipeline"]:
                step = mean_step(plans, batches, topology_for(sync, ranks, budget))
                steps[sync] = min(steps[sync], step)
    return steps


def ratios(batches, topology: Topology, skew: float, megatron: float) -> list[float]:
    """Our step over the bound; the best fixed size's and Megatron's steps over ours."""
    believed = replace(COST, per_token_squared=COST.per_token_squared * skew)
    arrays = [np.array(lengths) for lengths in batches]
    both = compare(Workload(arrays, (max(map(max, batches)),)), Candidate(topology, believed))
    ours = mean_step(both.dynamic.plans, batches, topology)
    fixed = mean_step(both.fixed.plans, batches, topology)
    bound = mean(lower_bound_seconds(Batch(each, topology, 0), COST) for each in arrays)
    return [ours / bound, fixed / ours, *([megatron / ours] if HAS_MEGATRON else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="+", metavar="DATASET:RANKS:SAMPLES", help="such as chat.parquet:64:256"
    )
    parser.add_argument("--tokens-per-rank", type=int, default=8192)
    parser.add_argument("--longest", type=int, default=131072, help="cut longer rows to this")
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument(
        "--skew", type=float, default=1.0, help="misstate attention's cost to our planner by this"
    )
    parser.add_argument(
        "--ring", choices=("flat", "two_level"), default="flat", help="ours; Megatron's is flat"
    )
    args = parser.parse_args()

    titles = ["÷ bound", "gain over fixed", *(["over Megatron"] if HAS_MEGATRON else [])]
    print(f"Simulated; each cell is {', '.join(titles)}.\n")
    print(f"| lengths | ranks | samples | {' | '.join(SYNCS)} |\n" + "| --- " * 6 + "|")
    table = []
    for workload in args.workloads:
        path, ranks, samples = workload.rsplit(":", 2)
        topologies = [
            topology_for(sync, int(ranks), args.tokens_per_rank, args.ring) for sync in SYNCS
        ]
        longest = min(args.longest, topologies[0].max_sample_length)
        batches = draw_batches(path, int(samples), args.iterations, longest)
        theirs = megatron_steps(batches, int(ranks), args.tokens_per_rank) if HAS_MEGATRON else {}
        table.append([ratios(batches, t, args.skew, theirs.get(t.sync, 0.0)) for t in topologies])
        print_row([Path(path).stem, ranks, samples], table[-1])
    print_row(["geometric mean", "", ""], np.apply_along_axis(geometric_mean, 0, np.array(table)))


def print_row(labels: list[str], cells) -> None:
    texts = [", ".join([f"{bound:.3f}", *(f"{x:.2f}×" for x in gains)]) for bound, *gains in cells]
    print(f"| {' | '.join(labels + texts)} |", flush=True)


if __name__ == "__main__":
    main()
