"""Joins the other ranks of a torchrun launch."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from scheduler_service.errors import DyncpError, InputError

from ..agreement import RankError


def join_world(device_kind: str, timeout: timedelta) -> torch.device:
    """Start the default process group, and return this rank's device.

    Without torchrun, the world is this one process.
    """
    device = _choose_device(device_kind)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store: dist.Store
    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(fresh_prefix(store, rank, world_size, timeout), store)
    else:
        store, rank, world_size = dist.HashStore(), 0, 1
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return device


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """Turn a failed collective into one line. Gloo has no type of its own for that."""
    try:
        yield
    except DyncpError:
        raise
    except RuntimeError as error:
        text = str(error).strip()
        if not isinstance(error, dist.DistError) and not re.search(
            r"gloo/|Operation timed out", text
        ):
            raise
        cause = re.sub(r"^\[.*?\] ", "", text).partition("\n")[0].partition(". ")[0]
        raise RankError(
            f"another rank is frozen, gone or out of reach ({cause}); find it in the other ranks' "
            "logs or with `dyncp stats`, then resume with --load"
        ) from error


def fresh_prefix(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """A store prefix that all ranks of this launch share, and that no earlier launch has used.

    torchrun keeps its store across restarts, with the dead ranks' addresses still in it, and its
    count of restarts differs from node to node. So each rank takes a unique ticket from a
    counter in the store, and rank 0 publishes its random prefix under every ticket.
    """
    if rank:
        prefix = store.get(f"dyncp/answer/{store.add('dyncp/tickets', 1)}").decode()
        store.add(f"{prefix}/heard", 1)
        return prefix
    prefix, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (absent := world_size - 1 - store.add(f"{prefix}/heard", 0)) > 0:
        if time.monotonic() > deadline:
            raise RankError(f"{absent} of {world_size} ranks never started; see their nodes' logs")
        drawn = store.add("dyncp/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"dyncp/answer/{ticket}", prefix)
        answered = drawn
        time.sleep(0.01)
    return prefix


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
