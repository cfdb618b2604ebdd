"""Compares every group, ring and backend with dense attention, as exactly as the device allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..agreement import Agreement
from ..attention import AttentionLayer, Backend
from ..attention.startup_check import compare_with_dense
from ..compare import EXACT_ATTENTION
from ..groups import CpGroups

# GPUs group their heads as the timed layer does, so FlashAttention 4 compiles once for both.
_HEADS = {"cpu": (4, 2), "cuda": (8, 2)}
# The comparison chooses the sizes of windows and chunks itself. Kernels are timed with these.
_LAYERS: dict[str, dict[str, Any]] = {
    "full": {},
    "window with sinks": {"window": 1024, "sinks": True},
    "chunks": {"chunk": 1024},
    "soft cap": {"softcap": 2.0},
}
FULL, *OTHER_LAYERS = _LAYERS


@dataclass(frozen=True)
class Comparison:
    """The worst error in the output and the gradients, over all ranks."""

    backend: str
    kernel: str
    ring: str
    cp_size: int
    layer: str
    error: float
    tolerance: float
    worst_rank: int

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def probe_format(device: torch.device) -> tuple[torch.dtype, int]:
    """The most exact dtype that the device's kernel takes, and a head size."""
    return (torch.bfloat16, 128) if device.type == "cuda" else (torch.float64, 16)


def probe_layer(name: str, device: torch.device) -> AttentionLayer:
    return AttentionLayer(*_HEADS[device.type], probe_format(device)[1], **_LAYERS[name])


def compare_groups(
    groups: CpGroups, backend: Backend, layers: Sequence[str], agreement: Agreement
) -> Iterator[Comparison]:
    """Collective over the world. Of two-level groups, it skips the sizes that run a flat ring."""
    dtype, _ = probe_format(groups.device)
    ring = "two_level" if groups.two_level else "flat"
    for group in groups:
        if groups.two_level and not any(agreement.gather(group.inner is not None)):
            continue
        for name in layers:
            layer = probe_layer(name, groups.device)
            own = compare_with_dense(
                backend, group, groups.device, dtype, layer, EXACT_ATTENTION[dtype]
            )
            errors = agreement.gather(own.error if math.isfinite(own.error) else 1.0)  # for JSON
            worst = errors.index(max(errors))
            case = backend.name, backend.kernel, ring, group.size, name
            yield Comparison(*case, errors[worst], own.limit, worst)
