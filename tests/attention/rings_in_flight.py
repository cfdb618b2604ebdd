"""`torchrun ... -m tests.attention.rings_in_flight`: rings of every size, in use at the same time.

It runs over NCCL if there is a GPU, and otherwise over gloo. `make check-gpu` launches it.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from scheduler_service.planning import Topology
from tests.attention.reference import Pack
from trainer.app.launch import join_world
from trainer.attention import attention, keep_attention, select_backend
from trainer.groups import CpGroups, ranks_per_node

TIMEOUT = timedelta(minutes=2)  # so that a hang leaves time for the other checks


def kept(*arguments, **options):
    """Backward repeats what precedes attention, between the transfers of other microbatches."""

    def layer(q, *others):
        return attention(q.clone(), *others, **options).clone()

    return checkpoint(layer, *arguments, use_reentrant=False, context_fn=keep_attention)


def main():
    device = join_world("auto", TIMEOUT)
    topology = Topology(dist.get_world_size(), ranks_per_node(), ring="two_level")
    groups = CpGroups(topology.cp_sizes, device, timeout=TIMEOUT, topology=topology)
    shape = {"dtype": torch.bfloat16, "device": device, "heads": (8, 2), "widths": (128, 128)}
    work = [
        (Pack([700, 1, 37], group.size, seed=group.size, window=window, **shape), group)
        for group in groups
        for window in (None, 100)
    ]
    layers = [pack.layer for pack, _ in work]
    backend = select_backend("torch", groups, dtype=torch.bfloat16, layers=layers)

    # As under FSDP, a collective of the whole world is under way beside the rings.
    ones = torch.ones(2**20, device=device)
    summing = dist.all_reduce(ones, async_op=True)
    pending = [pack.forward(group, backend, kept) for pack, group in work]
    for (pack, group), backward in zip(work, pending, strict=True):
        pack.check(group, backward())
    summing.wait()
    assert ones.eq(topology.ranks).all()

    dist.barrier()
    if dist.get_rank() == 0:
        ring = "two-level" if groups.two_level else "flat"
        rings = f"{ring} rings of {topology.cp_sizes} on {backend.kernel}"
        print(f"{rings} are right, over {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
