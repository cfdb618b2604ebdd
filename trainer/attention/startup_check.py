"""Compares an attention backend with dense attention, in one CP group."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from scheduler_service.errors import InputError

from ..compare import KERNEL, Difference, Tolerance, compare_functions, worst
from ..groups import CpGroup
from .dispatch import attention
from .layer import AttentionLayer, options_of
from .layout import Backend, PackLayout

# Far above the first call's compilation, and well below the collective timeout.
DEADLINE_SECONDS = 240.0
# Each of the check's two packs has two sizes: the tokens in each zigzag chunk of its longest
# document, and the size used for a layer's window or attention chunk. The short pack reveals a mask
# that is off by one token. In the long one, every kernel call spans several tiles.
PACKS = (32, 11), (400, 300)
# The reference holds the whole pack's keys, so the long pack shrinks in very large groups.
_MOST_KEY_ELEMENTS = 2**27
_MOST_SCORES = 2**25

Check = Callable[[], Iterable[Difference]]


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
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return cls(Status.FAILED, f"{kind}{error}")


def run(check: Check, device: torch.device, deadline: float | None = None) -> Outcome:
    """Run a check to its end, and report its first difference that is too large, or its error.

    It returns by the deadline even if another rank never sends. `device` has an index.
    """
    outcomes = []

    def work() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            try:
                found = list(check())
            finally:
                if device.type == "cuda":  # NCCL blocks the device, never the host
                    torch.cuda.synchronize(device)
            failed = (Outcome(Status.FAILED, str(each)) for each in found if not each.passed)
            outcomes.append(next(failed, Outcome()))
        except Exception as error:  # the kernels are not ours, and may raise any kind
            outcomes.append(Outcome.of(error))

    # A thread also starts with autocast off, whatever the caller has set.
    thread = threading.Thread(target=work, name="attention-check", daemon=True)
    thread.start()
    thread.join(deadline)
    return outcomes[0] if outcomes else Outcome(Status.STUCK, f"no result in {deadline:g} s")


def compare_with_dense(
    backend: Backend,
    group: CpGroup,
    device: torch.device,
    dtype: torch.dtype,
    layer: AttentionLayer,
    tolerance: Tolerance = KERNEL,
) -> Difference:
    """The worst difference in this rank's output and gradients. Collective over the group."""

    def differences() -> Iterator[Difference]:
        chunks = 2 * group.size
        most_rows = _MOST_KEY_ELEMENTS // (2 * chunks * layer.kv_heads * layer.width)
        for wanted_rows, span in PACKS:
            rows = max(min(wanted_rows, most_rows), 8)
            # The documents cover the edge cases: a padded end, zigzag chunks that are all padding,
            # and a document that is all padding.
            lengths = [rows * chunks - 3, 1, (rows // 2 - 2) * chunks + 1, 0]
            padded = [each * chunks for each in (rows, 2, rows // 2, 4)]
            layout = PackLayout(lengths, padded, group, device, backend)
            narrowed = replace(layer, window=layer.window and span, chunk=layer.chunk and span)
            yield _compare_on_pack(layout, dtype, narrowed, tolerance)

    return worst(differences())


def _compare_on_pack(
    layout: PackLayout, dtype: torch.dtype, layer: AttentionLayer, tolerance: Tolerance
) -> Difference:
    group, device = layout.group, layout.device
    generator = torch.Generator().manual_seed(1 + group.index)  # leaves the user's seed alone

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    # Sharp scores keep a long document's outputs from averaging away to nothing.
    sharpness = 2 * layer.head_dim**-0.5 / (layer.score_scale or 1)
    inputs = {
        "query": sharpness * sample(layout.local_tokens, layer.heads, layer.head_dim),
        "key": sample(layout.local_tokens, layer.kv_heads, layer.head_dim),
        "value": sample(layout.local_tokens, layer.kv_heads, layer.value_dim or layer.head_dim),
    }
    sinks = sample(layer.heads) if layer.sinks else None
    own_rows = [padded // group.size for padded in layout.padded_lengths]
    positions = torch.from_numpy(layout.sharding.positions(group.index)).to(device)
    # Outputs are multiplied by this, not selected, so that a NaN among the padding fails the check.
    is_real = positions < torch.from_numpy(np.repeat(layout.lengths, own_rows)).to(device)

    def on_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, layout, sinks=sinks, **options_of(layer)) * is_real[:, None, None]

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One document at a time, in strips of queries whose scores backward computes again."""
        wide = torch.promote_types(dtype, torch.float32)
        whole = _whole_pack(torch.cat([k, v], -1).to(wide), layout).split(layout.padded_lengths)
        strips = []
        for rows, both in zip(torch.arange(len(q)).split(own_rows), whole, strict=True):
            keys, values = both.split([k.size(2), v.size(2)], -1)
            for strip in rows.split(max(_MOST_SCORES // (layer.heads * len(keys)), 1)):
                visible = causal_mask(positions[strip], torch.arange(len(keys)).to(device), layer)
                given = q[strip].to(wide), keys, values, visible, layer, sinks
                strips.append(checkpoint(dense_attention, *given, use_reentrant=False))
        return torch.cat(strips) * is_real[:, None, None]

    return compare_functions(on_backend, dense, inputs, tolerance)


def _whole_pack(shard: Tensor, layout: PackLayout) -> Tensor:
    """All members' rows in the pack's order, differentiably.

    It uses all-reduces, since an all-to-all would make NCCL connect every pair of ranks.
    """
    if (process_group := layout.group.process_group) is None:
        return shard

    def summed(tensor: Tensor) -> Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    rows = torch.from_numpy(layout.sharding.indices(layout.group.index)).to(shard.device)
    own = shard.new_zeros(sum(layout.padded_lengths), *shard.shape[1:]).index_copy(0, rows, shard)
    own.register_hook(summed)
    return summed(own) + (own - own.detach())


def causal_mask(queries: Tensor, keys: Tensor, layer: AttentionLayer) -> Tensor:
    """Which keys each query sees, `[queries, keys]`, given their positions in one document."""
    distance = queries[:, None] - keys
    visible = distance >= 0
    if layer.window:
        visible &= distance < layer.window
    if layer.chunk:
        visible &= queries[:, None] // layer.chunk == keys // layer.chunk
    return visible


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: AttentionLayer, sinks: Tensor | None
) -> Tensor:
    """Attention straight from its definition, in float32 or wider: the reference of every check.

    It shares no code with the kernels. Tensors are as in `attention`, and `visible` is a mask.
    """
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    grouped = q.to(wide).unflatten(1, (layer.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped * layer.score_scale, k.to(wide))
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.to(total).view(layer.kv_heads, -1, 1, 1))
    weights = (scores - total).exp()
    return torch.einsum("hgqk,khd->qhgd", weights, v.to(wide)).flatten(1, 2).to(dtype).contiguous()
