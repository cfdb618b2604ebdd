"""CPU time and memory of extreme planning calls, beside `planning_demand`'s upper estimates."""

from __future__ import annotations

import time
import tracemalloc
from dataclasses import replace

import numpy as np
from plan_inputs import COST

from scheduler_service.planning import Prefixes, Topology, plan_batch, warm_up
from scheduler_service.planning.demand import planning_demand

DEEP = {"sync": "pipeline", "pipeline_stages": 1024, "round_multiple": 1024}
PIPELINE = {"sync": "pipeline", "pipeline_stages": 8}
PLANNED = {"max_tokens_per_rank": 2**16, "recompute_budgets": range(1024, 2**16, 64)}
SHARES = {"recompute_layer_share": 0.2, "recompute_attention_share": 0.2}
TAIL = np.minimum(1 + np.random.default_rng(0).lognormal(7.5, 1.5, 65_536), 2**17).astype(int)
CASES = {
    "3 lengths, 1,024 stages": ([5, 6, 7], Topology(8192, **DEEP), None),
    "40 lengths, 1,024 stages": (TAIL[:40], Topology(64, **DEEP), None),
    "3 lengths, a million ranks": ([5, 6, 7], Topology(2**20), None),
    "every sample on a huge ring": ([3] * 512, Topology(65_521, max_tokens_per_rank=2), None),
    "a pack for each sample": ([8191] * 50_000, Topology(1024), None),
    "a round for each sample": ([8191] * 5_000, Topology(1, **PIPELINE), None),
    "short rows": (np.arange(500_000) % 7 + 1, Topology(4), None),
    "a long tail": (TAIL, Topology(4096), None),
    "a long tail in pairs": (TAIL, Topology(4096, **PIPELINE), np.arange(len(TAIL)) // 2),
    "planned recompute, 8 ranks": (TAIL[:60_000], Topology(8, sync="lockstep", **PLANNED), None),
    "planned recompute, 4,096 ranks": (TAIL, Topology(4096, **PLANNED), None),
    "a long tail with shared prefixes": (TAIL + 2048, Topology(4096, sync="lockstep"), None),
}


def one_tree(samples: int) -> Prefixes:
    """A system prompt of 1,024 tokens, and prompts as long with 8 answers each."""
    return Prefixes(range(samples), [0] + [2048 if n % 8 else 1024 for n in range(1, samples)])


def main() -> None:
    warm_up()
    print("| call | seconds | estimate | MiB | estimate |\n" + "| --- " * 5 + "|")
    for name, (lengths, topology, ties) in CASES.items():
        cost = replace(COST, **SHARES) if topology.recompute_budgets else COST
        shares = "shared prefixes" in name
        prefixes = one_tree(len(lengths)) if shares else None
        start = time.process_time()
        plan_batch(lengths, topology, cost, ties, prefixes=prefixes)
        seconds = time.process_time() - start
        tracemalloc.start()  # in a second call, since it slows Python down
        plan_batch(lengths, topology, cost, ties, prefixes=prefixes)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        most = planning_demand(len(lengths), int(np.sum(lengths)), topology, shares)
        cells = (seconds, most.cpu_seconds, peak / 2**20, most.memory_bytes / 2**20)
        print(f"| {name} | " + " | ".join(f"{cell:,.1f}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    main()
