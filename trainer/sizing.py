"""What the cost and memory models say about the devices that a job has started on."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from scheduler_service.costs import HARDWARE, Settings
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import filled, largest_budget, with_budget
from scheduler_service.costs.hardware import GIB, Hardware, hardware_named
from scheduler_service.costs.memory import fits, memory_of, usable_bytes
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.planning import microbatch_seconds
from scheduler_service.planning.geometry import groups_of

from .agreement import Agreement
from .attention import Backend
from .attention.kernels.cuda import MAX_WIDTH
from .attention.layout import Choice
from .attention.selection import TE_KERNEL, own_kernel
from .groups import CpGroups

_log = logging.getLogger(__name__)


def find_hardware(
    name: str | None, device: torch.device, ranks_on_node: int, agreement: Agreement
) -> Hardware:
    """The named or detected preset, with the smallest rank's memory. Collective over the world."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name = name or next((each for each in HARDWARE if each in properties.name.lower()), None)
        memory = properties.total_memory
    elif name:
        memory = hardware_named(name).memory_bytes
    else:
        name = "cpu"
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_on_node
    name, memory = min(agreement.gather([name, memory]), key=lambda found: found[1])
    if name is None:
        if agreement.rank == 0:
            _log.warning("this GPU has no preset, so it is priced as an h100; turn on calibration")
        return replace(HARDWARE["h100"], memory_bytes=memory, peak_flops=None)
    return replace(hardware_named(name), memory_bytes=memory)


def record(setup: Setup) -> dict[str, Any]:
    """For a checkpoint: the token budget, and what it was chosen for."""
    layout = {"ranks": setup.topology.ranks, **asdict(setup.settings)}
    tokens = setup.topology.max_tokens_per_rank
    return {"max_tokens_per_rank": tokens, "layout": json.loads(json.dumps(layout))}


def choose_budget(setup: Setup, saved: Mapping[str, Any] | None = None) -> int:
    """The largest token budget that is estimated to fit.

    `saved` is a checkpoint's `record`. A resume on the same layout keeps that budget if it still
    fits, and so keeps its plans.
    """
    # A checkpoint that predates a setting was made with that setting's default.
    if saved and asdict(Settings()) | saved["layout"] == record(setup)["layout"]:
        kept = with_budget(setup, saved["max_tokens_per_rank"])
        if fits(kept):
            _log.info("keeping the checkpoint's %d tokens per rank", saved["max_tokens_per_rank"])
            return kept.topology.max_tokens_per_rank
    chosen = largest_budget(setup)
    _log.info(
        "%d tokens per rank, which take an estimated %.1f GiB",
        *(chosen.topology.max_tokens_per_rank, memory_of(chosen).total_bytes / GIB),
    )
    return chosen.topology.max_tokens_per_rank


def with_known_kernel(setup: Setup, kernel: str) -> Setup:
    """A kernel that the hardware's preset does not list is priced as the preset's first."""
    return setup.with_kernel(kernel if kernel in setup.hardware.kernel_flops else None)


def on_backend(setup: Setup, backend: Backend | None, groups: CpGroups) -> Setup:
    """Prices `setup` for the kernel and ring that run the longest samples, at measured rates.

    Only a Megatron model has no backend of ours, and it runs on Transformer Engine.
    """
    if not isinstance(backend, Choice):
        return with_known_kernel(setup, TE_KERNEL)
    rates = {kind: chosen.flops for kind, chosen in backend.kernels.items() if chosen.flops}
    if backend.engine and not groups.two_level:
        setup, rates = with_known_kernel(setup, TE_KERNEL), rates | dict(backend.engine_flops)
    else:
        setup = with_known_kernel(setup, own_kernel(backend.kernels, groups.device))
    full, window = (
        min((rate for kind, rate in rates.items() if kind.has_window == wanted), default=None)
        for wanted in (False, True)
    )
    return replace(setup, measured_flops=full, measured_window_flops=window)


def faster_ring(setup: Setup) -> Setup:
    """Keeps our two-level ring, unless Transformer Engine's flat ring is predicted to be faster.

    They are compared on the shortest sample that needs a group across nodes, where there is least
    attention to hide a flat ring's transfers. Models with windows stay on our ring, since many of
    them have sinks or soft caps, which Transformer Engine's ring lacks.
    """
    topology, hardware = setup.topology, setup.hardware
    layers = [layer.attention for layer in setup.shape.each_layer if layer.attention]
    if hardware.kernel_flops.get("cudnn", 0) <= setup.attention_flops() or any(
        layer.window or max(layer.head_dim, layer.value_dim) > MAX_WIDTH for layer in layers
    ):
        return setup
    first, size = next(
        (group.start, size)
        for size in topology.cp_sizes
        for group in groups_of(topology.ranks, size)
        if 1 < topology.inner_ring_size(group.start, size) < size
    )
    length = 1 + max((topology.capacity(n) for n in topology.cp_sizes if n < size), default=0)
    theirs = replace(setup, topology=replace(topology, ring="flat")).with_kernel("cudnn")

    def seconds(each: Setup) -> float:
        return microbatch_seconds([length], first, size, each.topology, cost_of(each))

    return theirs if seconds(theirs) < seconds(setup) else setup


def warn_if_too_large(setup: Setup) -> None:
    if setup.shape.decoder and not fits(setup):
        _log.warning(
            "a full microbatch takes an estimated %.1f GiB of a rank's usable %.1f; set the tokens "
            "per rank to auto, or ask `dyncp plan --recommend` what fits",
            *(memory_of(setup).total_bytes / GIB, usable_bytes(setup) / GIB),
        )


def warn_if_too_large_to_share(setup: Setup) -> None:
    """For a token budget that was checked or chosen without room for shared prefixes."""
    sharing = replace(setup, settings=replace(setup.settings, share_prefixes=True))
    if setup.shape.decoder and fits(setup) and not fits(sharing):
        found = filled(sharing)
        _log.warning(
            "with shared prefixes, a full microbatch takes an estimated %.1f GiB of a rank's "
            "usable %.1f; lower the tokens per rank%s",
            *(memory_of(sharing).total_bytes / GIB, usable_bytes(setup) / GIB),
            f" to {found.topology.max_tokens_per_rank}" if found else "",
        )


def require_room_unfused(setup: Setup) -> None:
    """Refuses token budgets that fit only with fused layers, which keep fewer activations."""
    unfused = replace(setup, settings=replace(setup.settings, compile=False, liger=False))
    choices = setup.topology.recompute_choices or [(setup.recompute, 0)]
    if setup.shape.decoder and fits(setup):
        needed = max(memory_of(unfused, *choice).total_bytes for choice in choices)
        if needed > usable_bytes(setup):
            raise InputError(
                f"without its fused layers, a microbatch takes an estimated {needed / GIB:.1f} GiB "
                f"of a rank's usable {usable_bytes(setup) / GIB:.1f}; turn off compiling (also "
                "--performance-mode) and Liger, so that the token budget is sized without them"
            )
