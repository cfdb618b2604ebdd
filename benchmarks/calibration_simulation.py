"""Simulated: does a job that starts from wrong cost constants reach the right step time?

Ranks report times drawn from the true constants with noise, and the real calibrator fits them.
A proposal takes effect as late as it would behind a loader's prefetch. The final constants and
the true ones then plan the same further batches, and both plans are timed by the true ones.
"""

from __future__ import annotations

import argparse
from collections import deque
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from scheduler_service.calibration import Calibrator
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import DataSource, open_dataset
from scheduler_service.job import MicrobatchTiming, Progress
from scheduler_service.planning import (
    CostModel,
    Plan,
    Topology,
    microbatch_seconds,
    plan_batch,
    step_seconds,
)
from scheduler_service.planning.packs import microbatch_load

ADOPTION_DELAY = 4  # iterations: the report, two prefetched steps and the announcement


def misstated(cost: CostModel, factor: float) -> CostModel:
    """Attention cheaper and transfers dearer by `factor`."""
    return replace(
        cost,
        per_token_squared=cost.per_token_squared / factor,
        per_hop=cost.per_hop * factor,
        hop_per_token_in_node=cost.hop_per_token_in_node * factor,
        hop_per_token_across_nodes=cost.hop_per_token_across_nodes * factor,
    )


def simulated_timings(
    plan: Plan,
    lengths: np.ndarray,
    topology: Topology,
    truth: CostModel,
    noise: float,
    random: np.random.Generator,
) -> list[list[MicrobatchTiming]]:
    """Each rank's timings. Members wait for the last to arrive, and for exposed transfers."""
    no_wires = truth.without_transfers()
    clocks = np.zeros(topology.ranks)
    timings: list[list[MicrobatchTiming]] = [[] for _ in clocks]
    for mb in plan.microbatches:
        own, members = (
            lengths[list(mb.samples)].tolist(),
            range(mb.first_rank, mb.first_rank + mb.cp_size),
        )
        tokens, squares, *windows = (
            float(part[0]) for part in microbatch_load(own, mb.cp_size, topology, truth.window)
        )
        shape = (mb.round, mb.first_rank, mb.cp_size, int(tokens), squares)
        jitter = random.lognormal(sigma=noise)
        whole, compute = (
            jitter * microbatch_seconds(own, mb.first_rank, mb.cp_size, topology, cost)
            for cost in (truth, no_wires)
        )
        end = clocks[members].max() + whole
        for rank in members:
            waited = max(end - clocks[rank] - compute, 0.0)
            timings[rank].append(MicrobatchTiming(*shape, compute, waited, *windows))
        clocks[members] = end
    return timings


def calibrate(
    batches: list[np.ndarray],
    topology: Topology,
    truth: CostModel,
    belief: CostModel,
    noise: float,
    random: np.random.Generator,
) -> CostModel:
    """The constants in force after these iterations."""
    calibrator = Calibrator(topology, belief, topology.ranks)
    announced = deque([belief] * ADOPTION_DELAY)
    for iteration, lengths in enumerate(batches):
        plan = plan_batch(lengths, topology, announced.popleft())
        for rank, own in enumerate(
            simulated_timings(plan, lengths, topology, truth, noise, random)
        ):
            if reports := calibrator.collect(rank, rank, Progress(iteration, 0, 0, tuple(own))):
                calibrator.learn(reports)
        announced.append(calibrator.proposal or belief)
    return announced[0]


def mean_step(
    batches: list[np.ndarray], topology: Topology, belief: CostModel, truth: CostModel
) -> float:
    plans = ((plan_batch(lengths, topology, belief), lengths) for lengths in batches)
    return fmean(step_seconds(plan, lengths, topology, truth) for plan, lengths in plans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", type=Path, help="lengths (default: lognormal)")
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--global-batch-size", type=int, default=512)
    parser.add_argument("--seq-length", type=int, default=131_072, help="longer rows are cut")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--ring", choices=("flat", "two_level"), default="flat")
    options = parser.parse_args()
    pools = {path.stem: open_dataset(DataSource(str(path))).lengths for path in options.datasets}
    pools = pools or {"lognormal": 1 + np.random.default_rng(0).lognormal(7.5, 1.5, 100_000)}
    topology, truth = Topology(options.ranks, ring=options.ring), DEFAULT_COST

    print("simulated step time ÷ that with the true constants")
    print(f"{'lengths':14}{'attention':>10}{'transfers':>10}{'before':>8}{'after':>8}{'worst':>8}")
    for name, pool in pools.items():
        pool = np.minimum(pool, options.seq_length).astype(np.int64)
        for factor in (4, 0.25):
            before, after = [], []
            for seed in range(options.seeds):
                random = np.random.default_rng(seed)
                batches = list(
                    random.choice(pool, (options.iterations + 10, options.global_batch_size))
                )
                seen, later = batches[: options.iterations], batches[options.iterations :]
                wrong = misstated(truth, factor)
                fitted = calibrate(seen, topology, truth, wrong, options.noise, random)
                best = mean_step(later, topology, truth, truth)
                before.append(mean_step(later, topology, wrong, truth) / best)
                after.append(mean_step(later, topology, fitted, truth) / best)
            print(
                f"{name:14}{f'× {1 / factor:g}':>10}{f'× {factor:g}':>10}"
                f"{fmean(before):8.3f}{fmean(after):8.3f}{max(after):8.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
