"""A plan's microbatches as arrays, which is the form in which they are timed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scheduler_service.planning.cost import (
    CostModel,
    Floats,
    Ints,
    Load,
    Repeats,
    pack_seconds,
    sample_loads,
    tower_seconds,
)
from scheduler_service.planning.images import Images, busiest_member
from scheduler_service.planning.plan import Microbatch
from scheduler_service.planning.prefixes import Prefixes, PrefixTree, check_prefixes
from scheduler_service.planning.recompute import Recompute
from scheduler_service.planning.topology import Topology, charged_tokens


@dataclass(frozen=True)
class Packs:
    """A plan's microbatches as parallel arrays, sorted by round and then by first rank.

    Attributes:
        round, first_rank, cp_size: When each pack runs, and on which group.
        samples: The indices of all packs' samples, one pack after another.
        pack_of: The pack that each entry of `samples` belongs to.
        recompute: Each pack's recompute. It is empty unless recompute is planned.
        prefixes: Of each pack; empty if none shares any.
        tower_seconds: The vision tower's part of each pack's time; None if no pack has an image.
    """

    round: Ints
    first_rank: Ints
    cp_size: Ints
    samples: Ints
    pack_of: Ints
    recompute: Sequence[Recompute | None] = ()
    prefixes: Sequence[Prefixes | None] = ()
    tower_seconds: Floats | None = None

    @classmethod
    def of(cls, microbatches: Sequence[Microbatch]) -> Packs:
        fields = [(mb.round, mb.first_rank, mb.cp_size, len(mb.samples)) for mb in microbatches]
        rounds, first_ranks, cp_sizes, counts = np.array(fields, np.int64).reshape(-1, 4).T
        samples = itertools.chain.from_iterable(mb.samples for mb in microbatches)
        pack_of = np.repeat(np.arange(len(counts)), counts)
        recompute = [mb.recompute for mb in microbatches]
        prefixes = [mb.prefixes for mb in microbatches]
        columns = rounds, first_ranks, cp_sizes, np.fromiter(samples, np.int64), pack_of
        tower = np.array([mb.tower_seconds for mb in microbatches])
        return cls(
            *columns, recompute, prefixes if any(prefixes) else (), tower if tower.any() else None
        )

    def encoding(self, images: Images | None, cost: CostModel) -> Packs:
        """The same packs, with the time that each takes to encode its samples' `images`."""
        if images is None:
            return replace(self, tower_seconds=None)
        packed = images.take(self.samples)
        patches, squares, _ = packed.load(self.pack_of, len(self.cp_size))
        edges = np.append(0, np.bincount(self.pack_of, packed.counts).cumsum()).astype(np.int64)
        for pack in np.flatnonzero((self.cp_size > 1) & (np.diff(edges) > 1)).tolist():
            own = packed.patches[edges[pack] : edges[pack + 1]]
            patches[pack], squares[pack] = busiest_member(own, int(self.cp_size[pack]))
        return replace(self, tower_seconds=tower_seconds(patches, squares, cost))

    def sharing(self, tree: PrefixTree, topology: Topology) -> Packs:
        """The same packs, in which each sample borrows all that it can from the others."""
        entries = np.lexsort((tree.dfs_index[self.samples], self.pack_of))
        units = np.array([topology.sample_unit(size) for size in self.cp_size.tolist()])
        shared = tree.along(self.samples[entries], self.pack_of)
        shared -= shared % units[self.pack_of]
        prefixes: list[Prefixes | None] = [None] * len(units)
        for pack in np.unique(self.pack_of[shared > 0]).tolist():
            start, stop = self.pack_of.searchsorted([pack, pack + 1])
            prefixes[pack] = Prefixes(tuple(entries[start:stop] - start), tuple(shared[start:stop]))
        return replace(self, prefixes=prefixes)

    def microbatches(self, seconds: Floats) -> tuple[Microbatch, ...]:
        samples, edges = self.samples.tolist(), [0, *np.bincount(self.pack_of).cumsum().tolist()]
        columns = (
            *(column.tolist() for column in (self.round, self.first_rank, self.cp_size)),
            (tuple(samples[start:stop]) for start, stop in itertools.pairwise(edges)),
            seconds.tolist(),
            self.recompute or itertools.repeat(None),
            self.prefixes or itertools.repeat(None),
            itertools.repeat(0.0) if self.tower_seconds is None else self.tower_seconds.tolist(),
        )
        return tuple(map(Microbatch, *columns))

    def load(self, lengths: Ints, topology: Topology, window: int) -> Load:
        """Each pack's load, with padding. `lengths` are those of the whole batch."""
        sizes, level = np.unique(self.cp_size, return_inverse=True)
        units = np.array([(topology.sample_unit(n), topology.pack_unit(n)) for n in sizes.tolist()])
        own_size, own_unit = self.cp_size[self.pack_of], units[level[self.pack_of], 0]
        samples = sample_loads(lengths[self.samples], own_size, own_unit, window, self.borrowed())
        return samples.summed(self.pack_of, len(self.cp_size)).padded(units[level, 1])

    def charged_tokens(self, load: Load, images: Images | None, topology: Topology) -> Floats:
        """The capacity that each pack needs, for its tokens and its images."""
        if images is None:
            return load.tokens
        image_load = images.take(self.samples).load(self.pack_of, len(self.cp_size))
        charged = load.tokens
        for size in np.unique(self.cp_size).tolist():
            own = charged_tokens(topology, load.tokens, image_load, size)
            charged = np.where(self.cp_size == size, own, charged)
        return charged

    def borrowed(self) -> Ints | None:
        """The tokens that each entry of `samples` borrows, or None if none does."""
        if not any(self.prefixes):
            return None
        packs = zip(self.prefixes, np.bincount(self.pack_of).tolist(), strict=True)
        return np.concatenate([each.borrowed() if each else [0] * count for each, count in packs])

    def seconds(self, load: Load, topology: Topology, cost: CostModel) -> Floats:
        """The predicted time of each pack, given its load."""
        per_node = topology.ranks_per_node
        # A group's ring depends only on its size and on where it starts in its node.
        kinds, kind_of = np.unique(
            self.cp_size * per_node + self.first_rank % per_node, return_inverse=True
        )
        inner = [topology.inner_ring_size(n % per_node, n // per_node) for n in kinds.tolist()]
        is_planned = self.recompute and topology.model_layers
        repeats = Repeats.of(self.recompute, topology.model_layers) if is_planned else None
        seconds = pack_seconds(load, self.cp_size, np.array(inner)[kind_of], cost, repeats)
        return seconds if self.tower_seconds is None else seconds + self.tower_seconds


def microbatch_load(
    lengths: Iterable[int],
    cp_size: int,
    topology: Topology,
    window: int,
    prefixes: Prefixes | None = None,
) -> Load:
    """The load of one pack, given its samples' lengths."""
    own = np.fromiter(lengths, np.int64)
    if prefixes is not None:
        check_prefixes(prefixes, own)
    pack = Packs.of([Microbatch(0, 0, cp_size, tuple(range(len(own))), 0.0, prefixes=prefixes)])
    return pack.load(own, topology, window)


def microbatch_seconds(
    lengths: Iterable[int],
    first_rank: int,
    cp_size: int,
    topology: Topology,
    cost: CostModel,
    *,
    recompute: Recompute | None = None,
    prefixes: Prefixes | None = None,
    patches: Sequence[int] = (),
) -> float:
    """Predicted time of one pack on one group, given its samples' unpadded lengths.

    `patches` has the size of each image in the pack.
    """
    load = microbatch_load(lengths, cp_size, topology, cost.window, prefixes)
    inner = topology.inner_ring_size(first_rank, cp_size)
    repeats = Repeats.of([recompute], topology.model_layers)
    most, squares = (np.array([each]) for each in busiest_member(patches, cp_size))
    decoder = pack_seconds(load, cp_size, inner, cost, repeats)
    return float((decoder + tower_seconds(most, squares, cost))[0])
