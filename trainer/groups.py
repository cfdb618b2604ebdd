"""The context-parallel groups of a job, all built and warmed before its first step."""

from __future__ import annotations

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from scheduler_service import nccl
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from scheduler_service.planning.geometry import groups_of

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
# NCCL chooses an algorithm by a message's size, and connects each at its first use.
_WARM_BYTES = {"cuda": (4, 2**16, 2**20, 2**24, 2**28)}
_LARGEST_CP_COLLECTIVE = 2**24  # a group's large messages go from rank to rank

_log = logging.getLogger(__name__)


def wait_seconds(collective_timeout: timedelta = COLLECTIVE_TIMEOUT) -> float:
    """The deadline of our own waits. They end first, since they can name the cause."""
    return 0.8 * collective_timeout.total_seconds()


WAIT_SECONDS = wait_seconds()


def require_process_group() -> None:
    if not dist.is_initialized():
        raise InputError(
            "dyncp needs a process group; launch with torchrun and call "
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


class Buffers:
    """Memory for transfers, used again by every hop, layer and microbatch.

    The allocator cannot reuse a tensor that NCCL has touched until the device is done with it. So
    with fresh ones, a host that runs ahead of its GPU would pile up gigabytes.
    """

    def __init__(self) -> None:
        self._spare: defaultdict[object, list[Tensor]] = defaultdict(list)

    def borrow(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        spare, size = self._free_list(dtype, device), math.prod(shape)
        if not spare or len(memory := spare.pop()) < size:
            with torch.inference_mode(False):
                memory = torch.empty(size, dtype=dtype, device=device)
        return memory[:size].view(*shape)

    def give_back(self, tensor: Tensor) -> None:
        """Work already queued on the current stream may still use it."""
        if tensor._base is not None:
            self._free_list(tensor.dtype, tensor.device).append(tensor._base)

    def _free_list(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else device
        return self._spare[dtype, stream]


@dataclass(frozen=True)
class CpGroup:
    """The ranks that share one microbatch."""

    ranks: tuple[int, ...]  # world ranks, in ring order
    index: int  # this rank's CP rank: its index in `ranks`
    process_group: dist.ProcessGroup | None  # None in a group of one, which never communicates
    # In a two-level ring, the members that make laps with this rank inside its node. They have
    # their own communicator, since NCCL gives few channels to any link of one that spans nodes.
    inner: CpGroup | None = None
    buffers: Buffers = field(default_factory=Buffers, compare=False, repr=False)

    @property
    def size(self) -> int:
        return len(self.ranks)


def warm(
    group: CpGroup, device: torch.device, hops: Iterable[int] = (1,), largest: float = math.inf
) -> None:
    """Run collectives of up to `largest` bytes, and send to the members `hops` further on.

    NCCL connects at first use, which would otherwise cost seconds and memory mid-run.
    """
    if (handle := group.process_group) is None:
        return
    sent, received = torch.zeros(1, device=device), torch.zeros(1, device=device)
    dist.all_reduce(sent, group=handle)
    for size in _WARM_BYTES.get(device.type, ()):
        if size <= largest:
            whole = torch.zeros(group.size, -(-size // (4 * group.size)), device=device)
            part = torch.empty_like(whole[0])
            dist.all_reduce(whole, group=handle)
            dist.reduce_scatter(part, list(whole), group=handle)
            dist.all_gather(list(whole), part, handle)
    for hop in hops:  # one element opens all of a link's channels
        to, source = (group.ranks[(group.index + step) % group.size] for step in (hop, -hop))
        exchange = [
            dist.P2POp(dist.isend, sent, to, handle),
            dist.P2POp(dist.irecv, received, source, handle),
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
    received.cpu()  # finish on the device before another communicator starts


def warm_world(device: torch.device) -> None:
    """`warm` for the default group, which may otherwise be first used at the peak of memory."""
    if (size := dist.get_world_size()) > 1:
        warm(CpGroup(tuple(range(size)), dist.get_rank(), dist.group.WORLD), device, hops=())


class CpGroups:
    """This rank's group of each size.

    Attributes:
        rank: this rank's index in the DP × CP domain.
        two_level: whether any rank has a group with a two-level ring.
    """

    def __init__(
        self,
        cp_sizes: Iterable[int],
        device: torch.device | str = "cpu",
        *,
        domains: Sequence[Sequence[int]] | None = None,
        timeout: timedelta = COLLECTIVE_TIMEOUT,
        topology: Topology | None = None,
    ) -> None:
        """Collective over the world.

        `domains` lists the world ranks of each DP × CP domain: one for each combination of
        tensor rank and pipeline stage. By default the world is one domain. `topology` gives the
        ring and the nodes; without it every ring is flat.
        """
        self.device, self.timeout = current_device(device), timeout
        if nccl.came_too_late and dist.get_rank() == 0:
            _log.warning(
                "dyncp was imported after the process group was made, so NCCL may have missed "
                "%s=1. On GPUs, rings can then deadlock with FSDP or DDP; import dyncp first, or "
                "export that variable",
                nccl.LAUNCH_ORDER,
            )
        domains = domains or [range(dist.get_world_size())]
        self.rank = next(d.index(dist.get_rank()) for d in domains if dist.get_rank() in d)
        domain_size = len(domains[0])
        sizes = sorted({1, *cp_sizes})  # an idle rank runs alone, whatever the plan's sizes
        for size in sizes:
            if domain_size % size:
                raise InputError(f"CP size {size} does not divide the {domain_size} ranks")

        laps = _inner_ring_sizes(topology, sizes) if topology else {}
        self.two_level = bool(laps)
        self._ranks_per_node = topology and topology.ranks_per_node
        self._all_pairs_connected = False
        buffers = Buffers()
        built: dict[int, CpGroup] = {}
        for size in sorted({*sizes, *laps.values()}):
            lap = laps.get((self.rank - self.rank % size, size))
            group = self._own_group(domains, size)
            built[size] = replace(group, inner=built[lap] if lap else None, buffers=buffers)
            warm(built[size], self.device, [lap or 1], _LARGEST_CP_COLLECTIVE)
        self._groups = {size: built[size] for size in sizes}
        self._built = list(built.values())

    def _own_group(self, domains: Sequence[Sequence[int]], size: int) -> CpGroup:
        """Every rank takes part in creating every group, and keeps the one that it is in."""
        backend, options = "gloo", None
        if self.device.type == "cuda":
            # At normal priority, a send could queue behind the kernel that should hide it.
            backend, options = "nccl", dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
            options._timeout = self.timeout  # or torch warns that the two differ
        for domain in domains:
            for members in groups_of(len(domain), size):
                ranks = [domain[member] for member in members]
                handle = dist.new_group(ranks, self.timeout, backend, options) if size > 1 else None
                if dist.get_rank() in ranks:
                    own = CpGroup(tuple(ranks), ranks.index(dist.get_rank()), handle)
        return own

    def __getitem__(self, cp_size: int) -> CpGroup:
        if cp_size not in self._groups:
            raise InputError(f"no group of {cp_size} ranks was built, only {list(self._groups)}")
        return self._groups[cp_size]

    def __iter__(self) -> Iterator[CpGroup]:
        return iter(self._groups.values())

    def priced(self, topology: Topology) -> Topology:
        """`topology` with the ring that these groups run, so that its plans are priced for that."""
        if self.two_level and topology.ranks_per_node != self._ranks_per_node:
            raise InputError(
                f"the groups were built for {self._ranks_per_node} ranks per node, and the "
                f"topology has {topology.ranks_per_node}; build them from this topology"
            )
        return replace(topology, ring="two_level" if self.two_level else "flat")

    def flatten(self) -> None:
        """Run flat rings from now on. Collective."""
        for group in list(self):
            if group.inner:
                self._groups[group.size] = replace(group, inner=None)
                warm(group, self.device, largest=0)
        self.two_level = False

    def connect_all_pairs(self) -> None:
        """Warm what halos and other exchanges use. Collective, and only the first call counts.

        Rings do without it, since each link over NVLink takes some 400 MB.
        """
        if not self._all_pairs_connected:
            for group in self:
                warm(group, self.device, range(1, group.size), largest=0)
        self._all_pairs_connected = True

    def close(self) -> None:
        for group in self._built:
            if group.process_group is not None and dist.is_initialized():
                dist.destroy_process_group(group.process_group)
        self._groups, self._built = {}, []


def _inner_ring_sizes(topology: Topology, sizes: Iterable[int]) -> dict[tuple[int, int], int]:
    """The inner ring's size for each two-level group, by the group's first rank and size."""
    inner_sizes = {
        (members.start, size): topology.inner_ring_size(members.start, size)
        for size in sizes
        for members in groups_of(topology.ranks, size)
    }
    return {group: inner for group, inner in inner_sizes.items() if 1 < inner < group[1]}
