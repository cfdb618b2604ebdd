"""The call that a model's layers make: check the tensors, and choose how to attend."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scheduler_service.errors import InputError

from ..device import upload
from .halo import Halo
from .kernels import Kernel, kernel_for
from .layer import AttentionLayer
from .layout import PackLayout
from .ring import Ring
from .te_backend import suits_transformer_engine


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: PackLayout,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention within each document of a pack. Every rank of the group must call it.

    Args:
        q: `[layout.local_tokens, heads, head_dim]`, in the order of `shard_indices`.
        k: `[layout.local_tokens, kv_heads, head_dim]`; `kv_heads` divides `heads`.
        v: `[layout.local_tokens, kv_heads, value_dim]`.
        layout: the microbatch's documents, group and backend.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        window: a query sees only the last `window` tokens, its own included.
        chunk: a query sees only its own chunk, with its document cut every `chunk` tokens.
        sinks: `[heads]`, a score that joins each softmax and has no value. Like any weight, it
            gets the gradient of this rank's rows.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.

    Returns:
        `[layout.local_tokens, heads, value_dim]`. Rows of padding are finite but meaningless, and
        must have no weight in the loss.
    """
    device_type = q.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = (t if t.dtype == torch.float64 else t.to(dtype) for t in (q, k, v))
    _check(q, k, v, sinks, layout)
    sizes = q.size(1), k.size(1), q.size(2), v.size(2)
    layer = AttentionLayer(*sizes, scale, window, chunk, softcap, sinks is not None)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()

    engine = layout.backend.engine if layout.backend else None
    if engine and suits_transformer_engine(layer) and not layout.group.inner:  # its ring is flat
        bounds = layout.cached("distinct bounds", lambda: _distinct_bounds(layout))
        return engine.attend(q, k, v, layer, layout.group, bounds, layout.max_seqlen)
    return attend(q, k, v, sinks, layout, layer, kernel_for(q.device, q.dtype, layer))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    layout: PackLayout,
    layer: AttentionLayer,
    kernel: Kernel,
) -> Tensor:
    """Our own attention on a given kernel. The tensors are checked and contiguous."""
    # A limit that no document exceeds hides nothing, and the ring is the faster way then.
    window, chunk = (
        n if n and n < layout.max_seqlen else None for n in (layer.window, layer.chunk)
    )
    layer = replace(layer, window=window, chunk=chunk)
    scheme: Ring | Halo = Ring(layout)
    if layer.is_local:
        scheme = layout.cached((Halo, window, chunk), lambda: Halo(layout, layer))
    out: Tensor = _Attention.apply(  # type: ignore[no-untyped-call]
        q, k, v, sinks, scheme, kernel, layer
    )
    return out


class _Attention(torch.autograd.Function):
    """Keeps its own scheme, so backward uses forward's group whatever has run in between.

    A sink only enlarges the softmax's denominator. Given the out and lse that result, the
    kernels' backward needs no change.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scheme: Ring | Halo,
        kernel: Kernel,
        layer: AttentionLayer,
    ) -> Tensor:
        out, lse = scheme.forward(q, k, v, kernel, layer)
        if sinks is not None:
            scores = sinks.to(lse.dtype)
            out.mul_(torch.sigmoid(lse - scores).unsqueeze(-1))
            lse = torch.logaddexp(lse, scores)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.arguments = scheme, kernel, layer
        # `out` is a view for some packs only, and a compiled layer would be compiled for both.
        return out.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        scheme, kernel, layer = ctx.arguments
        dq, dk, dv = scheme.backward(dout.contiguous(), (q, k, v, out, lse), kernel, layer)
        dsinks = None
        if ctx.needs_input_grad[3]:
            pull = (dout.to(lse.dtype) * out).sum(-1)
            dsinks = -((sinks - lse).exp() * pull).sum(0).to(sinks.dtype)
        return dq, dk, dv, dsinks, None, None, None


def _distinct_bounds(layout: PackLayout) -> Tensor:
    """Without empty documents, which not all of Transformer Engine's kernels take."""
    return upload(np.unique(layout.sharding.bounds).astype(np.int32), layout.device)


def _check(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: PackLayout) -> None:
    if not (
        q.dim() == k.dim() == v.dim() == 3
        and len(q) == len(k) == len(v) == layout.local_tokens
        and q.size(2) == k.size(2)
        and k.size(1) == v.size(1)
    ):
        rows = layout.local_tokens
        raise InputError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; pass "
            f"this rank's shard as [{rows}, heads, head_dim], [{rows}, kv_heads, head_dim] and "
            f"[{rows}, kv_heads, value_dim]"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; use one dtype")
    if not q.device == k.device == v.device == layout.device:
        raise InputError(
            f"q, k and v are on {q.device}, {k.device} and {v.device}, and the layout is on "
            f"{layout.device}; make the layout with the model's device"
        )
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise InputError(
            f"sinks has shape {list(sinks.shape)} on {sinks.device}; give one score for each "
            f"query head, [{q.size(1)}] on {q.device}"
        )
