"""Tries a backend against our ring on a small input, in one group."""

import threading
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from ..groups import CpGroup
from .backend import Backend
from .dispatch import HeadShape, attention
from .layout import PackLayout, shard_indices

# Far above the first call's compilation, and well below the collective timeout.
DEADLINE_SECONDS = 240.0
# Two right bfloat16 kernels differ by under 1%. A wrong mask or layout differs by tens.
_TOLERANCE = 0.05
_RESULTS = ("output", "query gradient", "key gradient", "value gradient")


class Status(StrEnum):
    PASSED = "passed"
    ABSENT = "absent"
    FAILED = "failed"
    STUCK = "stuck"  # transfers are still open, so the group is of no further use


@dataclass(frozen=True)
class Outcome:
    status: str = Status.PASSED
    detail: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Outcome":
        return cls(Status.FAILED, f"{type(error).__name__}: {error}")


def run_trial(
    backend: Backend, group: CpGroup, device: torch.device, dtype: torch.dtype, shape: HeadShape
) -> Outcome:
    """Collective over the group. Returns by the deadline even if another member never sends."""
    outcomes = []

    def work() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            try:
                outcome = _compare(backend, group, device, dtype, shape)
            finally:
                if device.type == "cuda":  # NCCL blocks the device, never the host
                    torch.cuda.synchronize(device)
        except Exception as error:  # any kind: the code under trial is not ours
            outcome = Outcome.of(error)
        outcomes.append(outcome)

    if device.type == "cuda" and device.index is None:  # the current device is per thread
        device = torch.device("cuda", torch.cuda.current_device())
    # A thread also starts with autograd on and autocast off, whatever the caller has set.
    thread = threading.Thread(target=work, name="attention-trial", daemon=True)
    thread.start()
    thread.join(DEADLINE_SECONDS if group.size > 1 else None)
    if not outcomes:
        return Outcome(Status.STUCK, f"no result in {DEADLINE_SECONDS:g} s")
    return outcomes[0]


def _compare(
    backend: Backend, group: CpGroup, device: torch.device, dtype: torch.dtype, shape: HeadShape
) -> Outcome:
    unit = 2 * group.size
    padded = [16 * unit, unit, 8 * unit, 2 * unit]
    # Padding decides which kernel runs, so try both. The second pack has a ragged end, chunks
    # that hold no real token, and a document that holds none.
    packs = [padded, [16 * unit - 3, 1, 7 * unit + 1, 0]]
    # Judge only at the end: a rank that left early would strand the others in their ring.
    errors = [
        error
        for lengths in packs
        for error in _errors(PackLayout(lengths, padded, group, device, backend), dtype, shape)
    ]
    for name, error in errors:
        if not error <= _TOLERANCE:  # true of NaN too
            return Outcome(Status.FAILED, f"its {name} differs from our ring's by {error:.0%}")
    return Outcome()


def _errors(layout: PackLayout, dtype: torch.dtype, shape: HeadShape) -> list[tuple[str, float]]:
    """Each result's distance from the ring's, relative to its size."""
    group, device = layout.group, layout.device
    generator = torch.Generator().manual_seed(group.index)  # leaves the user's seed alone

    def sample(heads: int, width: int) -> Tensor:
        rows = layout.local_tokens
        return torch.randn(rows, heads, width, generator=generator, device="cpu").to(device, dtype)

    documents = zip(layout.lengths, layout.padded_lengths, strict=True)
    is_real = np.concatenate([np.arange(padded) < length for length, padded in documents])
    is_real = is_real[shard_indices(layout.padded_lengths, group.size, group.index)]
    weight = torch.from_numpy(is_real).to(device).view(-1, 1, 1)
    # Sharp scores keep a long document's outputs from averaging away to nothing.
    q = (2 * sample(shape.heads, shape.head_dim)).requires_grad_()
    k = sample(shape.kv_heads, shape.head_dim).requires_grad_()
    v = sample(shape.kv_heads, shape.value_dim).requires_grad_()
    dout = sample(shape.heads, shape.value_dim) * weight

    def results(layout: PackLayout) -> list[Tensor]:
        out = attention(q, k, v, layout)
        gradients = torch.autograd.grad(out, (q, k, v), dout)
        # Multiplied, not selected, so that a NaN among the padding fails the trial.
        return [t.float() * weight for t in (out.detach(), *gradients)]

    expected = results(PackLayout(layout.lengths, layout.padded_lengths, group, device))
    return [
        (name, float((found - wanted).norm() / wanted.norm()))
        for name, found, wanted in zip(_RESULTS, results(layout), expected, strict=True)
    ]
