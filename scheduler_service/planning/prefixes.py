"""The shape of a prefix tree: which samples begin alike, and for how many tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.cost import Ints


@dataclass(frozen=True)
class Prefixes:
    """Some samples in depth-first order of their prefix tree. It holds no tokens.

    A sample *borrows* its first `shared` tokens from the samples before it, and *owns* the rest.
    Any two samples have in common the least `shared` after the first of them, up to the second.
    So a subset of the samples, kept in this order, is a prefix tree again.

    Attributes:
        order: Each sample's index, once.
        shared: For each entry of `order`, how many tokens it has in common with the entry before.
            That is fewer than either of the two has, so every sample has its last token to itself.
    """

    order: tuple[int, ...]
    shared: tuple[int, ...]

    def __post_init__(self) -> None:
        order, shared = _counts("order", self.order), _counts("shared", self.shared)
        if not np.array_equal(np.sort(order), np.arange(len(shared))):
            raise InputError(
                f"the prefixes' order must list each of the samples 0 to {len(shared) - 1} once, "
                "with one entry of `shared` for each"
            )
        if shared[0]:
            raise InputError(f"the first sample shares {shared[0]} tokens with nothing; give it 0")
        object.__setattr__(self, "order", tuple(order.tolist()))
        object.__setattr__(self, "shared", tuple(shared.tolist()))

    def borrowed(self) -> Ints:
        """`shared`, by the samples' own indices."""
        tokens = np.empty(len(self.order), np.int64)
        tokens[list(self.order)] = self.shared
        return tokens


def loans_of(prefixes: Prefixes) -> list[tuple[int, int, int]]:
    """In order, each sample that borrows, the sample before it, and their common tokens."""
    steps = zip(prefixes.order[1:], prefixes.order, prefixes.shared[1:], strict=False)
    return [(sample, before, tokens) for sample, before, tokens in steps if tokens]


def check_prefixes(prefixes: Prefixes, lengths: Ints) -> None:
    """Raises `InputError` unless those can be the prefixes of samples of such lengths."""
    if len(lengths) != len(prefixes.order):
        raise InputError(
            f"the prefixes describe {len(prefixes.order):,} samples, and there are "
            f"{len(lengths):,}; give one entry for each sample"
        )
    ordered, shared = lengths[list(prefixes.order)], np.array(prefixes.shared[1:])
    shorter = np.minimum(ordered[:-1], ordered[1:])
    for at in np.flatnonzero((shared >= shorter) & (shared > 0))[:1]:
        raise InputError(
            f"samples {prefixes.order[at]} and {prefixes.order[at + 1]} share {shared[at]:,} "
            f"tokens, and the shorter has {shorter[at]:,}; leave each sample its last token"
        )


class PrefixTree:
    """A batch's `Prefixes` as arrays, which say what any subset of its samples has in common.

    Attributes:
        dfs_index: Each sample's index in the depth-first order.
    """

    def __init__(self, order: Ints, shared: Ints) -> None:
        self.dfs_index, self._shared = np.argsort(order, kind="stable"), shared

    def along(self, samples: Ints, groups: Ints) -> Ints:
        """What each of `samples` has in common with the one before it, if that is of its group."""
        indices, shared = self.dfs_index[samples], np.zeros(len(samples), np.int64)
        pairs = np.flatnonzero(groups[1:] == groups[:-1])
        first, last = np.sort([indices[pairs], indices[pairs + 1]], axis=0)
        shared[pairs + 1] = range_minima(self._shared, first + 1, last + 1)
        return shared

    def borrowed_within(self, group_of: Ints) -> Ints:
        """By sample, the tokens that it borrows if each group of samples is packed apart."""
        samples = np.lexsort((self.dfs_index, group_of))
        tokens = np.empty_like(samples)
        tokens[samples] = self.along(samples, group_of[samples])
        return tokens


def range_minima(values: Ints, starts: Ints, stops: Ints) -> Ints:
    """The least of each non-empty `values[start:stop]`, from a sparse table, a row at a time."""
    minima, spans, width = np.zeros(len(starts), np.int64), stops - starts, 1
    while (pending := spans >= width).any():
        now = pending & (spans < 2 * width)
        minima[now] = np.minimum(values[starts[now]], values[stops[now] - width])
        values, width = np.minimum(values[:-width], values[width:]), 2 * width
    return minima


def _counts(name: str, values: Sequence[int] | NDArray[np.integer]) -> Ints:
    array = np.asarray(values)
    is_whole = array.ndim == 1 and array.size and array.dtype.kind in "iu"
    if not is_whole or (array.astype(np.int64) < 0).any():
        raise InputError(f"the prefixes' {name} must be one whole number from 0 up for each sample")
    return array.astype(np.int64)
