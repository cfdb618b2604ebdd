"""Zigzag ring attention, forward and backward.

Queries stay where they are, and keys and values go round the group. At each hop a rank attends
to the keys it holds while the next ones arrive. `blocks` says which rows take part.

Padding is treated as text. It comes last in its document, so the causal mask hides it from every
real token, and no softmax is ever empty.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scheduler_service.errors import InputError

from .blocks import Rows
from .kernels.base import Gradients, Kernel
from .kernels.cpu import CpuKernel
from .kernels.cuda import CudaKernel
from .layout import PackLayout
from .transport import Link

KERNELS: dict[str, Kernel] = {"cpu": CpuKernel(), "cuda": CudaKernel()}


def _forward(
    q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, kernel: Kernel, scale: float
) -> tuple[Tensor, Tensor]:
    own, *others = layout._blocks
    if not others:
        return kernel.forward(q, k, v, own, scale)

    with Link(layout) as link:
        next_keys = link.pass_on(k, v)
        out, lse = kernel.forward(q, k, v, own, scale)
        out = out.to(lse.dtype)  # partial results add up in float32 or better
        for hop, block in enumerate(others, start=1):
            k, v = link.receive(next_keys)
            if hop < len(others):
                next_keys = link.pass_on(k, v)
            rows, keys = block.queries, block.keys
            part = kernel.forward(rows.take(q), keys.take(k), keys.take(v), block, scale)
            _merge(out, lse, rows, *part)
            del part
    return out.to(q.dtype), lse


def _merge(out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor) -> None:
    """Extend the softmax of `rows` over more keys, in place."""
    rows_out, rows_lse = rows.take(out), rows.take(lse)
    share = torch.sigmoid(part_lse - rows_lse)  # of the new keys in the joint denominator
    rows.put_back(out, rows_out.lerp_(part_out.to(out.dtype), share.unsqueeze(-1)))
    rows.put_back(lse, rows_lse.copy_(torch.logaddexp(rows_lse, part_lse)))


def _backward(
    dout: Tensor, saved: tuple[Tensor, ...], layout: PackLayout, kernel: Kernel, scale: float
) -> Gradients:
    """Repeat the blocks with the final out and lse. dk and dv follow their keys, a hop behind.

    The rank's own block comes last, so that it hides the hop that brings dk and dv home.
    """
    q, own_k, own_v, out, lse = saved
    own, *others = layout._blocks
    if not others:
        return kernel.backward(dout, q, own_k, own_v, out, lse, own, scale)

    with Link(layout) as link:
        next_keys, next_sums = link.pass_on(own_k, own_v), None
        dq, dk, dv = (torch.zeros_like(t, dtype=lse.dtype) for t in (q, own_k, own_v))
        for hop, block in enumerate([*others, own], start=1):
            k, v = (own_k, own_v) if block is own else link.receive(next_keys)
            if hop < len(others):
                next_keys = link.pass_on(k, v)
            rows, keys = block.queries, block.keys
            part_dq, part_dk, part_dv = kernel.backward(
                rows.take(dout),
                rows.take(q),
                keys.take(k),
                keys.take(v),
                rows.take(out),
                rows.take(lse),
                block,
                scale,
            )
            rows.add_to(dq, part_dq)
            if next_sums is not None:
                dk, dv = link.receive(next_sums)
            keys.add_to(dk, part_dk)
            keys.add_to(dv, part_dv)
            del part_dq, part_dk, part_dv  # or they would sit beside the next block's
            if block is not own:
                next_sums = link.pass_on(dk, dv)
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


class _Ring(torch.autograd.Function):
    """Keeps its own layout, so backward uses forward's group whatever has run in between."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, kernel: Kernel, scale: float
    ) -> Tensor:
        out, lse = _forward(q, k, v, layout, kernel, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.arguments = layout, kernel, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(dout.contiguous(), ctx.saved_tensors, *ctx.arguments), None, None, None


def kernel_for(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> Kernel:
    """The device's kernel, or an `InputError` if it cannot run on such heads."""
    if device.type not in KERNELS:
        raise InputError(f"attention has no kernel for {device}; use {' or '.join(KERNELS)}")
    kernel = KERNELS[device.type]
    kernel.check(device, dtype, head_dim, value_dim)
    return kernel


@dataclass(frozen=True)
class RingBackend:
    """Our ring, over PyTorch's flash kernel for the tensors' device."""

    reason: str = "the default"
    name: str = "torch"

    def _prepare(self, layout: PackLayout) -> None:
        """Every layout already holds the ring's blocks."""

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, scale: float) -> Tensor:
        kernel = kernel_for(q.device, q.dtype, q.size(-1), v.size(-1))
        out: Tensor = _Ring.apply(q, k, v, layout, kernel, scale)  # type: ignore[no-untyped-call]
        return out
