"""What a microbatch whose samples share prefixes needs besides attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes
from scheduler_service.planning.prefixes import loans_of
from scheduler_service.prefix_finding import comparable_tokens, first_label

from ..attention import PackLayout
from ..attention.tree import TreeSharding
from ..device import upload
from ..host_exchange import as_bytes
from .fields import Fields


class Borrowing:
    """Which documents borrow which of this rank's rows."""

    @classmethod
    def of(cls, layout: PackLayout) -> Borrowing | None:
        """Made once for each microbatch. None if its documents share nothing."""
        tree = layout.sharding
        if not isinstance(tree, TreeSharding):
            return None
        return layout.cached("borrowing", lambda: cls(tree, len(layout.lengths), layout.device))

    def __init__(self, tree: TreeSharding, documents: int, device: torch.device) -> None:
        self._documents, self._segments = documents, len(tree.parents)
        rows = tree.padded_lengths // tree.cp_size
        self._segment_of = upload(np.repeat(np.arange(self._segments), rows), device)
        self._borrowers, self._lent = upload(np.stack(tree.borrowed_segments()), device)

    def sums(self, values: Tensor) -> Tensor:
        """From `[local tokens, ...]` to each document's sum over the rows that it borrows."""
        shape = values.shape[1:]
        by_segment = values.new_zeros(self._segments, *shape).index_add(0, self._segment_of, values)
        empty = values.new_zeros(self._documents, *shape)
        return empty.index_add(0, self._borrowers, by_segment[self._lent])


@dataclass(frozen=True)
class Conflicts:
    """How the samples that share a row differ, in any pack of a step.

    Every rank is told of all of them. So a call that they make ambiguous fails on all ranks, in
    their first microbatch, and none waits for another.

    Attributes:
        has_labels: Some shared row has a label, as an earlier turn of a chat does.
        fields: Those in which samples differ on a shared row.
        endings: Tokens that some sample repeats from the end of a shared prefix to its own end.
    """

    has_labels: bool = False
    fields: tuple[str, ...] = ()
    endings: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Sequence[Row], fields: Fields, prefixes: Prefixes) -> Conflicts:
        lengths, names = [len(row.tokens) for row in rows], (*fields.per_token, *fields.per_sample)
        sides = [(rows[sample], tokens) for *pair, tokens in loans_of(prefixes) for sample in pair]
        tails = (row.tokens[tokens:] for row, tokens in sides)
        return cls(
            any(first_label(row) < tokens for row, tokens in sides),
            tuple(name for name in names if not _is_alike(name, fields, lengths, prefixes)),
            tuple(int(tail[0]) for tail in tails if (tail == tail[0]).all()),
        )

    @classmethod
    def joined(cls, parts: Sequence[Conflicts]) -> Conflicts:
        return cls(
            any(part.has_labels for part in parts),
            tuple(sorted({name for part in parts for name in part.fields})),
            tuple(sorted({token for part in parts for token in part.endings})),
        )


def require_common_rows(rows: Sequence[Row], prefixes: Prefixes) -> None:
    """Refuses a plan that was made for other tokens, images or masks than those that were read."""
    compared = [comparable_tokens(row) for row in rows]
    for sample, before, tokens in loans_of(prefixes):
        is_alike = np.array_equal(compared[sample][:tokens], compared[before][:tokens])
        if not is_alike or first_label(rows[sample]) < tokens:
            fault = "has a label among them" if is_alike else "begins differently"
            raise InputError(
                f"a sample was planned to borrow its first {tokens:,} tokens from another, but "
                f"{fault}; share prefixes only if `read_row` returns the dataset's own rows"
            )


def _is_alike(name: str, fields: Fields, lengths: Sequence[int], prefixes: Prefixes) -> bool:
    """Whether all samples that share a row have the same value of a field there."""
    starts = np.cumsum(lengths) - lengths

    def values(sample: int, tokens: int) -> Tensor:
        if name in fields.per_sample:
            return as_bytes(fields.per_sample[name][sample : sample + 1])
        return as_bytes(fields.per_token[name][starts[sample] : starts[sample] + tokens])

    loans = loans_of(prefixes)
    return all(values(one, tokens).equal(values(other, tokens)) for one, other, tokens in loans)
