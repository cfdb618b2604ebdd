"""A batch, a topology and a cost model, in the form that kernels read."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import seconds_alone
from scheduler_service.planning.cost import CostModel, Floats, Ints, pack_seconds, window_seconds
from scheduler_service.planning.search.compiling import inlined
from scheduler_service.planning.search.records import Table, record, table
from scheduler_service.planning.search.tuning import Tuning, effort
from scheduler_service.planning.topology import Topology

NONE = -1
# Numba compiles a kernel once more for each plain constant that it is called with.
ZERO = cast(int, np.int64(0))
_ROUNDING = 1 + 1e-12  # the formula and its mirror may differ in their last digits


class Price:
    """The cost model for one kind of group: a size, in a node or not. Tokens are a whole pack's."""

    capacity: float
    pack_unit: float  # 0 if padded samples always add up to a multiple of it
    fixed: float
    per_token: float
    per_square: float  # in one step of the ring
    inner_hops: float
    inner_per_token: float
    outer_hops: float
    outer_per_token: float
    least: float


class Piece:
    """An item on one kind of group."""

    tokens: float
    squares: float
    window_seconds: float
    alone: float  # seconds as a pack of its own; infinite if it does not fit


class Pack:
    """A microbatch in the making, with the sums of its pieces."""

    round_number: int
    level: int
    cp_size: int
    first_rank: int
    price: int  # index into `Problem.prices`
    count: int
    tokens: float
    squares: float
    window_seconds: float
    seconds: float


class Facts:
    ranks: int
    ranks_per_node: int
    tokens_per_rank: int
    stages: int
    round_multiple: int
    idle_seconds: float
    bound: float
    effort: int  # steps of search to spend


class Problem(NamedTuple):
    lengths: Floats  # by item
    work: Floats  # by item: the rank-seconds that it should cost
    row_of: Ints
    pieces: Table[Piece]  # by price and row
    prices: Table[Price]
    price_at: Ints  # by level, and by the place of the group's first rank in its node
    cp_sizes: Ints  # by level
    facts: Facts
    tuning: Tuning

    def subset(self, items: Ints) -> Problem:
        return Problem(self.lengths[items], self.work[items], self.row_of[items], *self[3:])


class Packing(NamedTuple):
    """A solution. Packs with a `count` of zero are not part of it."""

    packs: Table[Pack]
    pack_of: Ints  # by item


def make_problem(batch: Batch, cost: CostModel, bound: float, **tuning: float) -> Problem:
    topology = batch.topology
    kinds: dict[tuple[int, int], int] = {}  # by level and inner ring
    places = min(topology.ranks, topology.ranks_per_node)
    price_at = np.zeros((len(topology.cp_sizes), places), np.int64)
    for level, size in enumerate(topology.cp_sizes):
        for place, inner in topology.inner_ring_sizes(size).items():
            price_at[level, place] = kinds.setdefault((level, inner), len(kinds))

    prices, pieces = table(Price, len(kinds)), table(Piece, len(kinds), len(batch.bare.tokens))
    work = np.full(len(batch.bare.tokens), np.inf)
    for (level, inner), index in kinds.items():
        size, load = topology.cp_sizes[level], batch.loads[level]
        prices[index] = _price(size, inner, topology, cost)
        pieces["tokens"][index], pieces["squares"][index] = load.tokens, load.squares
        pieces["window_seconds"][index] = window_seconds(load, size, inner, cost)
        pieces["alone"][index] = seconds_alone(batch, level, inner, cost) * _ROUNDING
        # An item should cost its share of a pack full of its like, on the best group for that.
        copies = np.maximum(topology.capacity(size) / load.tokens, 1)
        share = size * pack_seconds(load.times(copies), size, inner, cost) / copies
        work = np.where(batch.fits[level], np.minimum(work, share), work)

    facts = record(
        Facts,
        ranks=topology.ranks,
        ranks_per_node=topology.ranks_per_node,
        tokens_per_rank=topology.max_tokens_per_rank,
        stages=topology.pipeline_stages,
        round_multiple=topology.round_multiple,
        idle_seconds=cost.idle_seconds,
        bound=bound,
        effort=effort(len(batch.row_of)),
    )
    rows, sizes = batch.row_of, np.array(topology.cp_sizes)
    items = (batch.bare.tokens[rows], work[rows], rows)
    return Problem(*items, pieces, prices, price_at, sizes, facts, record(Tuning, **tuning))


def _price(size: int, inner: int, topology: Topology, cost: CostModel) -> Price:
    unit, hops = topology.pack_unit(size), size - 1
    moved = (cost.exchange_per_token_in_node, cost.exchange_per_token_across_nodes)[inner < size]
    return record(
        Price,
        capacity=topology.capacity(size),
        pack_unit=0 if unit == topology.sample_unit(size) else unit,
        fixed=cost.per_microbatch + hops * cost.per_hop + (hops > 0) * cost.per_exchange,
        per_token=(cost.per_token + moved * hops / size) / size,
        per_square=cost.per_token_squared / (size * size),
        inner_hops=inner - 1,
        inner_per_token=cost.hop_per_token_in_node / size,
        outer_hops=size // inner - 1,
        outer_per_token=cost.hop_per_token_across_nodes / size,
        least=cost.weight_traffic,
    )


@inlined
def seconds_with(price: Price, tokens: float, squares: float, window_seconds: float) -> float:
    """The mirror of `cost.pack_seconds`, with `_price`. Infinite if the tokens do not fit."""
    if tokens > price.capacity:
        return np.inf
    if price.pack_unit:
        tokens = np.ceil(tokens / price.pack_unit) * price.pack_unit
    step = price.per_square * squares
    lap = step + price.inner_hops * max(step, price.inner_per_token * tokens)
    ring = lap + price.outer_hops * max(lap, price.outer_per_token * tokens)
    return max(price.fixed + price.per_token * tokens + window_seconds + ring, price.least)


@inlined
def piece_of(problem: Problem, price: int, item: int) -> Piece:
    return problem.pieces[price, problem.row_of[item]]


@inlined
def price_of(problem: Problem, level: int, first_rank: int) -> int:
    return int(problem.price_at[level, first_rank % problem.facts.ranks_per_node])


@inlined
def place(problem: Problem, pack: Pack, level: int, first_rank: int) -> None:
    """Makes `pack` an empty pack on this group."""
    pack.level, pack.cp_size, pack.first_rank = level, problem.cp_sizes[level], first_rank
    pack.price, pack.count = price_of(problem, level, first_rank), 0
    pack.tokens = pack.squares = pack.window_seconds = pack.seconds = 0.0


@inlined
def seconds_adding(problem: Problem, pack: Pack, item: int) -> float:
    piece = piece_of(problem, pack.price, item)
    tokens, squares = pack.tokens + piece.tokens, pack.squares + piece.squares
    windows = pack.window_seconds + piece.window_seconds
    return seconds_with(problem.prices[pack.price], tokens, squares, windows)


@inlined
def add(problem: Problem, pack: Pack, item: int, sign: int) -> None:
    """Puts an item in (`sign` 1) or takes it out (-1). The pack's time is left to `retime`."""
    piece = piece_of(problem, pack.price, item)
    pack.count += sign
    pack.tokens += sign * piece.tokens
    pack.squares += sign * piece.squares
    pack.window_seconds += sign * piece.window_seconds


@inlined
def retime(problem: Problem, pack: Pack) -> None:
    price = problem.prices[pack.price]
    seconds = seconds_with(price, pack.tokens, pack.squares, pack.window_seconds)
    pack.seconds = seconds if pack.count else 0.0


def new_seed() -> Ints:
    return np.ones(1, np.int64)


@inlined
def uniform(seed: Ints) -> float:
    """The next number in [0, 1) from a linear congruential generator (Numerical Recipes')."""
    seed[0] = (seed[0] * 1664525 + 1013904223) & 0xFFFFFFFF
    return float(seed[0] / 2**32)


@inlined
def below(seed: Ints, count: int) -> int:
    return int(uniform(seed) * count)
