"""Maps world ranks to a pipeline stage, a rank in the DP × CP domain and a tensor-parallel rank."""

from __future__ import annotations

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from scheduler_service.costs.settings import Settings
from scheduler_service.planning.geometry import domain_ranks_per_node

from ...groups import COLLECTIVE_TIMEOUT, CpGroup, ranks_per_node, warm
from ...runtime import compute_dtype


class Mesh:
    """The world as [pipeline, DP × CP, tensor], so tensor-parallel peers are adjacent ranks.

    Attributes:
        pipeline, domain, tensor: One-dimensional meshes.
        expert, expert_copies: The expert-parallel and expert-data-parallel meshes, which together
            cover the domain.
        shards, expert_shards: What FSDP splits dense weights and experts over, if anything. Under
            hybrid sharding, they have the replicas as a first dimension.
    """

    def __init__(
        self, settings: Settings, device: torch.device, timeout: timedelta = COLLECTIVE_TIMEOUT
    ) -> None:
        """Collective over the world."""
        self.settings, self.device, self._timeout = settings, device, timeout
        self.weight_dtype = torch.float64 if settings.precision == "fp64" else torch.float32
        self.compute_dtype = compute_dtype(settings, device)

        # Without FSDP, hidden states keep the dtype of the embedding's weight, even under autocast.
        self.hidden_dtype = self.weight_dtype if settings.sharding == "none" else self.compute_dtype
        size = settings.domain_size(dist.get_world_size())
        mesh = self._mesh_with(domain=size)
        self.pipeline, self.domain, self.tensor = mesh["pipeline"], mesh["domain"], mesh["tensor"]
        self.domains: list[list[int]] = mesh.mesh.permute(0, 2, 1).reshape(-1, size).tolist()
        self.shards = None if settings.sharding == "none" else self.domain
        shard_size = self._ranks_in_smallest_node() if settings.sharding == "hybrid" else size
        if shard_size < size:
            mesh = self._mesh_with(replicas=size // shard_size, shards=shard_size)
            self.shards, self.tensor = mesh["replicas", "shards"], mesh["tensor"]

        self.expert: DeviceMesh | None = None
        self.expert_copies: DeviceMesh | None = None
        self.expert_shards: DeviceMesh | None = None
        if (experts := settings.expert) > 1:
            mesh = self._mesh_with(expert_copies=size // experts, expert=experts)
            self.expert, self.expert_copies = mesh["expert"], mesh["expert_copies"]
            if self.shards is not None and shard_size > experts and shard_size % experts == 0:
                self.expert_shards = self.expert_copies
                if shard_size < size:
                    sizes = {"replicas": size // shard_size, "shards": shard_size // experts}
                    mesh = self._mesh_with(**sizes, expert=experts)
                    self.expert, self.expert_shards = mesh["expert"], mesh["replicas", "shards"]
        self._warm()

    @property
    def stage(self) -> int:
        return self.pipeline.get_local_rank()

    def domain_ranks_per_node(self) -> int:
        settings = self.settings
        return domain_ranks_per_node(
            ranks_per_node(), self.domain.size(), settings.tensor, settings.pipeline
        )

    def _ranks_in_smallest_node(self) -> int:
        """Ranks must make the same groups even if nodes differ, which is refused later."""
        fewest = torch.tensor(self.domain_ranks_per_node(), device=self.device)
        dist.all_reduce(fewest, dist.ReduceOp.MIN)
        return math.gcd(int(fewest), self.domain.size())

    def _mesh_with(self, **domain: int) -> DeviceMesh:
        """The world, with these axes in place of the domain."""
        sizes = {"pipeline": self.settings.pipeline, **domain, "tensor": self.settings.tensor}
        return init_device_mesh(self.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    def _warm(self) -> None:
        axes = [self.pipeline, self.domain, self.tensor, self.expert, self.expert_copies]
        for shards in (self.shards, self.expert_shards):
            if shards is not None and shards.ndim > 1:
                axes += [shards["replicas"], shards["shards"]]
        for axis in axes:
            if axis is not None and axis.size() > 1:
                axis.get_group().set_timeout(self._timeout)  # it starts with torch's default
                group = CpGroup(tuple(axis.mesh.tolist()), axis.get_local_rank(), axis.get_group())
                # Stages send both ways, and experts to all of their peers.
                hops = range(1, group.size) if axis is self.expert else (1, -1)
                sends = axis is self.expert or axis is self.pipeline
                warm(group, self.device, hops if sends else ())


def sharded_over(tensor: Tensor) -> tuple[str, ...]:
    """The names of the axes that a parameter is cut along."""
    if not isinstance(tensor, DTensor):
        return ()
    axes = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    return tuple(name for name, placement in axes if not placement.is_replicate())


def under_fsdp(parameter: Tensor) -> bool:
    return bool({"domain", "shards", "expert_copies"}.intersection(sharded_over(parameter)))


def parts_of(tensor: Tensor) -> int:
    """The number of distinct shards of a tensor, over all ranks."""
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def shard_parameter(module: nn.Module, name: str, axis: DeviceMesh, dim: int) -> None:
    """Cut a parameter that is still on the meta device into equal parts."""
    whole = module.get_parameter(name)
    part = whole.detach().chunk(axis.size(), dim)[0].clone(memory_format=torch.contiguous_format)
    sharded = DTensor.from_local(part, axis, [Shard(dim)])
    module.register_parameter(name, nn.Parameter(sharded, whole.requires_grad))


def sum_over(tensor: Tensor, axis: DeviceMesh | None) -> None:
    if axis is not None and axis.size() > 1:
        dist.all_reduce(tensor, group=axis.get_group())
