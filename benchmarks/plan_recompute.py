"""Simulated step time under planned recompute, beside each single policy and beside fixed CP.

Every side runs FSDP at the largest token budget that its policy fits in an H100, and is planned
and priced with the costs derived for that policy.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np
from plan_inputs import draw_batches

from scheduler_service.costs import HARDWARE, MODELS, Settings
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import filled, with_recompute_choices
from scheduler_service.costs.settings import with_policy
from scheduler_service.costs.setup import Setup
from scheduler_service.planning import Topology, plan_batch
from scheduler_service.planning.group_sizes import divisors

COLUMNS = (
    "÷ bound",
    "over full",
    "over the best single policy",
    "over fixed CP, attention kept",
    "over fixed CP, planned",
)


def step_and_bound(setup: Setup, policy: str | None, batches, cp_size: int | None = None):
    """Means over the batches. Both are infinite if the longest sample does not fit."""
    topology = replace(setup.topology, min_cp_size=cp_size or 1, max_cp_size=cp_size)
    setup = filled(replace(setup, settings=with_policy(setup.settings, policy), topology=topology))
    if setup is None or setup.topology.max_sample_length < max(map(max, batches)):
        return np.inf, np.inf
    setup = with_recompute_choices(setup)
    plans = [plan_batch(lengths, setup.topology, cost_of(setup)) for lengths in batches]
    return mean(p.predicted_seconds for p in plans), mean(p.lower_bound_seconds for p in plans)


def ratios(setup: Setup, batches) -> list[float]:
    planned, bound = step_and_bound(setup, "planned", batches)
    single = [step_and_bound(setup, p, batches)[0] for p in ("full", "keep-attention", None)]
    fixed = [
        min(step_and_bound(setup, policy, batches, n)[0] for n in divisors(setup.topology.ranks))
        for policy in ("keep-attention", "planned")
    ]
    return [planned / bound, *(step / planned for step in (single[0], min(single), *fixed))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="DATASET:SAMPLES_PER_RANK")
    parser.add_argument("--models", nargs="+", default=["qwen3-8b", "llama3-8b"], choices=MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 16])
    parser.add_argument("--kernel", default="fa3")
    parser.add_argument("--longest", type=int, default=131072, help="cut longer rows to this")
    parser.add_argument("--iterations", type=int, default=5)
    args = parser.parse_args()

    print(f"Simulated.\n\n| model | GPUs | lengths | samples | {' | '.join(COLUMNS)} |")
    print("| --- " * (4 + len(COLUMNS)) + "|")
    table = []
    for model in args.models:
        for ranks in args.ranks:
            topology = Topology(ranks, sync="lockstep", ring="two_level")
            settings = Settings(sharding="fsdp")
            setup = Setup(MODELS[model], HARDWARE["h100"], settings, topology, args.kernel)
            for workload in args.workloads:
                path, per_rank = workload.rsplit(":", 1)
                samples = ranks * int(per_rank)
                batches = draw_batches(path, samples, args.iterations, args.longest)
                table.append(ratios(setup, batches))
                print_row([model, ranks, Path(path).stem, samples], table[-1])
    print_row(["geometric mean", "", "", ""], map(geometric_mean, np.transpose(table)))
    print_row(["least", "", "", ""], np.min(table, axis=0))


def print_row(labels, cells) -> None:
    print(f"| {' | '.join([*map(str, labels), *(f'{x:.3f}' for x in cells)])} |", flush=True)


if __name__ == "__main__":
    main()
