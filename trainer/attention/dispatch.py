"""The call that a model's layers make. It goes to our operator, or to Transformer Engine."""

import numpy as np
import torch
from torch import Tensor
from torch._functorch import config as partitioner

from scheduler_service.errors import InputError

from ..device import upload
from .layer import AttentionLayer, check_options
from .layout import PackLayout
from .operators import ATTENTION, check_tensors, keeping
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
        sinks: `[heads]`, a learned score that joins each softmax and has no value. Its gradient
            covers this rank's tokens, so reduce it over ranks like any weight's.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.

    Returns:
        `[layout.local_tokens, heads, value_dim]`. Rows of padding are finite but meaningless, and
        must have no weight in the loss.
    """
    # Attention leaves the compiled graph in three cases. Transformer Engine needs fields of the
    # layout that change with each pack, which would cause recompiles. Under an activation memory
    # budget, ranks could recompute different calls and deadlock. And an uncompiled checkpoint
    # cannot keep an output of compiled code, which reuses its buffers.
    if torch.compiler.is_compiling() and (
        layout.engine is not None
        or partitioner.activation_memory_budget < 1
        or keeping.region is not None
    ):
        uncompiled = torch.compiler.disable(attention)  # this splits the caller's graph
        options = {"scale": scale, "window": window, "chunk": chunk, "softcap": softcap}
        return uncompiled(q, k, v, layout, sinks=sinks, **options)  # type: ignore[no-any-return]

    check_options(window, chunk, softcap)
    if not q.device == k.device == v.device == layout.device:
        raise InputError(
            f"q, k and v are on {q.device}, {k.device} and {v.device}, and the layout is on "
            f"{layout.device}; make the layout with the model's device"
        )
    device_type = q.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = (t if t.dtype == torch.float64 else t.to(dtype) for t in (q, k, v))
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # here, so backward reuses the copies

    if layout.engine is not None:
        check_tensors(q, k, v, sinks, layout.local_tokens)
        sizes = q.size(1), k.size(1), q.size(2), v.size(2)
        layer = AttentionLayer(*sizes, scale, window, chunk, softcap, sinks is not None)
        if suits_transformer_engine(layer):
            bounds = layout.cached("distinct bounds", lambda: _distinct_bounds(layout))
            return layout.engine.attend(q, k, v, layer, layout.group, bounds, layout.max_seqlen)
    out: Tensor = ATTENTION(q, k, v, sinks, layout.handle, scale, window, chunk, softcap)[0]
    return out


def _distinct_bounds(layout: PackLayout) -> Tensor:
    """cu_seqlens without empty documents, which some of Transformer Engine's kernels reject."""
    return upload(np.unique(layout.sharding.bounds).astype(np.int32), layout.device)
