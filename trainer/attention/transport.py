"""Passes tensors one hop round a group's ring while the caller computes."""

import contextlib
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from .layout import PackLayout

Pair = tuple[Tensor, Tensor]


class Transfer:
    """A pair of tensors on its way from the previous rank."""

    def __init__(self, arriving: Pair, operations: list[dist.P2POp]) -> None:
        self.arriving = arriving
        self.operations = operations  # keeps the outgoing tensors alive
        self.requests = dist.batch_isend_irecv(operations)


class Link:
    """A rank's connection to its two neighbours, for one forward or one backward pass."""

    def __init__(self, layout: PackLayout) -> None:
        self._layout = layout
        self._in_flight: list[Transfer] = []

    def pass_on(self, keys: Tensor, values: Tensor) -> Transfer:
        """Start sending to the next rank and receiving the like from the previous one.

        The tensors must be contiguous. They may be read, but not changed, until `receive`.
        """
        group = self._layout.group
        previous = group.ranks[(group.index - 1) % group.size]
        following = group.ranks[(group.index + 1) % group.size]
        arriving = torch.empty_like(keys), torch.empty_like(values)
        # One batch: NCCL would deadlock on a cycle of single sends, and would open a new
        # communicator for each pair of ranks.
        operations = [dist.P2POp(dist.irecv, t, previous, group.process_group) for t in arriving]
        operations += [
            dist.P2POp(dist.isend, t, following, group.process_group) for t in (keys, values)
        ]
        transfer = Transfer(arriving, operations)
        self._in_flight.append(transfer)
        return transfer

    def receive(self, transfer: Transfer) -> Pair:
        """Wait for a transfer, once. On CUDA this orders the streams, and the host goes on."""
        self._in_flight.remove(transfer)
        with self._layout._waits.running():
            for request in transfer.requests:
                request.wait()
        transfer.requests.clear()
        transfer.operations.clear()
        return transfer.arriving

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A transfer abandoned by a failing kernel would be matched with the next microbatch's.
        # The neighbours need nothing more from us to reach the same hop, so these waits end.
        if isinstance(error, Exception):
            with contextlib.suppress(RuntimeError):  # the first error is the one to report
                while self._in_flight:
                    self.receive(self._in_flight[0])
