"""The ranks that a job runs on, and the limits that every plan for them obeys."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError, require_choice
from scheduler_service.planning.cost import Floats
from scheduler_service.planning.geometry import (
    Ring,
    groups_of,
    inner_ring_size,
    padded_length,
    sample_unit,
)
from scheduler_service.planning.group_sizes import choose_cp_sizes, divisors
from scheduler_service.planning.images import ImageLoad, Images
from scheduler_service.planning.recompute import Recompute, RecomputeChoice

Sync = Literal["free", "lockstep", "pipeline"]

# Far above real use. They keep token counts exact in 64 bits and the planner's tables small.
_LIMITS = {
    "ranks": 2**20,
    "ranks_per_node": 2**20,
    "max_tokens_per_rank": 2**31 - 1,
    "pipeline_stages": 2**10,
    "min_cp_size": 2**20,
    "sample_multiple": 2**20,
    "pack_multiple": 2**20,
    "round_multiple": 2**10,
}
_MAX_LAYERS = 2**10


@dataclass(frozen=True)
class Topology:
    """The DP × CP domain. Tensor- and pipeline-parallel peers count as one rank of it.

    Attributes:
        ranks: The size of the domain.
        ranks_per_node: How many consecutive ranks of the domain share a node's fast links.
        max_tokens_per_rank: Most tokens, padding included, on one rank in one microbatch.
        sync: When ranks wait for each other: at the step's end ("free"), after every round
            ("lockstep"), or as a 1F1B pipeline demands ("pipeline").
        pipeline_stages: Stages of that pipeline; 1 in the other modes.
        min_cp_size: Smallest group. Fixed CP is `min_cp_size == max_cp_size`.
        max_cp_size: Largest group; None for the whole domain.
        sample_multiple: A sample pads to a multiple of this, times `2 * cp_size` in a group
            above one rank.
        pack_multiple: Each rank's share of a pack pads to a multiple of this.
        round_multiple: The number of rounds is a multiple of this.
        allowed_cp_sizes: The caller's own group sizes, in place of the planner's choice.
        ring: How a group that leaves its node passes keys: round all its members ("flat"), or in
            laps inside each node while the next lap's keys cross ("two_level").
        recompute_budgets: Lets the planner choose each microbatch's recompute. For a model of L
            layers there are L + 1 entries. Entry k is the token budget of a microbatch that
            repeats k layers but keeps attention's output, or 0 to rule that choice out.
            `max_tokens_per_rank` is then the budget of full recompute.
        recompute_by_round: All microbatches of a round get the same recompute. That is needed
            if ranks of different groups communicate inside a layer: under expert parallelism, or
            where FSDP shards a part of a layer on its own.
        max_patches_per_rank: The vision tower's patches that take as much memory as a whole token
            budget. A rank that encodes a third as many has two thirds of its budget left for
            tokens. With 0, patches take none of it.
    """

    ranks: int
    ranks_per_node: int = 8
    max_tokens_per_rank: int = 8192
    sync: Sync = "free"
    pipeline_stages: int = 1
    min_cp_size: int = 1
    max_cp_size: int | None = None
    sample_multiple: int = 1
    pack_multiple: int = 1
    round_multiple: int = 1
    allowed_cp_sizes: tuple[int, ...] | None = None
    ring: Ring = "flat"
    _: KW_ONLY
    recompute_budgets: tuple[int, ...] = ()
    recompute_by_round: bool = False
    max_patches_per_rank: int = 0

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            object.__setattr__(self, name, _count(name, getattr(self, name), limit))
        patches = _count("max_patches_per_rank", self.max_patches_per_rank, 2**31 - 1, least=0)
        object.__setattr__(self, "max_patches_per_rank", patches)
        if self.max_cp_size is not None:
            largest = _count("max_cp_size", self.max_cp_size, _LIMITS["ranks"])
            object.__setattr__(self, "max_cp_size", largest)
        if self.allowed_cp_sizes is not None:
            sizes = {_count("allowed_cp_sizes", n, self.ranks) for n in self.allowed_cp_sizes}
            object.__setattr__(self, "allowed_cp_sizes", tuple(sorted(sizes)))
        require_choice("ring", self.ring, Ring)
        require_choice("sync", self.sync, Sync)
        if self.pipeline_stages > 1 and self.sync != "pipeline":
            raise InputError(
                f"{self.pipeline_stages} pipeline stages need sync 'pipeline', not {self.sync!r}"
            )
        self._check_groups()
        self._check_recompute()

    @cached_property
    def cp_sizes(self) -> tuple[int, ...]:
        """Every group size that a plan may use, ascending. Ranks build these groups at init."""
        largest = self.max_cp_size or self.ranks
        own = self.allowed_cp_sizes
        offered = divisors(self.ranks) if own is None else own
        usable = [size for size in offered if self.min_cp_size <= size <= largest]
        if own is not None or not usable:
            return tuple(usable)
        return choose_cp_sizes(usable, self.ranks, self.ranks_per_node)

    @cached_property
    def max_sample_length(self) -> int:
        """The longest sample that fits some group."""
        return max(map(self.capacity, self.cp_sizes))

    @cached_property
    def is_two_level(self) -> bool:
        """Whether some group really runs a two-level ring, with laps inside each node."""
        return self.ring == "two_level" and any(
            1 < inner < size
            for size in self.cp_sizes
            for inner in self.inner_ring_sizes(size).values()
        )

    @property
    def model_layers(self) -> int:
        """The model's decoder layers if recompute is planned, and otherwise 0."""
        return max(len(self.recompute_budgets) - 1, 0)

    @cached_property
    def recompute_choices(self) -> tuple[RecomputeChoice, ...]:
        """The choices of recompute that a plan may use, least first. Empty unless it is planned.

        A choice is left out unless it holds more tokens than all that recompute less.
        """
        offered = [(Recompute(k), tokens) for k, tokens in enumerate(self.recompute_budgets)]
        offered += [(Recompute(self.model_layers, True), self.max_tokens_per_rank)] * bool(offered)
        least = min(self.pack_unit(size) // size for size in self.cp_sizes)
        choices: list[RecomputeChoice] = []
        for recompute, tokens in offered:
            if tokens >= least:
                choices.append(RecomputeChoice(recompute, tokens))
                least = tokens + 1
        return tuple(choices)

    @cached_property
    def budgets(self) -> tuple[int, ...]:
        """The tokens per rank of each of `recompute_choices`, or else the one budget."""
        planned = tuple(choice.max_tokens_per_rank for choice in self.recompute_choices)
        return planned or (self.max_tokens_per_rank,)

    def with_budget(self, max_tokens_per_rank: int) -> Topology:
        """The same ranks with one budget for all microbatches, and so no choice of recompute."""
        return replace(
            self,
            max_tokens_per_rank=max_tokens_per_rank,
            recompute_budgets=(),
            recompute_by_round=False,
        )

    def sample_unit(self, cp_size: int) -> int:
        """What each sample's length is rounded up to a multiple of."""
        return sample_unit(cp_size, self.sample_multiple)

    def pack_unit(self, cp_size: int) -> int:
        """What a whole pack's length is rounded up to a multiple of."""
        return math.lcm(self.sample_unit(cp_size), self.pack_multiple * cp_size)

    def capacity(self, cp_size: int) -> int:
        """The longest pack that a group holds, padding included."""
        tokens = cp_size * self.max_tokens_per_rank
        return tokens - tokens % self.pack_unit(cp_size)

    def padded_length(self, length: int, cp_size: int) -> int:
        """One sample's length in a group of `cp_size`."""
        return padded_length(length, cp_size, self.sample_multiple)

    def pack_length(self, lengths: Iterable[int], cp_size: int) -> int:
        """A whole pack's length: its padded samples, then any trailing document of padding."""
        tokens = sum(self.padded_length(length, cp_size) for length in lengths)
        return tokens + -tokens % self.pack_unit(cp_size)

    def holds(self, lengths: Iterable[int], cp_size: int, patches: Sequence[int] = ()) -> bool:
        """Whether a group holds one pack of these samples, whose images have these patches."""
        images = Images(np.array([len(patches)]), np.array(patches, np.int64))
        tokens = np.array([float(self.pack_length(lengths, cp_size))])
        charged = charged_tokens(self, tokens, images.load(np.array([0]), 1), cp_size)
        return bool(charged[0] <= self.capacity(cp_size))

    def spans_nodes(self, first_rank: int, cp_size: int) -> bool:
        """Whether this group's ring leaves its node."""
        return self.inner_ring_size(first_rank, cp_size) < cp_size

    def inner_ring_size(self, first_rank: int, cp_size: int) -> int:
        """How many consecutive members of this group make a lap inside one node."""
        return inner_ring_size(first_rank, cp_size, self.ranks_per_node, self.ring)

    def inner_ring_sizes(self, cp_size: int) -> dict[int, int]:
        """`inner_ring_size` for the groups of one size, by their first rank's index in its node."""
        period = min(math.lcm(cp_size, self.ranks_per_node), self.ranks)
        return {
            group[0] % self.ranks_per_node: self.inner_ring_size(group[0], cp_size)
            for group in groups_of(period, cp_size)
        }

    def _check_groups(self) -> None:
        choices = ", ".join(map(str, divisors(self.ranks)))
        for size in self.allowed_cp_sizes or ():
            if self.ranks % size:
                raise InputError(
                    f"CP size {size} does not divide {self.ranks} ranks; choose from {choices}"
                )
        if not self.cp_sizes:
            low, high = self.min_cp_size, self.max_cp_size or max(self.ranks, self.min_cp_size)
            wanted = f"of {low}" if low == high else f"from {low} to {high}"
            if self.allowed_cp_sizes is not None:
                raise InputError(
                    f"allowed_cp_sizes {self.allowed_cp_sizes} holds no CP size {wanted}; "
                    "add one, or widen the range"
                )
            raise InputError(
                f"no CP size {wanted} divides {self.ranks} ranks; choose from {choices}"
            )
        if not self.max_sample_length:
            size = self.cp_sizes[0]
            raise InputError(
                f"max_tokens_per_rank is {self.max_tokens_per_rank}, but padding makes a rank's "
                f"share of a pack at least {self.pack_unit(size) // size} tokens; raise it"
            )

    def _check_recompute(self) -> None:
        budgets, most = tuple(self.recompute_budgets), self.max_tokens_per_rank
        if len(budgets) == 1 or len(budgets) > _MAX_LAYERS + 1:
            raise InputError(
                f"recompute_budgets has {len(budgets):,} entries; give one for each number of "
                f"repeated layers from 0 to all, in a model of 1 to {_MAX_LAYERS:,} layers"
            )
        checked = (_count(f"recompute_budgets[{k}]", n, most, 0) for k, n in enumerate(budgets))
        object.__setattr__(self, "recompute_budgets", tuple(checked))
        object.__setattr__(self, "recompute_by_round", bool(self.recompute_by_round))
        if self.recompute_by_round and self.sync == "free":
            raise InputError(
                "recompute_by_round needs ranks that run each round together; use sync "
                "'lockstep' or 'pipeline', not 'free'"
            )


def charged_tokens(topology: Topology, tokens: Floats, images: ImageLoad, cp_size: int) -> Floats:
    """The capacity that packs of so many tokens need, given their images; infinite if none."""
    left, unit = (
        images.budget_left(cp_size, topology.max_patches_per_rank),
        topology.pack_unit(cp_size),
    )
    charged = np.ceil((tokens + -tokens % unit) / np.where(left > 0, left, 1))
    return np.where(left > 0, charged + -charged % unit, np.inf)


def fit_alone(
    topology: Topology, lengths: NDArray[np.int64], images: ImageLoad
) -> NDArray[np.bool_]:
    """For each sample, whether some group holds it together with its images."""
    fitting = np.zeros(len(lengths), np.bool_)
    for size in topology.cp_sizes:
        padded = (lengths + -lengths % topology.sample_unit(size)).astype(np.float64)
        fitting |= charged_tokens(topology, padded, images, size) <= topology.capacity(size)
    return fitting


def _count(name: str, value: object, limit: int, least: int = 1) -> int:
    if type(value) is bool or not isinstance(value, Integral) or not least <= int(value) <= limit:
        raise InputError(f"{name} is {value!r}; give a whole number from {least} to {limit:,}")
    return int(value)
