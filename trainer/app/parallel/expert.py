"""Expert parallelism: tokens travel to the rank that holds their expert, and back."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...attention.exchange import all_to_all_on

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Takes rows and each one's expert among those of this rank, and returns a row for each."""


def through_experts(
    rows: Tensor, experts: Tensor, count: int, run: RunExperts, axis: DeviceMesh | None
) -> Tensor:
    """Apply to each row its expert, wherever that lives.

    `experts` is ascending, and names for each row one of the layer's `count` experts. All ranks of
    `axis` must call this, with or without rows. The host waits for the device once, because an
    all-to-all takes its sizes from the host.
    """
    if axis is None:
        return run(rows, experts)
    group, peers = axis.get_group(), axis.size()
    numbers = torch.arange(count + 1, device=rows.device)
    outgoing = torch.searchsorted(experts, numbers).diff().view(peers, -1)
    incoming = torch.empty_like(outgoing)  # [from which peer, for which local expert]
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received = torch.stack([outgoing, incoming]).sum(2).tolist()

    own = numbers[: count // peers].repeat(peers)
    owners = own.repeat_interleave(incoming.flatten(), output_size=sum(received))
    dispatched = all_to_all_on(rows, sent, received, group)
    return all_to_all_on(run(dispatched, owners), received, sent, group)
