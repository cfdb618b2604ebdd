"""A group's ranks as threads of one process, since NCCL cannot put two ranks on one GPU."""

import collections
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from trainer.attention import exchange, transport
from trainer.groups import CpGroup


class _Wires:
    """What the ring uses of `torch.distributed`. A "process group" is the caller's rank."""

    isend, irecv = "send", "receive"

    def __init__(self):
        self.queues, self._counts = {}, collections.Counter()

    def _wire(self, kind, source, target):
        """The nth send on a link meets its nth receive, in whatever order they are awaited."""
        self._counts[kind, source, target] += 1
        key = source, target, self._counts[kind, source, target]
        return self.queues.setdefault(key, queue.SimpleQueue())

    def P2POp(self, kind, tensor, peer, rank):
        assert tensor.is_contiguous()
        return kind, tensor, peer, rank

    def batch_isend_irecv(self, operations):
        waits = []
        for kind, tensor, peer, rank in operations:
            if kind == self.isend:
                self._wire(self.isend, rank, peer).put(tensor.clone())
                waits.append(partial(self._check_unchanged, tensor, tensor._version))
            else:
                tensor.fill_(torch.nan)  # so that a read before the wait shows
                waits.append(partial(self._deliver, self._wire(self.irecv, peer, rank), tensor))
        return [SimpleNamespace(wait=wait) for wait in waits]

    def all_to_all_single(self, result, rows, received, sent, group):
        rank = group
        for peer, part in enumerate(rows.split(sent)):
            self._wire(self.isend, rank, peer).put(part.clone())
        for peer, part in enumerate(result.split(received)):
            self._deliver(self._wire(self.irecv, peer, rank), part)

    @staticmethod
    def _check_unchanged(tensor, version):
        assert tensor._version == version, "a tensor changed while it was being sent"

    @staticmethod
    def _deliver(wire, tensor):
        sent = wire.get(timeout=60)
        assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype)
        tensor.copy_(sent)


def run_group(cp_size, function, lap=None):
    """Call `function(group)` as each rank, and return the groups and results in rank order."""

    def as_rank(group):
        # Autograd otherwise runs a GPU's backward passes in one thread, where ranks cannot meet.
        with torch.autograd.set_multithreading_enabled(False):
            return function(group)

    groups = [CpGroup(tuple(range(cp_size)), rank, rank) for rank in range(cp_size)]
    if lap:
        nodes = [tuple(range(first, first + lap)) for first in range(0, cp_size, lap)]
        inner = [CpGroup(nodes[rank // lap], rank % lap, rank) for rank in range(cp_size)]
        groups = [replace(group, inner=inner[group.index]) for group in groups]
    wires = _Wires()
    with (
        mock.patch.object(transport, "dist", wires),
        mock.patch.object(exchange, "dist", wires),
        ThreadPoolExecutor(cp_size) as threads,
    ):
        results = list(threads.map(as_rank, groups))
    assert all(wire.empty() for wire in wires.queues.values())
    return list(zip(groups, results, strict=True))


def verify_group(pack, cp_size, lap=None, backend=None):
    expected = pack.expected()
    outcomes = run_group(cp_size, partial(pack.run, backend=backend), lap)
    for group, results in outcomes:
        pack.check(group, results, expected)
    pack.check_sinks([results for _, results in outcomes], expected)
