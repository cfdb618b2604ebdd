"""Sums gradients over ranks once per step, and measures their global norm."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...sharding import local
from .mesh import Mesh, parts_of, sharded_over, sum_over, under_fsdp

BUCKET_BYTES = 64 * 2**20


class _Bucket:
    """One flat buffer, which some parameters' gradients are views of."""

    def __init__(self, parameters: Sequence[nn.Parameter], axis: DeviceMesh | None) -> None:
        self.parameters, self.axis = parameters, axis
        self.pending = 0
        shards = [local(parameter.detach()) for parameter in parameters]
        sizes = [shard.numel() for shard in shards]
        self.buffer = shards[0].new_zeros(sum(sizes))
        for parameter, shard, part in zip(
            parameters, shards, self.buffer.split(sizes), strict=True
        ):
            view = part.view_as(shard)
            if isinstance(parameter, DTensor):
                view = DTensor.from_local(view, parameter.device_mesh, parameter.placements)
            parameter.grad = view


class Gradients:
    """Buckets are reduced in one fixed order, so ranks may start at different moments."""

    def __init__(self, model: nn.Module, mesh: Mesh, optional: Iterable[nn.Parameter] = ()) -> None:
        """`optional` are the parameters that a step may not use on any rank."""
        self._mesh = mesh
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._under_fsdp = [p for p in self.parameters if under_fsdp(p)]
        others = [p for p in reversed(self.parameters) if not under_fsdp(p)]
        experts = [p for p in others if "expert" in sharded_over(p)]
        dense = [p for p in others if "expert" not in sharded_over(p)]
        self._buckets = [_Bucket(part, mesh.expert_copies) for part in _in_buckets(experts)]
        self._buckets += [_Bucket(part, mesh.domain) for part in _in_buckets(dense)]
        backward_order = {id(p): index for index, p in enumerate(others)}
        self._buckets.sort(key=lambda bucket: backward_order[id(bucket.parameters[-1])])
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.parameters}
        for parameter in others:
            parameter.register_post_accumulate_grad_hook(self._accumulated)
        self._optional = [p for p in optional if id(p) in self._bucket_of]
        self._used: set[int] = set()
        self._overlapping = False
        self._started = 0
        self._works: list[dist.Work] = []

    def zero(self) -> None:
        self._used.clear()
        for bucket in self._buckets:
            bucket.buffer.zero_()
        for parameter in self._under_fsdp:
            parameter.grad = None

    def overlap_next_backward(self) -> None:
        """Start each bucket as soon as the coming backward, the step's last, has filled it."""
        self._overlapping = True
        for bucket in self._buckets:
            bucket.pending = len(bucket.parameters)

    def reduce(self) -> None:
        self._overlapping = False
        while self._started < len(self._buckets):
            self._start_next()
        for work in self._works:
            work.wait()
        self._started, self._works = 0, []
        if self._mesh.settings.sequence_parallel:  # each peer has seen only its share of the tokens
            for parameter, gradient in self._shards():
                if "tensor" not in sharded_over(parameter):
                    sum_over(gradient, self._mesh.tensor)

    def norm(self) -> float:
        """Over all ranks and stages, counting each weight once."""
        ranks_in_stage = self._mesh.domain.size() * self._mesh.tensor.size()
        if not (shards := list(self._shards())):  # only a tower learns, and the step has no image
            return 0.0
        parameters, gradients = zip(*shards, strict=True)
        shares = [parts_of(parameter) / ranks_in_stage for parameter in parameters]
        norms = torch.stack(torch._foreach_norm(list(gradients))).double()
        total = norms.square() @ norms.new_tensor(shares)
        if dist.get_world_size() > 1:
            dist.all_reduce(total)
        return float(total.sqrt())

    def scale(self, factor: float) -> None:
        torch._foreach_mul_([gradient for _, gradient in self._shards()], factor)

    @contextmanager
    def without_unused(self) -> Iterator[None]:
        """In this block, an optional parameter that no rank used has no gradient, as under FSDP.

        Given a bucket's zeros, Adam would move it by its momentum and its weight decay.
        """
        unused = []
        if self._optional:
            used = [id(parameter) in self._used for parameter in self._optional]
            counts = torch.tensor(used, dtype=torch.int32, device=self._mesh.device)
            sum_over(counts, self._mesh.domain)
            unused = [
                (p, p.grad) for p, n in zip(self._optional, counts.tolist(), strict=True) if not n
            ]
        for parameter, _ in unused:
            parameter.grad = None
        yield
        for parameter, gradient in unused:
            parameter.grad = gradient

    def _shards(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        return ((p, local(p.grad)) for p in self.parameters if p.grad is not None)

    def _accumulated(self, parameter: Tensor) -> None:
        self._used.add(id(parameter))
        if not self._overlapping:
            return
        self._bucket_of[id(parameter)].pending -= 1
        while self._started < len(self._buckets) and not self._buckets[self._started].pending:
            self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[self._started]
        self._started += 1
        if bucket.axis is not None and bucket.axis.size() > 1:
            group = bucket.axis.get_group()
            self._works.append(dist.all_reduce(bucket.buffer, group=group, async_op=True))


def _in_buckets(parameters: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    bucket: list[nn.Parameter] = []
    size = 0
    for parameter in parameters:
        if bucket and (size >= BUCKET_BYTES or parameter.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(parameter)
        size += local(parameter.detach()).nbytes
    if bucket:
        yield bucket
