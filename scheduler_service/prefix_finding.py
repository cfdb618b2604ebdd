"""Finds in a batch's tokens which samples can borrow their first rows from which others.

Row i of a sample reads its tokens up to i and predicts token i + 1. So two samples that begin with
the same n tokens have n - 1 rows in common, and each has its last row to itself. A row can carry
only one label. So a sample borrows only rows before its own first label, and from a sample whose
labels begin no later. A prompt is then computed once for all its answers, and so is each turn of a
chat that has one sample for each turn. Placeholders count as the same tokens only if their images
are the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data import Row, Samples
from scheduler_service.data.dataset import PairDataset
from scheduler_service.data.shard import Shard
from scheduler_service.data.storage.extras import Arrays
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes

Tokens = NDArray[np.int64]

# Tokens compared at a time. Most samples differ early, and a long stretch should stay in cache.
_FIRST_STRIDE, _LONGEST_STRIDE = 256, 16_384


def find_prefixes(rows: Sequence[Row]) -> Prefixes | None:
    """The tree in which the fewest rows are computed, or None if no sample can borrow any."""
    first_labels = [first_label(row) for row in rows]
    if not any(first_labels):
        return None
    links = sorted(_links([comparable_tokens(row) for row in rows]), reverse=True)

    # Join samples from the longest common prefix down, as Kruskal's algorithm does. In each
    # cluster, the sample whose labels begin first owns the common rows.
    owner_of = list(range(len(rows)))
    borrowers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for common, *ends in links:
        owners = (_root(owner_of, end) for end in ends)
        lender, borrower = sorted(owners, key=lambda sample: (first_labels[sample], sample))
        if (tokens := min(common - 1, first_labels[borrower])) > 0:
            borrowers[lender].append((tokens, borrower))
        owner_of[borrower] = lender
    return _depth_first(len(rows), borrowers) if borrowers else None


class PairPrefixes:
    """What the two sides of each preference pair share, from the indexes of a job's datasets.

    The first job that shares prefixes has each file read once. Planning then reads no tokens.
    """

    def __init__(self, datasets: Sequence[PairDataset]) -> None:
        self._borrowed = [
            np.concatenate([_borrowed_in_file(*sides) for sides in dataset.files])
            for dataset in datasets
        ]
        if not any(each.any() for each in self._borrowed):
            raise InputError(
                "--share-prefixes would share nothing, since no pair's sides begin with the same "
                "tokens outside their targets; drop it, or mask the prompts as `dyncp prepare` does"
            )

    def of(self, samples: Samples) -> Prefixes | None:
        """The tree of a batch of pairs, or None if no sample can borrow any rows."""
        borrowed = np.empty(len(samples), np.int64)
        for number, by_row in enumerate(self._borrowed):
            own = samples.datasets == number
            borrowed[own] = by_row[samples.rows[own]]
        # A truncated sample keeps its last row to itself too.
        most = samples.lengths.reshape(-1, 2).min(axis=1, keepdims=True) - 1
        pairs = np.minimum(borrowed.reshape(-1, 2), most)
        if not pairs.any():
            return None
        lenders_first = np.argsort(pairs, axis=1, kind="stable")
        order = (lenders_first + 2 * np.arange(len(pairs))[:, None]).reshape(-1)
        return Prefixes(tuple(order), tuple(pairs.reshape(-1)[order]))


def _borrowed_in_file(chosen: Shard, rejected: Shard) -> NDArray[np.int32]:
    """For each pair's two sides in turn, the rows that it borrows from the other."""

    def compare() -> Arrays:
        borrowed = np.zeros((chosen.summary.rows, 2), np.int32)
        for pair, (one, other) in enumerate(zip(chosen.scan(), rejected.scan(), strict=True)):
            labels = first_label(one), first_label(other)
            borrower = int(labels[1] >= labels[0])
            common = _common_length(one.tokens[: labels[borrower] + 1], other.tokens, 0)
            borrowed[pair, borrower] = max(common - 1, 0)
        return {"borrowed": borrowed}

    return chosen.extras(("rows that pairs borrow", 1), compare)["borrowed"].flatten()


def first_label(row: Row) -> int:
    """The first of a sample's rows that has a label, or else its last row."""
    last = len(row.tokens) - 1
    if row.loss_mask is None or not last:
        return 0
    labelled = np.asarray(row.loss_mask[1:], bool)
    first = int(labelled.argmax())
    return first if labelled[first] else last


def comparable_tokens(row: Row) -> Tokens:
    """The tokens, with each visual's placeholders as a number that only equal visuals have."""
    if not row.visuals:
        return row.tokens
    marked = np.array(row.tokens, np.int64)
    for visual in row.visuals:
        marked[visual.token_positions] = -1 - hash(visual.identity) % 2**62
    return marked


def _links(samples: Sequence[Tokens]) -> Iterator[tuple[int, int, int]]:
    """(common tokens, sample, sample) for the edges of a spanning tree with the longest prefixes.

    As in quicksort, a set of samples that are known to begin alike is compared with one of them.
    Those that leave it at the same index with the same token form a set again. So each token is
    read about once, however deep the tree is.
    """
    pending = [(list(range(len(samples))), 0)]
    while pending:
        alike, known = pending.pop()
        pivot = _pivot(alike)
        branches: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for sample in alike:
            if sample != pivot:
                tokens = samples[sample]
                common = _common_length(tokens, samples[pivot], known)
                if common == len(tokens):
                    yield common, pivot, sample
                else:
                    branches[common, int(tokens[common])].append(sample)
        for (common, _), branch in branches.items():
            yield common, pivot, _pivot(branch)
            if len(branch) > 1:
                pending.append((branch, common + 1))


def _pivot(samples: list[int]) -> int:
    """The middle one halves the turns of a chat, which usually come in order."""
    return samples[len(samples) // 2]


def _common_length(one: Tokens, other: Tokens, known: int) -> int:
    end, stride = min(len(one), len(other)), _FIRST_STRIDE
    while known < end:
        span = slice(known, min(known + stride, end))
        differs = one[span] != other[span]
        if differs[first := int(differs.argmax())]:
            return known + first
        known, stride = span.stop, min(4 * stride, _LONGEST_STRIDE)
    return end


def _root(parent_of: list[int], sample: int) -> int:
    while parent_of[sample] != sample:
        parent_of[sample] = parent_of[parent_of[sample]]
        sample = parent_of[sample]
    return sample


def _depth_first(samples: int, borrowers: dict[int, list[tuple[int, int]]]) -> Prefixes:
    """A lender's borrowers follow it, with those that borrow most first."""
    borrowing = {sample for each in borrowers.values() for _, sample in each}
    pending = [(0, sample) for sample in reversed(range(samples)) if sample not in borrowing]
    order, shared = [], []
    while pending:
        tokens, sample = pending.pop()
        order.append(sample)
        shared.append(tokens)
        pending += sorted(borrowers.get(sample, ()), key=lambda loan: (loan[0], -loan[1]))
    return Prefixes(tuple(order), tuple(shared))
