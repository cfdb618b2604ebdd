"""Expert parallelism: tokens travel to the rank that holds their expert, and back."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...attention.exchange import deal

RunExperts = Callable[[Tensor, list[int]], Tensor]
"""Takes rows sorted by local expert and how many each expert has, and returns a row for each."""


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
    guests = deal(rows, sent, received, group)
    outputs = run(guests[by_expert], incoming.sum(0).tolist())
    return deal(outputs[by_expert.argsort()], received, sent, group)
