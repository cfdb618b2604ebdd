"""Seeded inputs. They use only `random()`, whose sequence Python keeps from release to release."""

import random
from dataclasses import replace

from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology

SYNCS = ("free", "lockstep", "pipeline")


def topology_for(sync, ranks, **fields):
    return Topology(ranks, sync=sync, pipeline_stages=4 if sync == "pipeline" else 1, **fields)


def long_tailed(seed, count, typical=1000, longest=65536):
    """Half the samples are below `typical`; one in a hundred is a hundred times that."""
    draw = random.Random(seed).random
    return [min(longest, 1 + int(typical * draw() / (1e-9 + draw()))) for _ in range(count)]


def lognormal(seed, count, longest=131072):
    """Around 2,000 tokens. A sum of twelve uniform draws stands in for a normal one."""
    draw = random.Random(seed).random
    normals = (sum(draw() for _ in range(12)) - 6 for _ in range(count))
    return [min(longest, 1 + int(2000 * 4**normal)) for normal in normals]


def odd_case(seed, sync):
    """Lengths, a topology and costs, with any mix of the optional constraints and zero costs."""
    draw = random.Random(seed).random

    def pick(*choices):
        return choices[int(draw() * len(choices))]

    while True:
        ranks = pick(1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 18, 24, 30, 40)
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        try:
            topology = Topology(
                ranks,
                ranks_per_node=pick(1, 2, 3, 4, 8),
                max_tokens_per_rank=pick(1, 2, 7, 10, 64, 100, 1023, 8192),
                sync=sync,
                pipeline_stages=pick(1, 2, 3, 8) if sync == "pipeline" else 1,
                min_cp_size=pick(1, 1, pick(*divisors)),
                max_cp_size=pick(None, None, pick(*divisors)),
                sample_multiple=pick(1, 1, 2, 3, 8),
                pack_multiple=pick(1, 1, 5, 16, 64),
                round_multiple=pick(1, 1, 2, 5),
                ring=pick("flat", "two_level"),
                allowed_cp_sizes=pick(None, None, tuple(n for n in divisors if draw() < 0.7)),
            )
            break
        except InputError:
            continue
    budget = topology.max_tokens_per_rank
    scales = (1 / budget, 0.1 / budget**2, 0.02, 0.005, 0.03 / budget, 0.1 / budget)
    zeros = pick(0, 0, 0.3, 0.7, 1)
    optional = (scales[1], *scales[4:], 0.01, *scales[4:], 0.3) if draw() < 0.5 else ()
    rates = [0 if draw() < zeros else s * pick(0.01, 1, 1, 100) for s in scales + optional]
    cost = CostModel(*rates[:6], pick(1, 5, budget), *rates[6:])
    top = pick(topology.max_sample_length, min(budget, topology.max_sample_length))
    shape = pick(
        lambda: top, lambda: 1, lambda: top * draw(), lambda: top * draw() * draw() * draw()
    )
    return [max(1, int(shape())) for _ in range(pick(1, 2, 3, 5, 9, 17, 30))], topology, cost


def odd_recompute_case(seed, sync):
    """An `odd_case` with any budgets, also useless and unordered ones, and any shares."""
    lengths, topology, cost = odd_case(seed, sync)
    draw, most = random.Random(-seed - 1).random, topology.max_tokens_per_rank
    budgets = [min(int(1.2 * most * draw()), most) * (draw() < 0.9) for _ in range(2 + seed % 5)]
    topology = replace(
        topology,
        recompute_budgets=sorted(budgets) if draw() < 0.7 else budgets,
        recompute_by_round=sync != "free" and draw() < 0.5,
    )
    parts, unpriced = ("layer", "attention", "transfer", "hop"), draw() < 0.1
    shares = {f"recompute_{part}_share": min(1.1 * draw(), 1) * (not unpriced) for part in parts}
    return lengths, topology, replace(cost, **shares)
