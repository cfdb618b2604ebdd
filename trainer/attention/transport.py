"""Passes keys and values, or their gradients, round a ring while the caller computes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..device import Stopwatch
from ..groups import Buffers, CpGroup

Pair = tuple[Tensor, Tensor]


@dataclass(eq=False)
class Transfer:
    """One hop: a pair being sent to the next rank, and one being received from the previous."""

    leaving: Pair
    arriving: Pair
    requests: list[dist.Work]


class Link:
    """A rank's connection to the members `stride` before and after it, for one pass."""

    def __init__(self, group: CpGroup, stride: int, buffers: Buffers, waits: Stopwatch) -> None:
        self.size = group.size // stride
        self._process_group, self._buffers, self._waits = group.process_group, buffers, waits
        self._previous = group.ranks[(group.index - stride) % group.size]
        self._following = group.ranks[(group.index + stride) % group.size]
        self._in_flight: list[Transfer] = []

    def borrow(self, like: Pair, dtype: torch.dtype) -> Pair:
        """Buffers shaped like this pair, from the group's pool. Return them with `give_back`."""
        keys, values = (self._buffers.borrow(t.shape, dtype, t.device) for t in like)
        return keys, values

    def give_back(self, pair: Pair) -> None:
        for tensor in pair:
            self._buffers.give_back(tensor)

    def pass_on(self, pair: Pair) -> Transfer:
        """Start a transfer. The pair must be contiguous, and unchanged until `receive`."""
        arriving, group = self.borrow(pair, pair[0].dtype), self._process_group
        # One batch: NCCL would deadlock on a cycle of single sends, and would open a new
        # communicator for each pair of ranks. Receives come first: gloo tells the sender of
        # them on the socket that the sends then fill.
        operations = [dist.P2POp(dist.irecv, t, self._previous, group) for t in arriving]
        operations += [dist.P2POp(dist.isend, t, self._following, group) for t in pair]
        self._in_flight.append(Transfer(pair, arriving, dist.batch_isend_irecv(operations)))
        return self._in_flight[-1]

    def receive(self, transfer: Transfer) -> Pair:
        """Wait for a transfer, once. On CUDA this orders the streams, and the host goes on."""
        self._in_flight.remove(transfer)
        with self._waits.running():
            for request in transfer.requests:
                request.wait()
        return transfer.arriving

    def swap(self, transfer: Transfer) -> Pair:
        """Like `receive`, and also returns the buffers of the sent pair to the pool."""
        arrived = self.receive(transfer)
        self.give_back(transfer.leaving)
        return arrived

    def circulate(self, own: Pair) -> Iterator[Pair]:
        """Yields `own`, then each other member's pair, while the next one is in transit."""
        held = own
        for _ in range(self.size - 1):
            transfer = self.pass_on(held)
            yield held
            held = self.receive(transfer) if held is own else self.swap(transfer)
        yield held
        if held is not own:
            self.give_back(held)

    def drain(self) -> None:
        """Completes the transfers left open by a kernel's error, lest the next pass receive them.

        The neighbours need nothing more from us to reach the same hop, so these waits end.
        """
        with contextlib.suppress(RuntimeError):  # the first error is the one to report
            while self._in_flight:
                self.receive(self._in_flight[0])


@contextlib.contextmanager
def links(group: CpGroup, waits: Stopwatch) -> Iterator[tuple[Link, Link]]:
    """The inner ring, and the outer ring among the ranks with one index in each inner ring.

    In a flat ring the inner one is the whole group, and the outer one has a single member.
    """
    inner = group.inner or group
    both = Link(inner, 1, group.buffers, waits), Link(group, inner.size, group.buffers, waits)
    try:
        yield both
    except Exception:
        for link in both:
            link.drain()
        raise
