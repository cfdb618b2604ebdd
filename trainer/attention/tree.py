"""A pack whose documents share prefixes, as a forest of segments.

A shared prefix is stored once, in the first document that has it; later documents *borrow* it. Each
document's own rows are cut into *segments* wherever a later document branches off, and each segment
is sharded over the group like a document. Below, three documents begin with `a`, and two of them go
on with `b`:

    documents     a b c     a b d     a e

    the pack      a b c d e            a ─┬─ b ─┬─ c
                                          │     └─ d
                                          └─ e

A query sees its own segment causally, and all of that segment's ancestors. The pack's order is
depth first, so a segment's descendants follow it without a gap.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes
from scheduler_service.planning.geometry import sample_unit
from scheduler_service.planning.prefixes import loans_of

from .blocks import Block, Rows
from .sharding import Ints, Lengths, Runs, Sharding, running_sum

NO_PARENT = -1


class TreeSharding(Sharding):
    """A `Sharding` of the segments.

    Attributes:
        parents: The segment that each one continues, or `NO_PARENT`.
        ends: For each segment, the first later one that does not descend from it.
    """

    def __init__(self, padded_lengths: Lengths, cp_size: int, prefixes: Prefixes) -> None:
        whole = Sharding(padded_lengths, cp_size)
        for document, _, tokens in loans_of(prefixes):
            if tokens % sample_unit(cp_size):
                raise InputError(
                    f"document {document} shares {tokens} tokens, but a group of {cp_size} needs "
                    f"a multiple of {sample_unit(cp_size)}; round it down"
                )
        segments = np.array(list(_segments(whole.padded_lengths.tolist(), prefixes)), np.int64)
        documents, starts, stops, self.parents = segments.T
        super().__init__(stops - starts, cp_size)
        self.documents, self.longest = documents, whole.longest
        self.origins = self.bounds[:-1] - starts
        ends = list(range(1, len(segments) + 1))
        for segment, parent in reversed(list(enumerate(self.parents.tolist()))):
            if parent != NO_PARENT:
                ends[parent] = max(ends[parent], ends[segment])
        self.ends = np.array(ends)

    def borrowed_segments(self) -> tuple[Ints, Ints]:
        """A document and a segment, for each segment that a document borrows."""
        firsts = np.flatnonzero(np.diff(self.documents, prepend=-1))
        documents, segments, pairs = self.documents[firsts], self.parents[firsts], []
        while len(segments):
            borrows = segments != NO_PARENT
            pairs.append((documents[borrows], segments[borrows]))
            documents, segments = documents[borrows], self.parents[segments[borrows]]
        borrowers, lent = np.concatenate(pairs, axis=1)
        return borrowers, lent


def _segments(padded: Sequence[int], prefixes: Prefixes) -> Iterator[tuple[int, int, int, int]]:
    """Each segment's document, its first and last position plus one, and its parent."""
    starts = dict(zip(prefixes.order, prefixes.shared, strict=True))
    cuts = {document: {start, padded[document]} for document, start in starts.items()}
    lender_of: dict[int, int] = {}
    path: list[int] = []  # the documents that own the rows of the latest one
    for document, start in starts.items():
        while path and starts[path[-1]] >= start:
            path.pop()
        if path:
            lender_of[document] = path[-1]
            cuts[path[-1]].add(start)
        path.append(document)

    ending_at: dict[tuple[int, int], int] = {}
    for document, start in starts.items():
        parent = ending_at[lender_of[document], start] if start else NO_PARENT
        for first, stop in itertools.pairwise(sorted(cuts[document])):
            yield document, first, stop, parent
            parent = ending_at[document, stop] = len(ending_at)


def ancestor_blocks(tree: TreeSharding, device: torch.device) -> list[Block]:
    """Blocks in which each segment's queries see the keys of each of its ancestors once.

    Every member holds an equal part of each segment, so the blocks are the same on any member's
    keys. A block must not hold a row twice, or its results could not be merged in place. One block
    for each depth would do, but a chat of many turns would then make many thin ones.

    So each tree is divided at its centroid. The segments below it see the path down to it, which
    is one rectangle. What remains is the subtrees below it and the tree without them, which have
    no row in common and about half the size. A prompt with its answers takes one block, and any
    tree about log2 of its segments.
    """

    def local_rows(sequences: Sequence[Ints]) -> Rows:
        lengths, segments = tree.padded_lengths // tree.cp_size, np.concatenate(sequences)
        runs = Runs(running_sum(lengths)[segments], lengths[segments])
        return Rows(runs, device, np.array([lengths[each].sum() for each in sequences]))

    blocks, forest = [], _trees(np.arange(len(tree.ends)), tree.ends)
    while forest:
        queries, keys, remaining = [], [], []
        for segments in forest:
            sizes = segments.searchsorted(tree.ends[segments]) - np.arange(len(segments))
            path = np.flatnonzero(2 * sizes > len(segments))
            below = slice(path[-1] + 1, path[-1] + sizes[path[-1]])
            queries.append(segments[below])
            keys.append(segments[path])
            remaining += _trees(segments[below], tree.ends)
            remaining += _trees(np.delete(segments, below), tree.ends)
        blocks.append(Block(local_rows(queries), local_rows(keys), diagonal=False))
        forest = remaining
    return blocks


def _trees(segments: Ints, ends: Ints) -> list[Ints]:
    """Ascending segments as trees, without those of a single segment."""
    is_root = segments[1:] >= np.maximum.accumulate(ends[segments])[:-1]
    return [tree for tree in np.split(segments, np.flatnonzero(is_root) + 1) if len(tree) > 1]
