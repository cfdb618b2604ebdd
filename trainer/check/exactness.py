"""Compares every group, ring and backend with dense attention in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scheduler_service.planning.geometry import padded_length

from ..agreement import Agreement
from ..attention import Backend, PackLayout, attention
from ..groups import CpGroup, CpGroups

HEADS, KV_HEADS = 4, 2
# As a share of each result's largest value.
_TOLERANCES = {torch.float64: 1e-9, torch.bfloat16: 3e-2}
_LAYERS: dict[str, dict[str, Any]] = {
    "full": {},
    "window with sinks": {"window": 50, "sinks": True},
    "chunks": {"chunk": 48},
    "soft cap": {"softcap": 2.0},
}
FULL, *OTHER_LAYERS = _LAYERS


@dataclass(frozen=True)
class Comparison:
    """The worst of output and gradients, over all ranks."""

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


def compare_groups(
    groups: CpGroups, backend: Backend, layers: Sequence[str], agreement: Agreement
) -> Iterator[Comparison]:
    """Collective over the world. Of two-level groups, it skips the sizes that run flat."""
    tolerance = _TOLERANCES[probe_format(groups.device)[0]]
    ring = "two_level" if groups.two_level else "flat"
    for group in groups:
        if groups.two_level and not any(agreement.gather(group.inner is not None)):
            continue
        for layer in layers:
            errors = agreement.gather(_error(group, groups.device, backend, _LAYERS[layer]))
            worst = errors.index(max(errors))
            case = backend.name, backend.kernel, ring, group.size, layer
            yield Comparison(*case, errors[worst], tolerance, worst)


def _error(group: CpGroup, device: torch.device, backend: Backend, layer: dict[str, Any]) -> float:
    dtype, width = probe_format(device)
    lengths = [max(197, 4 * group.size - 3), 1, 37]
    padded = [padded_length(length, group.size) for length in lengths]
    layout = PackLayout(lengths, padded, group, device, backend)
    generator = torch.Generator().manual_seed(0)  # all members draw the same pack
    *qkv, dout = (
        torch.randn(sum(padded), heads, width, generator=generator).to(device, dtype)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    sinks = torch.linspace(-1, 3, HEADS, device=device) if layer.get("sinks") else None
    options: dict[str, Any] = layer | {"sinks": sinks}
    real = torch.cat([torch.arange(p) < n for n, p in zip(lengths, padded, strict=True)])
    real = real.to(device).view(-1, 1, 1)
    dout = dout * real

    whole = [t.double().clone().requires_grad_() for t in qkv]
    documents = zip(*(t.split(padded) for t in whole), strict=True)
    dense = torch.cat([_dense(q, k, v, **options) for q, k, v in documents])
    expected = [dense.detach(), *torch.autograd.grad(dense, whole, dout.double())]

    rows = torch.from_numpy(layout.sharding.indices(group.index)).to(device)
    q, k, v = (t[rows].requires_grad_() for t in qkv)
    out = attention(q, k, v, layout, **options)
    found = [out.detach(), *torch.autograd.grad(out, (q, k, v), dout[rows])]
    errors = [
        ((ours - wanted[rows]) * real[rows]).abs().max() / wanted.abs().max()
        for ours, wanted in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max().nan_to_num(nan=1.0, posinf=1.0))


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """One document, straight from the definitions. It shares no code with what it checks."""
    k, v = (t.repeat_interleave(HEADS // KV_HEADS, dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.size(-1) ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    key = torch.arange(len(q), device=q.device)
    query, span = key[:, None], chunk or len(q)
    seen = (key <= query) & (key > query - (window or len(q))) & (key // span == query // span)
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.double().exp().view(-1, 1, 1)
    return torch.einsum("hqk,khd->qhd", weights / total, v)
