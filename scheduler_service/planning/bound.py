"""A lower bound on the step time of any plan for a batch."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.cost import CostModel, Floats, Load, pack_seconds, tower_seconds

_TRAFFIC_WEIGHTS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.75)


def lower_bound_seconds(batch: Batch, cost: CostModel) -> float:
    """The larger of two times that no plan can beat.

    One is the total work divided evenly among the ranks. The other is the time of the slowest item,
    alone on the group that runs it fastest.

    The work leaves out transfers between a group's members, and a pipeline's bubble.
    """
    topology = batch.topology
    if topology.recompute_choices:
        work = _least_work_of_any_recompute(batch, cost)
    else:
        work = _total(_least_work(batch, cost), batch)
    traffic = cost.weight_traffic * _total(batch.bare.tokens, batch) / topology.max_tokens_per_rank
    spread = max(work, traffic) / (topology.ranks * topology.pipeline_stages)
    if not (images := batch.image_load):
        return max(spread, slowest_item_seconds(batch, cost))

    tower = _total(tower_seconds(images.patches, images.squares, cost), batch) / topology.ranks
    if topology.sync == "lockstep":  # the towers and the decoders take turns, so each has a bound
        decoder = replace(cost, per_patch=0, per_patch_squared=0)
        spread = max(spread, slowest_item_seconds(batch, decoder))
        tower = max(tower, tower_seconds(*images.evenest_share(topology.cp_sizes[-1]), cost).max())
    return max(spread + float(tower), slowest_item_seconds(batch, cost))


def slowest_item_seconds(batch: Batch, cost: CostModel) -> float:
    """The time of the slowest item, alone on its best group."""
    topology = batch.topology
    alone = [
        seconds_alone(batch, level, inner, cost)
        for level, size in enumerate(topology.cp_sizes)
        for inner in set(topology.inner_ring_sizes(size).values())
    ]
    return float(np.min(alone, axis=0).max())


def least_arithmetic_seconds(batch: Batch, cost: CostModel) -> float:
    """A looser bound, which is quick to find and holds for any token budget."""
    work = pack_seconds(batch.bare, 1, 1, replace(cost, per_microbatch=0, weight_traffic=0))
    return _total(work, batch) / (batch.topology.ranks * batch.topology.pipeline_stages)


def seconds_alone(batch: Batch, level: int, inner: int, cost: CostModel) -> Floats:
    """Each row's time as a pack of its own on `cp_sizes[level]` ranks; infinite if too long.

    Its images are taken to be shared out as evenly as their largest allows.
    """
    size = batch.topology.cp_sizes[level]
    load = batch.loads[level].padded(batch.topology.pack_unit(size))
    seconds = pack_seconds(load, size, inner, cost, batch.repeats(batch.choice[level]))
    if batch.image_load:
        seconds = seconds + tower_seconds(*batch.image_load.evenest_share(size), cost)
    return np.where(batch.fits[level], seconds, np.inf)


def _total(by_row: Floats, batch: Batch) -> float:
    return math.fsum(by_row[batch.row_of].tolist())  # NumPy's sum may differ from CPU to CPU


def _least_work(batch: Batch, cost: CostModel) -> Floats:
    """Rank-seconds that each row costs in any plan.

    That is its compute, plus a share of a microbatch's fixed costs in proportion to its tokens. The
    share is least in a full pack on the smallest group that holds the row.
    """
    cost = replace(cost.without_transfers(), weight_traffic=0)
    sizes = np.array(batch.topology.cp_sizes)[batch.fits.argmax(axis=0)]
    fixed = pack_seconds(batch.bare.times(0), sizes, sizes, cost)
    arithmetic = pack_seconds(batch.bare, 1, 1, replace(cost, per_microbatch=0))
    return arithmetic + fixed * batch.bare.tokens / batch.topology.max_tokens_per_rank


def _least_work_of_any_recompute(batch: Batch, cost: CostModel) -> float:
    """The sum of `_least_work`, with each row on its cheapest size and choice of recompute.

    More recompute costs more compute, but allows larger packs, which spread the fixed costs over
    more tokens. A pack takes the larger of its own work and `weight_traffic`, the time of FSDP's
    collectives. A maximum cannot be split among the pack's rows, but any weighted mean of the two
    can, and is no larger. So each weight gives a valid bound, and we return the highest. A weight
    above 0 helps only if small packs finish before their weights have been gathered.
    """
    topology, tokens = batch.topology, batch.bare.tokens
    own = replace(cost.without_transfers(), weight_traffic=0)
    budgets, repeats = np.array(topology.budgets), batch.repeats(np.arange(len(topology.budgets)))
    sizes = np.array(topology.cp_sizes)[:, None]
    nothing = Load(*np.zeros((4, 1)))
    fixed = pack_seconds(nothing, sizes, sizes, own, repeats) / budgets
    own = replace(own, per_microbatch=0)
    linear = pack_seconds(nothing._replace(tokens=np.ones(1)), 1, 1, own, repeats)
    per_token = fixed + linear  # by level and choice

    # Only the last choice, full recompute, repeats attention. So attention has two prices.
    own, ends = replace(own, per_token=0), (np.array([0]), np.array([len(budgets) - 1]))
    kept, repeated = (pack_seconds(batch.bare, 1, 1, own, batch.repeats(end)) for end in ends)
    attention = np.where(batch.choice < len(budgets) - 1, kept, repeated)

    def bound(weight: float) -> float:
        mean = (1 - weight) * per_token + weight * cost.weight_traffic / budgets
        # A row can be packed under its own least recompute or any greater one, so take the cheapest
        # of those. The padded column stands for a row that fits under none.
        mean = np.pad(mean, [(0, 0), (0, 1)], constant_values=np.inf)
        cheapest = np.minimum.accumulate(mean[:, ::-1], axis=1)[:, ::-1]
        work = np.take_along_axis(cheapest, batch.choice, 1) * tokens + (1 - weight) * attention
        return _total(work.min(axis=0), batch)

    waits = cost.weight_traffic > per_token[0, 0] * budgets[0]
    return max(map(bound, _TRAFFIC_WEIGHTS if waits else [0.0]))
