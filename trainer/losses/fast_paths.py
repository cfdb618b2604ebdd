"""The head's two fast paths on a GPU: a Triton softmax, and float32 accumulation in cuBLAS.

Each is used only after it has matched plain PyTorch on a small input. Every rank checks by itself.
Ranks need not choose alike, since the fast and the plain path compute the same values.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ..compare import LOSS, Difference, compare, worst
from .softmax import READINGS, Chunk, Logits, Softmax, plain_softmax

DEVICE_TYPE = "cuda"

_log = logging.getLogger(__name__)


def check_fast_paths(device: torch.device, vocabulary: int, dtype: torch.dtype) -> None:
    """Runs both checks at start-up, for logits of `dtype`. Other types are checked at first use."""
    _checked_softmax(device, vocabulary, dtype, None)
    can_add_in_float32(device, dtype)


def softmax_for(chunk: Chunk) -> Softmax:
    """The fastest implementation that is right for this kind of chunk."""
    if chunk.support is not None:
        return plain_softmax
    raw, teacher_dtype = chunk.logits.raw, chunk.teacher and chunk.teacher.raw.dtype
    return _checked_softmax(raw.device, raw.size(1), raw.dtype, teacher_dtype)


def add_in_float32(total: Tensor, left: Tensor, right: Tensor) -> None:
    """cuBLAS adds the product of two 16-bit matrices to a float32 one, in place and unrounded."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@functools.cache
def can_add_in_float32(device: torch.device, dtype: torch.dtype) -> bool:
    def check() -> Difference:
        left, right, total = _samples(device, dtype, (24, 520), (24, 136), (520, 136))
        expected = total.double() + left.T.double() @ right.double()
        add_in_float32(total := total.float(), left.T, right)
        return compare("sum", total, expected, LOSS)

    is_suitable = device.type == DEVICE_TYPE and dtype.itemsize == 2
    return is_suitable and _passes("the output layer's float32 accumulation in cuBLAS", check)


@functools.cache
def _checked_softmax(
    device: torch.device, vocabulary: int, dtype: torch.dtype, teacher_dtype: torch.dtype | None
) -> Softmax:
    """The kernel has one binary for each set of these arguments, which the check compiles."""

    def check() -> Difference:
        return _compare_softmax(_kernel(), device, vocabulary, dtype, teacher_dtype)

    is_suitable = device.type == DEVICE_TYPE and torch.float64 not in (dtype, teacher_dtype)
    return (
        _kernel() if is_suitable and _passes("the loss's Triton kernel", check) else plain_softmax
    )


def _kernel() -> Softmax:
    from .softmax_kernel import fused_softmax

    return fused_softmax


def _passes(title: str, check: Callable[[], Difference]) -> bool:
    try:
        with torch.inference_mode(False), torch.no_grad():  # whatever the first caller has set
            difference = check()
        if difference.passed:
            return True
        reason = str(difference)
    except Exception as error:  # Triton may be absent, or fail in its compiler or in the driver
        reason = f"{type(error).__name__}: {error}"
    _log.warning(
        "%s failed its start-up check (%s). Training goes on without it, with the same results "
        "but more slowly",
        title,
        reason,
    )
    return False


def _samples(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)  # leaves the user's seed alone
    return [torch.randn(s, generator=generator, device="cpu").to(device, dtype) for s in shapes]


def _compare_softmax(
    fused: Softmax,
    device: torch.device,
    vocabulary: int,
    dtype: torch.dtype,
    teacher_dtype: torch.dtype | None,
) -> Difference:
    names = [name for name in READINGS if teacher_dtype or name != "divergence"]
    shapes = (8, vocabulary), (8, vocabulary), (len(names), 8)
    raw, teacher_logits, weights = _samples(device, torch.float32, *shapes)
    upstream = {name: row for name, row in zip(names, weights, strict=True) if name != "correct"}
    # Each row has a peak in another part of the vocabulary, so that a fault in any part shows.
    # Every second label is on its row's peak.
    rows = torch.arange(8, device=device)
    peaks = rows * (vocabulary - 1) // 7
    labels = (peaks + rows % 2) % vocabulary
    raw = (1 + 2 * raw).scatter_(1, peaks[:, None], 14.0)

    def results(
        softmax: Softmax, scale: float, cap: float | None, beta: float
    ) -> dict[str, Tensor]:
        logits = Logits(raw.to(dtype, copy=True), scale, cap)
        teacher = (
            Logits(teacher_logits.to(teacher_dtype), 1 / scale, cap) if teacher_dtype else None
        )
        read = softmax(Chunk(logits, labels, teacher, beta), names, upstream)
        return {name: values.float() for name, values in read.items()} | {"gradient": logits.raw}

    differences = []
    for case in ((1.0, None, 0.0), (0.8, 20.0, 0.3), (1.25, None, 1.0)):
        expected = results(plain_softmax, *case)
        for name, found in results(fused, *case).items():
            epsilon = torch.finfo(found.dtype).eps
            differences.append(compare(name, found, expected[name], LOSS, epsilon))
    return worst(differences)
