"""Differentiable exchanges of rows within a group.

Each is a collective over the group, in backward too. So every member's loss must depend on the
result, even an empty one, or that member skips the backward exchange and the others hang.
`CpGroups.connect_all_pairs` opens the connections ahead of time.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..device import Stopwatch, upload
from ..groups import CpGroup
from .sharding import Ints, Runs


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        sent: list[int],
        received: list[int],
        group: dist.ProcessGroup | None,
        waits: Stopwatch | None,
    ) -> Tensor:
        ctx.reversed = received, sent, group, waits
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with waits.running() if waits else contextlib.nullcontext():
            dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all_on(gradient, *ctx.reversed), None, None, None, None


def all_to_all_on(
    rows: Tensor,
    sent: list[int],
    received: list[int],
    group: dist.ProcessGroup | None,
    waits: Stopwatch | None = None,
) -> Tensor:
    """A differentiable all-to-all of rows on any process group, not only on a CP group."""
    result: Tensor = _AllToAll.apply(rows, sent, received, group, waits)  # type: ignore[no-untyped-call]
    return result


def all_to_all(
    rows: Tensor,
    send_counts: Sequence[int],
    receive_counts: Sequence[int],
    group: CpGroup,
    waits: Stopwatch | None = None,
) -> Tensor:
    """Sends consecutive `send_counts` rows to each member, and returns the rows received.

    A count may be 0. With `waits=layout.waits`, the time shows in `layout.wait_seconds`.
    """
    if group.size == 1:
        return rows
    sent, received = [int(n) for n in send_counts], [int(n) for n in receive_counts]
    return all_to_all_on(rows, sent, received, group.process_group, waits)


def all_gather(tensor: Tensor, group: CpGroup, waits: Stopwatch | None = None) -> Tensor:
    """Every member's tensor, `[group.size, *tensor.shape]`. Backward sums over the members."""
    ones = [1] * group.size
    return all_to_all(tensor.expand(group.size, *tensor.shape), ones, ones, group, waits)


class RowExchange:
    """Brings each member the rows of a pack that it wants, from whichever members hold them.

    `held` and `wanted` have one entry for each member, and all members pass the same lists. Each
    member's held runs ascend, and together they cover the pack once. Wanted runs may overlap and
    come in any order; a row still travels to a member only once. The constructor does not
    communicate.
    """

    def __init__(
        self,
        held: Sequence[Runs],
        wanted: Sequence[Runs],
        group: CpGroup,
        device: torch.device,
        waits: Stopwatch | None = None,
    ) -> None:
        self._group, self._waits = group, waits
        rows_of = [runs.indices() for runs in held]
        own_rows, own_wanted = rows_of[group.index], wanted[group.index]
        self._held_rows = len(own_rows)
        leaving = [_within(own_rows, runs) for runs in wanted]
        arriving = [rows[_within(rows, own_wanted)] for rows in rows_of]
        self._sent, self._received = list(map(len, leaving)), list(map(len, arriving))
        arrival_index = np.empty(sum(map(len, rows_of)), np.int64)
        arrival_index[np.concatenate(arriving)] = np.arange(sum(self._received))
        self._leaving = upload(np.concatenate(leaving), device)
        self._order = upload(arrival_index[own_wanted.indices()], device)

    def __call__(self, rows: Tensor) -> Tensor:
        """`[held rows, ...]` to `[wanted rows, ...]`."""
        leaving = rows.index_select(0, self._leaving)
        arrived = all_to_all(leaving, self._sent, self._received, self._group, self._waits)
        return arrived.index_select(0, self._order)

    def sum_back(self, rows: Tensor) -> Tensor:
        """The transpose: each held row gets the sum of the wanted rows that came from it."""
        shape = rows.shape[1:]
        merged = rows.new_zeros(sum(self._received), *shape).index_add_(0, self._order, rows)
        returned = all_to_all(merged, self._received, self._sent, self._group, self._waits)
        return rows.new_zeros(self._held_rows, *shape).index_add_(0, self._leaving, returned)


def _within(rows: Ints, runs: Runs) -> Ints:
    """The indices into the ascending `rows` of those that lie in one of the runs."""
    opened, closed = (
        np.bincount(rows.searchsorted(edges), minlength=len(rows) + 1)
        for edges in (runs.starts, runs.starts + runs.lengths)
    )
    return np.flatnonzero(np.cumsum(opened - closed))
