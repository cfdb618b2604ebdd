"""The call that a model's layers make: check the tensors, then hand them to a backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from .layout import PackLayout
from .ring import RingBackend

_DEFAULT_BACKEND = RingBackend()


@dataclass(frozen=True)
class HeadShape:
    """The heads of one attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 1 or self.heads % self.kv_heads:
            sizes = ", ".join(f"{name}={size}" for name, size in vars(self).items())
            raise InputError(f"{sizes}: all must be positive, and kv_heads must divide heads")


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, *, scale: float | None = None
) -> Tensor:
    """Causal attention within each document of a pack. Every rank of the group must call it.

    Args:
        q: `[layout.local_tokens, heads, head_dim]`, in the order of `shard_indices`.
        k: `[layout.local_tokens, kv_heads, head_dim]`; `kv_heads` divides `heads`.
        v: `[layout.local_tokens, kv_heads, value_dim]`.
        layout: the microbatch's documents, group and backend.
        scale: multiplies the scores; `head_dim ** -0.5` by default.

    Returns:
        `[layout.local_tokens, heads, value_dim]`. Rows of padding are finite but meaningless, and
        must have no weight in the loss.
    """
    device_type = q.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = (t if t.dtype == torch.float64 else t.to(dtype) for t in (q, k, v))
    _check(q, k, v, layout)
    backend = layout.backend or _DEFAULT_BACKEND
    scale = q.size(-1) ** -0.5 if scale is None else float(scale)
    return backend._attend(q.contiguous(), k.contiguous(), v.contiguous(), layout, scale)


def _check(q: Tensor, k: Tensor, v: Tensor, layout: PackLayout) -> None:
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
    HeadShape(q.size(1), k.size(1), q.size(2), v.size(2))
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; use one dtype")
    if not q.device == k.device == v.device == layout.device:
        raise InputError(
            f"q, k and v are on {q.device}, {k.device} and {v.device}, and the layout is on "
            f"{layout.device}; make the layout with the model's device"
        )
