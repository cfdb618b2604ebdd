"""Joins the other ranks of a torchrun launch."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from scheduler_service.errors import InputError


def join_world(device_kind: str, timeout: timedelta) -> torch.device:
    """Start the default process group, and return this rank's device.

    Without torchrun, the world is this one process.
    """
    device = _choose_device(device_kind)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store: dist.Store
    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store across restarts, with the dead ranks' addresses still in it.
        store = dist.PrefixStore(f"try{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        store, rank, world_size = dist.HashStore(), 0, 1
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return device


def _choose_device(kind: str) -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))
    if needed > present:
        raise InputError(
            f"{needed} ranks on this node need a GPU each, and it has {present}; "
            "lower --nproc-per-node, or use --device cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
