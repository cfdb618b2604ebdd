"""A group's ranks as threads of one process, since NCCL cannot put two ranks on one GPU."""

import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from trainer.attention import transport
from trainer.groups import CpGroup


class _Wires:
    """What the ring uses of `torch.distributed`. A "process group" is the caller's rank."""

    isend, irecv = "send", "receive"

    def __init__(self, size):
        self.queues = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}

    def P2POp(self, kind, tensor, peer, rank):
        assert tensor.is_contiguous()
        return kind, tensor, peer, rank

    def batch_isend_irecv(self, operations):
        waits = []
        for kind, tensor, peer, rank in operations:
            if kind == self.isend:
                self.queues[rank, peer].put(tensor.clone())
                waits.append(partial(self._check_unchanged, tensor, tensor._version))
            else:
                tensor.fill_(torch.nan)  # so that a read before the wait shows
                waits.append(partial(self._deliver, self.queues[peer, rank], tensor))
        return [SimpleNamespace(wait=wait) for wait in waits]

    @staticmethod
    def _check_unchanged(tensor, version):
        assert tensor._version == version, "a tensor changed while it was being sent"

    @staticmethod
    def _deliver(wire, tensor):
        sent = wire.get(timeout=60)
        assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype)
        tensor.copy_(sent)


def run_group(cp_size, function):
    """Call `function(group)` as each rank, and return the groups and results in rank order."""

    def as_rank(group):
        # Autograd otherwise runs a GPU's backward passes in one thread, where ranks cannot meet.
        with torch.autograd.set_multithreading_enabled(False):
            return function(group)

    groups = [CpGroup(tuple(range(cp_size)), rank, rank) for rank in range(cp_size)]
    wires = _Wires(cp_size)
    with mock.patch.object(transport, "dist", wires), ThreadPoolExecutor(cp_size) as threads:
        results = list(threads.map(as_rank, groups))
    assert all(wire.empty() for wire in wires.queues.values())
    return list(zip(groups, results, strict=True))


def verify_group(pack, cp_size):
    expected = pack.expected()
    for group, results in run_group(cp_size, pack.run):
        pack.check(group, results, expected)
