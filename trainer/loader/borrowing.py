"""What a microbatch whose samples share prefixes needs besides attention."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes
from scheduler_service.prefix_finding import first_label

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


def require_common_rows(rows: Sequence[Row], prefixes: Prefixes) -> None:
    """Refuses a plan that was made for other tokens or masks than those that were read."""
    for sample, before, tokens in prefixes.loans():
        is_alike = np.array_equal(rows[sample].tokens[:tokens], rows[before].tokens[:tokens])
        if not is_alike or first_label(rows[sample]) < tokens:
            fault = "has a label among them" if is_alike else "begins differently"
            raise InputError(
                f"a sample was planned to borrow its first {tokens:,} tokens from another, but "
                f"{fault}; share prefixes only if `read_row` returns the dataset's own rows"
            )


def require_common_field(
    name: str, fields: Fields, lengths: Sequence[int], prefixes: Prefixes
) -> None:
    """Refuses a model's input that differs between the samples that share a row."""
    starts = np.cumsum(lengths) - lengths

    def values(sample: int, tokens: int) -> Tensor:
        if name in fields.per_sample:
            return as_bytes(fields.per_sample[name][sample : sample + 1])
        return as_bytes(fields.per_token[name][starts[sample] : starts[sample] + tokens])

    for sample, before, tokens in prefixes.loans():
        if not values(sample, tokens).equal(values(before, tokens)):
            raise InputError(
                f"at_tokens({name!r}) has no one value on a shared prefix, where samples differ "
                "in that field; read it with at_labels, or plan without share_prefixes"
            )
