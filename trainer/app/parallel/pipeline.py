"""Runs a step's microbatches through the stages, one forward then one backward (1F1B).

The sends are explicit because torch.distributed.pipelining keeps the first shape that it sees.
Here every stage reads the same plan, so it knows each microbatch's shape without being told.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step

Forward = Callable[[PackedMicrobatch, Tensor | None], tuple[Tensor | None, Tensor | None]]
"""From the stage's input, if it has one, to its output and its part of the loss, if any."""

Buffer = Callable[[PackedMicrobatch], Tensor]
"""An empty tensor like the one that stages exchange for a microbatch."""

_PREVIOUS, _NEXT = -1, 1


class _InFlight(NamedTuple):
    microbatch: PackedMicrobatch
    input: Tensor | None
    output: Tensor | None
    loss: Tensor | None


class Pipeline:
    def __init__(self, axis: DeviceMesh, forward: Forward, buffer: Buffer) -> None:
        self._group, self._ranks = axis.get_group(), axis.mesh.tolist()
        self._stage = axis.get_local_rank()
        self._run, self._buffer = forward, buffer

    def forward_backward(self, step: Step) -> None:
        microbatches = step.microbatches
        warm_up = min(len(self._ranks) - self._stage - 1, len(microbatches))
        in_flight: deque[_InFlight] = deque()
        for microbatch in microbatches[:warm_up]:
            in_flight.append(
                self._forward(step, microbatch, self._send_recv(_PREVIOUS, None, microbatch))
            )
            self._send_recv(_NEXT, in_flight[-1].output, None)
        upstream = None  # the gradient that the previous stage is owed
        for microbatch in microbatches[warm_up:]:
            hidden = self._send_recv(_PREVIOUS, upstream, microbatch)
            in_flight.append(self._forward(step, microbatch, hidden))
            gradient = self._send_recv(_NEXT, in_flight[-1].output, in_flight[0].microbatch)
            upstream = self._backward(step, in_flight.popleft(), gradient)
        self._send_recv(_PREVIOUS, upstream, None)
        while in_flight:
            gradient = self._send_recv(_NEXT, None, in_flight[0].microbatch)
            self._send_recv(_PREVIOUS, self._backward(step, in_flight.popleft(), gradient), None)

    def forward_only(self, step: Step) -> None:
        for microbatch in step.microbatches:
            done = self._forward(step, microbatch, self._send_recv(_PREVIOUS, None, microbatch))
            self._send_recv(_NEXT, done.output, None)

    def _forward(
        self, step: Step, microbatch: PackedMicrobatch, hidden: Tensor | None
    ) -> _InFlight:
        if hidden is not None:
            hidden.requires_grad_()
        with step.timing(microbatch):
            return _InFlight(microbatch, hidden, *self._run(microbatch, hidden))

    def _backward(self, step: Step, done: _InFlight, gradient: Tensor | None) -> Tensor | None:
        seeds = [] if done.output is None else [(done.output, gradient)]
        if done.loss is not None:  # a middle stage has one too, if it holds routers
            seeds.append((done.loss, None))
        with step.timing(done.microbatch):
            roots, gradients = zip(*seeds, strict=True)
            torch.autograd.backward(roots, gradients)
        return None if done.input is None else done.input.grad

    def _send_recv(
        self, side: int, send: Tensor | None, receive: PackedMicrobatch | None
    ) -> Tensor | None:
        """Send to a neighbour and receive from it in one batch, so neither blocks the other."""
        if not 0 <= self._stage + side < len(self._ranks):
            return None
        peer = self._ranks[self._stage + side]
        received = None if receive is None else self._buffer(receive)
        operations = []
        if send is not None:
            operations.append(dist.P2POp(dist.isend, send.detach().contiguous(), peer, self._group))
        if received is not None:
            operations.append(dist.P2POp(dist.irecv, received, peer, self._group))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return received
