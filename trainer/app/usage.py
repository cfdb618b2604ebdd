"""How much of the devices' memory and arithmetic a step has used."""

from __future__ import annotations

import re
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from scheduler_service.costs.derivation import model_flops
from scheduler_service.costs.setup import Setup

from ..loader.step import Step


def peak_memory_bytes(device: torch.device) -> int:
    """The fullest rank's, since the last call; on CPUs, since the start. Collective."""
    if device.type == "cpu":
        own = _peak_resident_bytes()
    else:
        own = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    peak = torch.tensor(own, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def _peak_resident_bytes() -> int:
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return max_rss
    # On Linux, ru_maxrss starts at the size of the process that launched this one, and VmHWM does
    # not. But sandboxes such as gVisor report no VmHWM.
    found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * (int(found[1]) if found else max_rss)


def utilisation(setup: Setup, step: Step, seconds: float) -> dict[str, float]:
    flops = model_flops(setup.shape, setup.settings, step.tokens, step.squared_tokens)
    if setup.tower and step.microbatches:
        visuals = step.microbatches[0]._step_visuals
        flops += setup.tower.model_flops(setup.settings, visuals.patches, visuals.squared_patches)
    rate, most = flops / seconds / dist.get_world_size(), setup.hardware.peak_flops
    return {"model_flops_per_second_per_rank": rate} | ({"mfu": rate / most} if most else {})
