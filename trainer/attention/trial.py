"""Tries a backend against the unfused kernel on a small input, in one group."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from scheduler_service.planning.geometry import sample_unit

from ..groups import CpGroup
from .dispatch import attend, attention
from .kernels import UNFUSED
from .layer import AttentionLayer
from .layout import Backend, PackLayout

# Far above the first call's compilation, and well below the collective timeout.
DEADLINE_SECONDS = 240.0
# A right bfloat16 kernel is off by under 1%. A wrong mask or layout is off by tens.
_TOLERANCE = 0.05
_RESULTS = ("output", "query gradient", "key gradient", "value gradient")
_SPAN = 11  # of a window or chunk: short enough to matter in the trial's documents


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
    backend: Backend,
    group: CpGroup,
    device: torch.device,
    dtype: torch.dtype,
    layers: Sequence[AttentionLayer],
    deadline: float,
) -> Outcome:
    """Compare a backend with the unfused kernel. Collective over the group.

    It returns by the deadline even if another member never sends. `device` has an index.
    """
    outcomes = []

    def work() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            try:
                outcome = _compare(backend, group, device, dtype, layers)
            finally:
                if device.type == "cuda":  # NCCL blocks the device, never the host
                    torch.cuda.synchronize(device)
        except Exception as error:  # any kind: the code under trial is not ours
            outcome = Outcome.of(error)
        outcomes.append(outcome)

    # A thread also starts with autograd on and autocast off, whatever the caller has set.
    thread = threading.Thread(target=work, name="attention-trial", daemon=True)
    thread.start()
    thread.join(deadline if group.size > 1 else None)
    return outcomes[0] if outcomes else Outcome(Status.STUCK, f"no result in {deadline:g} s")


def _compare(
    backend: Backend,
    group: CpGroup,
    device: torch.device,
    dtype: torch.dtype,
    layers: Sequence[AttentionLayer],
) -> Outcome:
    # A ragged end, chunks that hold no real token, and a document that holds none.
    unit = sample_unit(group.size, 2)
    lengths, padded = [16 * unit - 3, 1, 7 * unit + 1, 0], [16 * unit, unit, 8 * unit, 2 * unit]
    layout = PackLayout(lengths, padded, group, device, backend)
    # Judge only at the end: a rank that left early would strand the others in their ring.
    errors = [error for layer in layers for error in _errors(layout, dtype, layer)]
    for name, error in errors:
        if not error <= _TOLERANCE:  # true of NaN too
            return Outcome(Status.FAILED, f"its {name} differs from the reference by {error:.0%}")
    return Outcome()


def _errors(
    layout: PackLayout, dtype: torch.dtype, layer: AttentionLayer
) -> list[tuple[str, float]]:
    """Each result's distance from the unfused kernel's, relative to its size."""
    group, device = layout.group, layout.device
    layer = replace(layer, window=layer.window and _SPAN, chunk=layer.chunk and _SPAN)
    generator = torch.Generator().manual_seed(group.index)  # leaves the user's seed alone

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    rows, value_dim = layout.local_tokens, layer.value_dim or layer.head_dim
    ends = np.repeat(layout.lengths, layout.sharding.padded_lengths // group.size)
    weight = torch.from_numpy(layout.sharding.positions(group.index) < ends).to(device)
    weight = weight.view(-1, 1, 1)
    # Sharp scores keep a long document's outputs from averaging away to nothing.
    sharpness = 2 * layer.head_dim**-0.5 / (layer.score_scale or 1)
    q = (sharpness * sample(rows, layer.heads, layer.head_dim)).requires_grad_()
    k = sample(rows, layer.kv_heads, layer.head_dim).requires_grad_()
    v = sample(rows, layer.kv_heads, value_dim).requires_grad_()
    sinks = sample(layer.heads) if layer.sinks else None
    dout = sample(rows, layer.heads, value_dim) * weight

    def results(run: Callable[[], Tensor]) -> list[Tensor]:
        out = run()
        gradients = torch.autograd.grad(out, (q, k, v), dout)
        # Multiplied, not selected, so that a NaN among the padding fails the trial.
        return [t.float() * weight for t in (out.detach(), *gradients)]

    options = {name: getattr(layer, name) for name in ("scale", "window", "chunk", "softcap")}
    expected = results(lambda: attend(q, k, v, sinks, layout, layer, UNFUSED))
    found = results(lambda: attention(q, k, v, layout, sinks=sinks, **options))
    return [
        (name, float((theirs - ours).norm() / ours.norm()))
        for name, theirs, ours in zip(_RESULTS, found, expected, strict=True)
    ]
