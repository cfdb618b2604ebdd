"""Looks for better values of the search's `Tuning`, by simulated step time.

The batches are synthetic, so the public lengths on which the planner is scored play no part. Each
field in turn is tried lower and higher. A change is kept if it helps on the training batches and
also on as many validation batches, and the result is reported on a third set.
"""

from __future__ import annotations

import argparse
from statistics import geometric_mean

import numpy as np
from plan_inputs import COST, topology_for

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.planner import plan_tuned
from scheduler_service.planning.search.tuning import Tuning

CLIMBING = [
    "again_odds",
    "shared_odds_per_round",
    "most_shared_odds",
    "shared_level_odds",
    "quota_odds",
    "level_odds",
    "weight_odds",
]
# Shares of the effort are left out, since more is always better.
FIELDS = {
    "free": ["swap_odds", "swap_reach", "overrun", "final_overrun", "temperature", "work_penalty"],
    "lockstep": ["lockstep_tolerance", *CLIMBING],
    "pipeline": [
        "pipeline_tolerance",
        "lane_odds",
        "ramp_odds",
        "lane_gain",
        "mean_lane_weight",
        "first_ramp_share",
        "first_ramp_floor",
        "first_overhead_weight",
    ],
}


def synthetic(sync: str, seed: int, count: int) -> list[Batch]:
    """Lognormal lengths of many widths, on clusters of many sizes, with either ring."""
    random, batches = np.random.default_rng(seed), []
    for _ in range(count):
        ranks = int(random.choice([8, 12, 16, 32, 40, 48, 64, 96, 128]))
        topology = topology_for(sync, ranks, 8192, str(random.choice(["flat", "two_level"])))
        centre, width = random.uniform(6.5, 9), random.uniform(0.6, 1.7)
        lengths = 1 + random.lognormal(centre, width, ranks * int(random.choice([2, 4, 8, 16])))
        longest = min(topology.max_sample_length, 131072)
        batches.append(Batch(np.minimum(lengths, longest).astype(np.int64), topology, 0))
    return batches


def over_bound(batches: list[Batch], values: dict[str, float]) -> float:
    plans = [plan_tuned(batch, COST, **values) for batch in batches]
    return geometric_mean(plan.predicted_seconds / plan.lower_bound_seconds for plan in plans)


def neighbours(name: str, value: float, factor: float) -> list[float]:
    if name.endswith("_odds"):  # scaled as odds against, so that they stay below 1
        return [value * f / (1 - value + value * f) for f in (1 / factor, factor)]
    return [value / factor, value * factor]


def retune(sync: str, args: argparse.Namespace) -> None:
    training, validation, test = (synthetic(sync, args.seed + n, args.batches) for n in range(3))
    values: dict[str, float] = {}
    best = over_bound(training, values), over_bound(validation, values)
    for name in FIELDS[sync]:
        for value in neighbours(name, getattr(Tuning, name), args.factor):
            candidate = values | {name: float(f"{value:.2g}")}
            trained = over_bound(training, candidate)
            if trained < best[0] - args.least_gain:
                validated = over_bound(validation, candidate)
                if validated < best[1]:
                    values, best = candidate, (trained, validated)
    before = over_bound(test, {})
    after = over_bound(test, values) if values else before
    print(f"{sync}: {values or 'no change'}; step ÷ bound {before:.4f} → {after:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sync", nargs="+", choices=list(FIELDS), default=list(FIELDS))
    parser.add_argument("--batches", type=int, default=40, help="in each of the three sets")
    parser.add_argument("--factor", type=float, default=2.0, help="how far a value moves")
    parser.add_argument("--least-gain", type=float, default=1e-4, help="smaller ones are noise")
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()
    for sync in args.sync:
        retune(sync, args)


if __name__ == "__main__":
    main()
