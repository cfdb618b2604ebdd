"""Expert parallelism: tokens travel to the rank that holds their expert, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

RunExperts = Callable[[Tensor, list[int]], Tensor]
"""Takes rows sorted by local expert and how many each expert has, and returns a row for each."""


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]


def through_experts(
    rows: Tensor, counts: list[int], run: RunExperts, axis: DeviceMesh | None
) -> Tensor:
    """Apply to each row its expert, wherever that lives.

    `rows` is sorted by expert, and `counts` has an entry for every expert of the layer. All ranks
    of `axis` must call this, with or without rows.
    """
    if axis is None:
        return run(rows, counts)
    group, peers = axis.get_group(), axis.size()
    outgoing = torch.tensor(counts).view(peers, -1)
    arriving = torch.empty_like(outgoing, device=rows.device)
    dist.all_to_all_single(arriving, outgoing.to(rows.device), group=group)
    incoming = arriving.cpu()  # [from which peer, for which local expert]
    sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()

    experts = torch.arange(incoming.shape[1]).repeat(peers).repeat_interleave(incoming.flatten())
    by_expert = experts.to(rows.device).argsort(stable=True)
    guests = _AllToAll.apply(rows, sent, received, group)  # type: ignore[no-untyped-call]
    outputs = run(guests[by_expert], incoming.sum(0).tolist())
    returned: Tensor = _AllToAll.apply(outputs[by_expert.argsort()], received, sent, group)  # type: ignore[no-untyped-call]
    return returned
