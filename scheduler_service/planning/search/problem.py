"""A batch, a topology and a cost model, in the form that kernels read."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import seconds_alone
from scheduler_service.planning.cost import (
    CostModel,
    Floats,
    Ints,
    pack_seconds,
    rates_of,
    tower_seconds,
    window_seconds,
)
from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.records import Table, record, table
from scheduler_service.planning.search.tuning import Tuning, effort

NONE = -1
# Numba compiles a function again for each literal argument that it is called with. These NumPy
# scalars are not literals.
ZERO = cast(int, np.int64(0))
YES, NO = cast(bool, np.True_), cast(bool, np.False_)
_ROUNDING = 1 + 1e-12  # the formula and its mirror may differ in their last digits


class Price:
    """The cost model for one kind of group under one choice of recompute.

    A kind of group is a size with an inner ring. Tokens are those of a whole pack.
    """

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
    is_last: bool  # whether this is the kind's last choice, which `Detail.last_seconds` is for
    usual: int  # the kind's choice under which a full pack of typical items costs least per token
    per_patch: float
    per_patch_squared: float
    patch_capacity: float  # the group's `max_patches_per_rank` together; infinite if there is none
    cp_size: float


class Piece:
    """An item on one kind of group."""

    tokens: float
    squares: float
    window_seconds: float
    alone: float  # seconds as a pack of its own; infinite if it does not fit


class Detail:
    """The rest of a `Piece`. A plain search never reads it, so it stays out of cache."""

    last_seconds: float  # added to `window_seconds` under the last choice, which repeats attention
    choice: int  # the least that holds it
    work: float  # the rank-seconds that it costs in a pack full of equal items
    patches: float
    patch_squares: float
    largest_image: float


class Pack:
    """A microbatch that is being filled, with the sums of its items' `Piece` fields.

    It takes the cheapest of its prices that holds its tokens.
    """

    round_number: int
    level: int
    cp_size: int
    first_rank: int
    kind: int
    price: int  # the index into `Problem.prices` of its first choice,
    last_price: int  # and of its last
    count: int
    tokens: float
    squares: float
    window_seconds: float
    last_seconds: float
    seconds: float
    patches: float
    patch_squares: float
    # The two highest `Detail.largest_image`. Once items have been taken out, these may be too high.
    largest_image: float
    next_image: float
    tower_seconds: float  # a part of `seconds`; 0 unless `Facts.towers_meet`


class Facts:
    ranks: int
    ranks_per_node: int
    tokens_per_rank: int  # under the usual choice
    stages: int
    round_multiple: int
    idle_seconds: float
    bound: float
    effort: int  # steps of search to spend
    choices: int  # of recompute; 1 unless it is planned
    by_round: bool  # whether all packs of a round must take the same choice
    has_images: bool
    plain: bool  # one choice and no images, so that a `Piece` and one price give a pack's time
    towers_meet: bool  # whether every rank waits for the slowest vision tower of its round


class Problem(NamedTuple):
    lengths: Floats  # by item
    work: Floats  # by item: the rank-seconds that it should cost
    row_of: Ints
    pieces: Table[Piece]  # by kind and row, with a last row that adds nothing to a pack
    details: Table[Detail]  # likewise
    prices: Table[Price]  # each kind's choices, one kind after another
    kind_at: Ints  # by level, and by the index of the group's first rank in its node
    cp_sizes: Ints  # by level
    empty: Pack
    facts: Facts
    tuning: Tuning

    def subset(self, items: Ints) -> Problem:
        return Problem(self.lengths[items], self.work[items], self.row_of[items], *self[3:])

    def price(self, level: int, choice: int) -> Price:
        """The price of the level's first group under one choice of recompute; -1 is the last."""
        choices = self.facts.choices
        return self.prices[int(self.kind_at[level, 0] * choices + choice % choices)]


class Packing(NamedTuple):
    """A solution. Packs with a `count` of zero are not part of it."""

    packs: Table[Pack]
    pack_of: Ints  # by item


def make_problem(
    batch: Batch, cost: CostModel, bound: float, effort_share: float = 1.0, **tuning: float
) -> Problem:
    """The search will spend `effort_share` of the effort that a batch of this size deserves."""
    topology, rows = batch.topology, batch.row_of
    kinds: dict[tuple[int, int], int] = {}  # by level and inner ring
    per_node = min(topology.ranks, topology.ranks_per_node)
    kind_at = np.zeros((len(topology.cp_sizes), per_node), np.int64)
    for level, size in enumerate(topology.cp_sizes):
        for index, inner in topology.inner_ring_sizes(size).items():
            kind_at[level, index] = kinds.setdefault((level, inner), len(kinds))

    choices = len(topology.budgets)
    prices = table(Price, len(kinds) * choices)
    pieces = table(Piece, len(kinds), batch.rows + 1)
    details = table(Detail, len(kinds), batch.rows + 1)
    for (level, inner), kind in kinds.items():
        own = prices[kind * choices : (kind + 1) * choices]
        _fill_prices(own, batch, level, inner, cost)
        for name, values in _piece_columns(own, batch, level, inner, cost).items():
            (pieces if name in Piece.__annotations__ else details)[name][kind, :-1] = values

    facts = record(
        Facts,
        ranks=topology.ranks,
        ranks_per_node=topology.ranks_per_node,
        tokens_per_rank=topology.budgets[prices[0].usual],
        stages=topology.pipeline_stages,
        round_multiple=topology.round_multiple,
        idle_seconds=cost.idle_seconds,
        bound=bound,
        effort=effort_share * effort(len(rows)),
        choices=choices,
        by_round=topology.recompute_by_round and choices > 1,
        has_images=bool(batch.images),
        plain=choices == 1 and not batch.images,
        towers_meet=bool(batch.images) and topology.sync == "lockstep",
    )
    return Problem(
        lengths=batch.bare.tokens[rows],
        work=details["work"].min(axis=0)[rows],
        row_of=rows,
        pieces=pieces,
        details=details,
        prices=prices,
        kind_at=kind_at,
        cp_sizes=np.array(topology.cp_sizes),
        empty=record(Pack),
        facts=facts,
        tuning=record(Tuning, **tuning),
    )


def _fill_prices(
    prices: Table[Price], batch: Batch, level: int, inner: int, cost: CostModel
) -> None:
    topology, size = batch.topology, batch.topology.cp_sizes[level]
    unit, hops, choices = topology.pack_unit(size), size - 1, np.arange(len(prices))
    capacity = size * np.array(topology.budgets) // unit * unit
    rates = rates_of(cost, batch.repeats(choices))
    moved = (rates.exchange_per_token_in_node, rates.exchange_per_token_across_nodes)[inner < size]
    columns = {
        "capacity": capacity,
        "pack_unit": 0 if unit == topology.sample_unit(size) else unit,
        "fixed": rates.per_microbatch + hops * rates.per_hop + (hops > 0) * rates.per_exchange,
        "per_token": (rates.per_token + moved * hops / size) / size,
        "per_square": rates.per_token_squared / (size * size),
        "inner_hops": inner - 1,
        "inner_per_token": rates.hop_per_token_in_node / size,
        "outer_hops": size // inner - 1,
        "outer_per_token": rates.hop_per_token_across_nodes / size,
        "least": rates.weight_traffic,
        "is_last": choices == choices[-1],
        "per_patch": cost.per_patch,
        "per_patch_squared": cost.per_patch_squared,
        "patch_capacity": size * topology.max_patches_per_rank or np.inf,
        "cp_size": size,
    }
    for name, values in columns.items():
        prices[name][:] = values
    if len(prices) > 1:
        typical = batch.loads[level].take(batch.row_of[[len(batch.row_of) // 2]])
        copies = np.maximum(capacity, 1) / typical.tokens
        full = pack_seconds(typical.times(copies), size, inner, cost, batch.repeats(choices))
        prices["usual"][:] = np.argmin(np.where(capacity > 0, full / copies, np.inf))


def _piece_columns(
    prices: Table[Price], batch: Batch, level: int, inner: int, cost: CostModel
) -> dict[str, NDArray[Any]]:
    """The fields of `Piece` and `Detail`, for each row."""
    size, load = batch.topology.cp_sizes[level], batch.loads[level]
    choice = np.clip(batch.choice[level], prices["usual"][0], len(prices) - 1)
    capacity, images = prices["capacity"][choice], batch.image_load
    patch_share = images.patches / prices["patch_capacity"][0] if images else 0
    copies = np.maximum(capacity / (load.tokens + capacity * patch_share), 1)
    full = pack_seconds(load.times(copies), size, inner, cost, batch.repeats(choice))
    of_images = {}
    if images:
        full = full + tower_seconds(*images.times(copies).evenest_share(size), cost)
        of_images = dict(zip(("patches", "patch_squares", "largest_image"), images, strict=True))
    first, last = (batch.repeats(np.array([end])) for end in (0, len(prices) - 1))
    windows = window_seconds(load, size, inner, cost, first)
    return {
        "tokens": load.tokens,
        "squares": load.squares,
        "window_seconds": windows,
        "alone": seconds_alone(batch, level, inner, cost) * _ROUNDING,
        "last_seconds": window_seconds(load, size, inner, cost, last) - windows,
        "choice": batch.choice[level],
        "work": np.where(batch.fits[level], size * full / copies, np.inf),
        **of_images,
    }


@inlined
def seconds_with(price: Price, tokens: float, squares: float, window_seconds: float) -> float:
    """The Numba copy of `cost.pack_seconds`. It is infinite if the tokens do not fit.

    `_fill_prices` holds the part of the formula that does not depend on the pack.
    """
    if tokens > price.capacity:
        return np.inf
    if price.pack_unit:
        tokens = np.ceil(tokens / price.pack_unit) * price.pack_unit
    step = price.per_square * squares
    lap = step + price.inner_hops * max(step, price.inner_per_token * tokens)
    ring = lap + price.outer_hops * max(lap, price.outer_per_token * tokens)
    return max(price.fixed + price.per_token * tokens + window_seconds + ring, price.least)


@inlined
def _tower_seconds(price: Price, patches: float, squares: float, largest: float) -> float:
    """The Numba copy of `cost.tower_seconds`, for `ImageLoad.evenest_share`.

    Sums cannot tell what the busiest member really gets, so the finished plan is timed again.
    """
    linear, square = max(patches / price.cp_size, largest), squares / price.cp_size
    return price.per_patch * linear + price.per_patch_squared * max(square, largest * largest)


@inlined
def _charged_tokens(price: Price, tokens: float, patches: float, largest: float) -> float:
    """The Numba copy of `topology.charged_tokens`, without its last rounding."""
    if price.pack_unit:
        tokens = np.ceil(tokens / price.pack_unit) * price.pack_unit
    left = 1 - (patches + (price.cp_size - 1) * largest) / price.patch_capacity
    return tokens / left if left > 0 else np.inf


@kernel
def _seconds_choosing(
    prices: Table[Price], first: int, last: int, pack: Pack, piece: Piece, detail: Detail
) -> float:
    """The time of a pack with one more piece, at the first of these prices that holds it.

    It is a real call, so that the inner loops of a plain search stay small.
    """
    tokens = charged = pack.tokens + piece.tokens
    tower, patches = 0.0, pack.patches + detail.patches
    if patches:
        largest = max(pack.largest_image, detail.largest_image)
        squares = pack.patch_squares + detail.patch_squares
        tower = _tower_seconds(prices[first], patches, squares, largest)
        charged = _charged_tokens(prices[first], tokens, patches, largest)
        if charged > prices[last].capacity:
            return np.inf
    if charged > prices[first].capacity:
        while first < last:
            middle = (first + last) >> 1
            is_over = charged > prices[middle].capacity
            first, last = (middle + 1 if is_over else first), (last if is_over else middle)
    price, windows = prices[first], pack.window_seconds + piece.window_seconds
    windows += price.is_last * (pack.last_seconds + detail.last_seconds)
    return seconds_with(price, tokens, pack.squares + piece.squares, windows) + tower


@inlined
def seconds_adding(problem: Problem, pack: Pack, item: int, plain: bool) -> float:
    """The time of `pack` with an item in it too; infinite if that does not fit.

    `plain` is that of `Facts`. An inner loop passes a constant, to spare the test.
    """
    piece = piece_of(problem, pack.kind, item)
    if plain:
        tokens, squares = pack.tokens + piece.tokens, pack.squares + piece.squares
        windows = pack.window_seconds + piece.window_seconds
        return seconds_with(problem.prices[pack.price], tokens, squares, windows)
    detail = detail_of(problem, pack.kind, item)
    return _seconds_choosing(problem.prices, pack.price, pack.last_price, pack, piece, detail)


@inlined
def seconds_alone_under(problem: Problem, kind: int, item: int, choice: int) -> float:
    """`Piece.alone`, if the pack must take this choice of recompute."""
    piece, detail = piece_of(problem, kind, item), detail_of(problem, kind, item)
    price = kind * problem.facts.choices + choice
    return _seconds_choosing(problem.prices, price, price, problem.empty, piece, detail) * _ROUNDING


@inlined
def piece_of(problem: Problem, kind: int, item: int) -> Piece:
    return problem.pieces[kind, problem.row_of[item]]


@inlined
def detail_of(problem: Problem, kind: int, item: int) -> Detail:
    return problem.details[kind, problem.row_of[item]]


@inlined
def kind_of(problem: Problem, level: int, first_rank: int) -> int:
    return int(problem.kind_at[level, first_rank % problem.facts.ranks_per_node])


@inlined
def place(problem: Problem, pack: Pack, level: int, first_rank: int) -> None:
    """Makes `pack` an empty pack on this group, free to take any choice of recompute."""
    pack.level, pack.cp_size, pack.first_rank = level, problem.cp_sizes[level], first_rank
    pack.kind, pack.count = kind_of(problem, level, first_rank), 0
    pack.price = pack.kind * problem.facts.choices
    pack.last_price = pack.price + problem.facts.choices - 1
    pack.tokens = pack.squares = pack.window_seconds = pack.last_seconds = pack.seconds = 0.0
    pack.patches = pack.patch_squares = pack.tower_seconds = 0.0
    pack.largest_image = pack.next_image = 0.0


@inlined
def add(problem: Problem, pack: Pack, item: int, sign: int) -> None:
    """Puts an item in (`sign` 1) or takes it out (-1). The pack's time is left to `retime`."""
    piece = piece_of(problem, pack.kind, item)
    pack.count += sign
    pack.tokens += sign * piece.tokens
    pack.squares += sign * piece.squares
    pack.window_seconds += sign * piece.window_seconds
    if not problem.facts.plain:
        detail = detail_of(problem, pack.kind, item)
        pack.last_seconds += sign * detail.last_seconds
        if detail.patches:
            pack.patches += sign * detail.patches
            pack.patch_squares += sign * detail.patch_squares
            if sign > 0:
                note_image(pack, detail.largest_image)
            elif detail.largest_image >= pack.largest_image:
                pack.largest_image = pack.next_image
            pack.largest_image = min(pack.largest_image, pack.patches)
            pack.next_image = min(pack.next_image, pack.largest_image)


@inlined
def note_image(pack: Pack, patches: float) -> None:
    pack.next_image = max(pack.next_image, min(pack.largest_image, patches))
    pack.largest_image = max(pack.largest_image, patches)


@inlined
def retime(problem: Problem, pack: Pack) -> None:
    prices = problem.prices
    if problem.facts.plain:
        seconds = seconds_with(prices[pack.price], pack.tokens, pack.squares, pack.window_seconds)
    else:
        piece, detail = problem.pieces[0, -1], problem.details[0, -1]
        seconds = _seconds_choosing(prices, pack.price, pack.last_price, pack, piece, detail)
        if problem.facts.towers_meet:
            price, largest = prices[pack.price], pack.largest_image
            pack.tower_seconds = _tower_seconds(price, pack.patches, pack.patch_squares, largest)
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
