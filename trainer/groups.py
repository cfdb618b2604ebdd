"""The context-parallel groups of a job, all built and warmed before its first step."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from scheduler_service.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(minutes=10)


def wait_seconds(collective_timeout: timedelta = COLLECTIVE_TIMEOUT) -> float:
    """The deadline of our own waits. They end first, since they can name the cause."""
    return 0.8 * collective_timeout.total_seconds()


WAIT_SECONDS = wait_seconds()


def require_process_group() -> None:
    if not dist.is_initialized():
        raise InputError(
            "the loader needs a process group; launch with torchrun and call "
            "torch.distributed.init_process_group() first"
        )


def ranks_per_node() -> int:
    """As torchrun or Slurm launched them."""
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
    return int(local) if local.isdigit() else min(8, dist.get_world_size())


def current_device(device: torch.device | str | None = None) -> torch.device:
    """`device` with its index, by default the kind that the world communicates on."""
    if device is None:
        device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@dataclass(frozen=True)
class CpGroup:
    """The ranks that share one microbatch."""

    ranks: tuple[int, ...]  # world ranks, in ring order
    index: int  # this rank's place among them
    process_group: dist.ProcessGroup | None  # None in a group of one, which never communicates

    @property
    def size(self) -> int:
        return len(self.ranks)


def own_group(
    partition: Iterable[Sequence[int]], device: torch.device, timeout: timedelta
) -> CpGroup:
    """Create one process group for each part of the world, and return this rank's, warmed.

    Every rank must call this with the same partition.
    """
    rank = dist.get_rank()
    backend = "nccl" if device.type == "cuda" else "gloo"
    mine = None
    for part in map(tuple, partition):
        handle = dist.new_group(list(part), timeout, backend) if len(part) > 1 else None
        if rank in part:
            mine = CpGroup(part, part.index(rank), handle)
    if mine is None:
        raise InputError(f"rank {rank} belongs to none of the given groups")
    warm(mine, device)
    return mine


def warm(group: CpGroup, device: torch.device, hops: Iterable[int] = (1,)) -> None:
    """Reduce, and send to the members that are `hops` further on.

    NCCL connects at first use, which would otherwise cost seconds and memory mid-run.
    """
    if group.process_group is None:
        return
    sent, received = torch.zeros(1, device=device), torch.zeros(1, device=device)
    dist.all_reduce(sent, group=group.process_group)
    for hop in hops:
        to, source = (group.ranks[(group.index + step) % group.size] for step in (hop, -hop))
        exchange = [
            dist.P2POp(dist.isend, sent, to, group.process_group),
            dist.P2POp(dist.irecv, received, source, group.process_group),
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
    received.cpu()  # finish on the device before another communicator starts


class CpGroups:
    """This rank's group of each size. `rank` is its place in the DP × CP domain."""

    def __init__(
        self,
        cp_sizes: Iterable[int],
        device: torch.device | str = "cpu",
        *,
        domains: Sequence[Sequence[int]] | None = None,
        timeout: timedelta = COLLECTIVE_TIMEOUT,
    ) -> None:
        """Collective over the world.

        `domains` lists the world ranks of each DP × CP domain: one for each combination of
        tensor rank and pipeline stage. By default the world is one domain.
        """
        self.device = current_device(device)
        domains = domains or [range(dist.get_world_size())]
        self.rank = next(d.index(dist.get_rank()) for d in domains if dist.get_rank() in d)
        self._groups: dict[int, CpGroup] = {}
        for size in sorted({1, *cp_sizes}):  # an idle rank runs alone, whatever the plan's sizes
            if len(domains[0]) % size:
                raise InputError(f"CP size {size} does not divide the {len(domains[0])} ranks")
            partition = (d[at : at + size] for d in domains for at in range(0, len(d), size))
            self._groups[size] = own_group(partition, self.device, timeout)

    def __getitem__(self, cp_size: int) -> CpGroup:
        if cp_size not in self._groups:
            raise InputError(f"no group of {cp_size} ranks was built, only {list(self._groups)}")
        return self._groups[cp_size]

    def __iter__(self) -> Iterator[CpGroup]:
        return iter(self._groups.values())

    def close(self) -> None:
        for group in self:
            if group.process_group is not None and dist.is_initialized():
                dist.destroy_process_group(group.process_group)
        self._groups = {}
