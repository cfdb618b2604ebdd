"""Time and memory to make one plan on one core, beside Megatron Core's if that is installed."""

from __future__ import annotations

import argparse
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from plan_inputs import COST, HAS_MEGATRON, draw_batches, megatron_scheduler, topology_for

from scheduler_service.costs import HARDWARE, MODELS, Settings
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import largest_budget, with_recompute_choices
from scheduler_service.costs.setup import Setup
from scheduler_service.planning import Topology, plan_batch, warm_up

SYNCS = ("free", "lockstep", "pipeline")


def seconds(plan: Callable[[list[int]], object], batches: list[list[int]]) -> float:
    times = []
    for lengths in batches:
        start = time.process_time()
        plan(lengths)
        times.append(time.process_time() - start)
    return median(times)


def with_planned_recompute(topology: Topology):
    """With the budgets of an 8B Llama that fills an H100 under FSDP, in whichever sync mode."""
    settings = Settings(sharding="fsdp", recompute_policy="planned")
    setup = Setup(MODELS["llama3-8b"], HARDWARE["h100"], settings, topology, "fa3")
    setup = with_recompute_choices(largest_budget(setup))
    cost = cost_of(replace(setup, settings=replace(settings, sharding="none")))
    return partial(plan_batch, topology=setup.topology, cost=cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="any dataset or file of lengths")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256, 1024, 4096])
    parser.add_argument("--samples-per-rank", type=int, default=16)
    parser.add_argument("--tokens-per-rank", type=int, default=8192)
    parser.add_argument("--longest", type=int, default=196608, help="cut longer rows to this")
    parser.add_argument("--iterations", type=int, default=3, help="the median is shown")
    parser.add_argument("--megatron-up-to", type=int, default=256, metavar="RANKS")
    args = parser.parse_args()

    start = time.process_time()
    warm_up()
    print(f"compiling or loading the search: {time.process_time() - start:.1f} s")
    rows = []
    for ranks in args.ranks:
        topologies = [topology_for(sync, ranks, args.tokens_per_rank) for sync in SYNCS]
        longest = min(args.longest, topologies[0].max_sample_length)
        batches = draw_batches(
            args.dataset, ranks * args.samples_per_rank, args.iterations, longest
        )
        planners = [partial(plan_batch, topology=t, cost=COST) for t in topologies]
        variants = {"one budget": planners}
        variants["planned recompute"] = list(map(with_planned_recompute, topologies))
        times = {name: [seconds(plan, batches) for plan in each] for name, each in variants.items()}
        rows.append((ranks, batches, times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # before torch is loaded
    print(f"peak memory of the process: {peak:.0f} MiB\n")

    print(f"| ranks | samples | with | {' | '.join(SYNCS)} | Megatron | ÷ our slowest |")
    print("| --- " * 8 + "|")
    for ranks, batches, times in rows:
        theirs = None
        if HAS_MEGATRON and ranks <= args.megatron_up_to:
            theirs = seconds(megatron_scheduler(ranks, args.tokens_per_rank), batches)
        for name, ours in times.items():
            cells = [f"{ranks:,}", f"{len(batches[0]):,}", name]
            cells += [f"{each * 1e3:,.0f} ms" for each in ours]
            if theirs:
                cells += [f"{theirs * 1e3:,.0f} ms", f"{theirs / max(ours):.1f}×"]
            else:
                cells += ["not run", ""]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
