"""A batch, a topology and a cost model, in the form that kernels read.

Samples are numbered from the longest. A level is an index into `topology.cp_sizes`. Token counts
are floats, which hold them exactly and do not overflow when squared.
"""

from __future__ import annotations

from dataclasses import astuple
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from scheduler_service.planning.bound import least_work
from scheduler_service.planning.cost import CostModel
from scheduler_service.planning.search.compiling import inlined
from scheduler_service.planning.topology import Topology

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Records = Any  # an array of records, whose fields kernels read as attributes
Record = Any

NONE = -1
# Numba compiles a kernel once more for each plain constant that it is called with.
ZERO = cast(int, np.int64(0))


def record_type(ints: str = "", floats: str = "") -> np.dtype[Any]:
    """Avoid the names of array attributes, such as `size`: they break under NUMBA_DISABLE_JIT."""
    fields = [(name, "i8") for name in ints.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype((np.record, fields), align=True)


def new_record(dtype: np.dtype[Any], **fields: float) -> Record:
    """Fields that are not given are zero."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value
    return record[0]


LEVEL = record_type("cp_size", "sample_unit pack_unit capacity share")
# A microbatch in the making. `tokens` and `squares` sum its padded samples; `wire` is its ring's
# cost per token and hop.
PACK = record_type("round_number level cp_size first_rank count", "wire tokens squares seconds")
_RATES = record_type(
    "ranks ranks_per_node",
    "per_token per_token_squared per_microbatch per_hop in_node across_nodes",
)


class Problem(NamedTuple):
    lengths: Floats
    work: Floats  # rank-seconds that each sample should cost
    levels: Records
    rates: Record

    def subset(self, samples: Ints) -> Problem:
        return self._replace(lengths=self.lengths[samples], work=self.work[samples])


class Packing(NamedTuple):
    """A solution. Packs with a `count` of zero are not part of it."""

    packs: Records
    pack_of: Ints


def make_problem(lengths: Ints, topology: Topology, cost: CostModel) -> Problem:
    levels = [
        (n, topology.sample_unit(n), topology.pack_unit(n), topology.capacity(n), 1 / n)
        for n in topology.cp_sizes
    ]
    rates = (topology.ranks, topology.ranks_per_node, *astuple(cost)[:6])
    work = _expected_work(lengths, topology, cost)
    return Problem(
        lengths.astype(np.float64), work, np.array(levels, LEVEL), np.array([rates], _RATES)[0]
    )


def _expected_work(lengths: Ints, topology: Topology, cost: CostModel) -> Floats:
    """`least_work`, plus the padding and the exposed transfers that the smallest group forces.

    Those are nothing if that group is one rank, and can be most of the work under fixed CP.
    """
    size = topology.cp_sizes[0]
    rounded = lengths + -lengths % topology.sample_unit(size)
    on_smallest = rounded <= topology.capacity(size)
    across = topology.ranks_per_node % size and topology.ranks > topology.ranks_per_node
    wire = cost.hop_per_token_across_nodes if across else cost.hop_per_token_in_node
    exposed = (size - 1) * np.maximum(wire - rounded * cost.per_token_squared / size, 0) * rounded
    work = least_work(np.where(on_smallest, rounded, lengths), topology, cost)
    return np.where(on_smallest, work + exposed, work)


def effort(samples: int) -> int:
    """Steps of search that a batch deserves; a step is about the cost of packing one sample.

    A few dozen samples already get as much as two thousand, as each choice then shows in the
    step time. Beyond that, effort grows with the batch, up to about a second's worth.
    """
    small = min(20_000 + 1_000 * samples * samples, 1_400_000)
    return min(max(small, 700 * samples), 25_000_000)


@inlined
def padded(length: float, unit: float) -> float:
    return length if unit == 1 else float(np.ceil(length / unit)) * unit


@inlined
def seconds_with(problem: Problem, pack: Record, tokens: float, squares: float) -> float:
    """`microbatch_seconds` for a pack's group with these contents; infinite if they do not fit."""
    level, rates = problem.levels[pack.level], problem.rates
    if tokens > level.capacity:
        return np.inf
    if level.pack_unit != level.sample_unit:
        tokens = padded(tokens, level.pack_unit)
    tokens *= level.share
    attention = rates.per_token_squared * squares * level.share * level.share
    ring = attention + (level.cp_size - 1) * (rates.per_hop + max(attention, pack.wire * tokens))
    return float(rates.per_microbatch + rates.per_token * tokens + ring)


@inlined
def seconds_adding(problem: Problem, pack: Record, sample: int) -> float:
    length = padded(problem.lengths[sample], problem.levels[pack.level].sample_unit)
    return seconds_with(problem, pack, pack.tokens + length, pack.squares + length * length)


@inlined
def longest_addition(problem: Problem, pack: Record, limit: float) -> float:
    """The inverse of `seconds_adding`: no longer sample keeps the pack within `limit`."""
    level, rates = problem.levels[pack.level], problem.rates
    hops, longest = level.cp_size - 1, level.capacity - pack.tokens
    spare = (limit - rates.per_microbatch - hops * rates.per_hop) * level.cp_size
    for linear, square in (
        (rates.per_token, rates.per_token_squared),  # if attention hides the transfers
        (rates.per_token + hops * pack.wire, rates.per_token_squared * level.share),  # if not
    ):
        left = max(spare - linear * pack.tokens - square * pack.squares, 0.0)
        root = 2 * left / (linear + np.sqrt(linear * linear + 4 * square * left))
        if root + 0.5 < longest:  # never if the root is undefined, as when these costs are zero
            longest = root + 0.5
    return float(np.floor(longest / level.sample_unit) * level.sample_unit)


@inlined
def place(problem: Problem, pack: Record, level: int, first_rank: int) -> None:
    """Makes `pack` an empty pack on this group."""
    size, rates = problem.levels[level].cp_size, problem.rates
    inside = size == 1 or first_rank % rates.ranks_per_node + size <= rates.ranks_per_node
    pack.level, pack.cp_size, pack.first_rank = level, size, first_rank
    pack.wire = rates.in_node if inside else rates.across_nodes
    pack.count, pack.tokens, pack.squares, pack.seconds = 0, 0.0, 0.0, 0.0


def new_seed() -> Ints:
    return np.ones(1, np.int64)


@inlined
def uniform(seed: Ints) -> float:
    """The next number in [0, 1) from a linear congruential generator."""
    seed[0] = (seed[0] * 1664525 + 1013904223) & 0xFFFFFFFF
    return float(seed[0] / 2**32)


@inlined
def below(seed: Ints, count: int) -> int:
    return int(uniform(seed) * count)
