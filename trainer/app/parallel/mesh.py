"""Maps world ranks to a pipeline stage, a place in the DP × CP domain and a tensor rank."""

from __future__ import annotations

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from scheduler_service.costs.settings import Settings

from ...groups import COLLECTIVE_TIMEOUT, CpGroup, warm


class Mesh:
    """Tensor peers are neighbours, then come the domain's places, then the stages.

    Each axis is a one-dimensional `DeviceMesh`. Expert parallelism cuts the domain again, into
    neighbours that hold different experts (`expert`) and copies of them (`expert_copies`).
    """

    def __init__(
        self, settings: Settings, device: torch.device, timeout: timedelta = COLLECTIVE_TIMEOUT
    ) -> None:
        """Collective over the world."""
        self.settings, self.device = settings, device
        self.weight_dtype = torch.float64 if settings.precision == "fp64" else torch.float32
        # The GPU's attention kernels take nothing wider.
        auto = settings.precision == "auto"
        narrow = settings.precision == "bf16" or (auto and device.type == "cuda")
        self.compute_dtype = torch.bfloat16 if narrow else self.weight_dtype
        places = settings.domain_size(dist.get_world_size())
        mesh = init_device_mesh(
            device.type,
            (settings.pipeline, places, settings.tensor),
            mesh_dim_names=("pipeline", "domain", "tensor"),
        )
        self.pipeline, self.domain, self.tensor = mesh["pipeline"], mesh["domain"], mesh["tensor"]
        self.domains: list[list[int]] = mesh.mesh.permute(0, 2, 1).reshape(-1, places).tolist()
        self.expert: DeviceMesh | None = None
        self.expert_copies: DeviceMesh | None = None
        if settings.expert > 1:
            cut = init_device_mesh(
                device.type,
                (settings.pipeline, places // settings.expert, settings.expert, settings.tensor),
                mesh_dim_names=("pipeline", "expert_copies", "expert", "tensor"),
            )
            self.expert, self.expert_copies = cut["expert"], cut["expert_copies"]
        for axis in (self.pipeline, self.domain, self.tensor, self.expert, self.expert_copies):
            if axis is not None and axis.size() > 1:
                axis.get_group().set_timeout(timeout)  # a mesh's groups start with torch's default
                group = CpGroup(tuple(axis.mesh.tolist()), axis.get_local_rank(), axis.get_group())
                # Stages send both ways, and experts to all of their peers.
                hops = range(1, group.size) if axis is self.expert else (1, -1)
                warm(group, device, hops if axis is self.expert or axis is self.pipeline else ())

    @property
    def stage(self) -> int:
        return self.pipeline.get_local_rank()

    def places_per_node(self, ranks_per_node: int) -> int:
        """The largest aligned run of the domain's places that never crosses a node."""
        places = max(ranks_per_node // self.settings.tensor, 1)
        if self.domain.size() <= places and places % self.domain.size() == 0:
            return self.domain.size()
        # Later stages may start in the middle of a node.
        return math.gcd(places, self.domain.size()) if self.settings.pipeline > 1 else places


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded. Gradients flow through."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_over(tensor: Tensor) -> tuple[str, ...]:
    """The names of the axes that a parameter is cut along."""
    return (tensor.device_mesh.mesh_dim_names or ()) if isinstance(tensor, DTensor) else ()


def shard_parameter(module: torch.nn.Module, name: str, axis: DeviceMesh, dim: int) -> None:
    """Keep only this rank's slice of a parameter that all ranks of `axis` hold whole."""
    mine = module.get_parameter(name).detach().chunk(axis.size(), dim)[axis.get_local_rank()]
    sharded = DTensor.from_local(
        mine.clone(memory_format=torch.contiguous_format), axis, [Shard(dim)]
    )
    module.register_parameter(name, torch.nn.Parameter(sharded))


def sum_over(tensor: Tensor, axis: DeviceMesh | None) -> None:
    if axis is not None and axis.size() > 1:
        dist.all_reduce(tensor, group=axis.get_group())
