"""Measures the rate of attention on one rank, in the operations that the cost model counts."""

from time import perf_counter

import torch

from ..compare import sampler
from ..groups import CpGroup
from .dispatch import attention
from .layer import AttentionLayer, options_of
from .layout import Backend, PackLayout

TOKENS = {"cuda": 16384, "cpu": 1024}
_SECONDS, _MOST_PASSES = 0.2, 20


@torch.enable_grad()
def measure_flops(
    backend: Backend,
    alone: CpGroup,
    device: torch.device,
    dtype: torch.dtype,
    layer: AttentionLayer,
) -> float:
    """Operations per second, forward and backward over one long document, in a group of one."""
    tokens, value_dim = TOKENS[device.type], layer.value_dim or layer.head_dim
    sample = sampler(device)
    q = sample(dtype, tokens, layer.heads, layer.head_dim)
    k = sample(dtype, tokens, layer.kv_heads, layer.head_dim)
    v = sample(dtype, tokens, layer.kv_heads, value_dim)
    dout = sample(dtype, tokens, layer.heads, value_dim)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    layout = PackLayout([tokens], [tokens], alone, device, backend)
    synchronize = torch.get_device_module(device).synchronize

    def seconds_each(passes: int) -> float:
        synchronize(device)
        start = perf_counter()
        for _ in range(passes):
            torch.autograd.grad(attention(q, k, v, layout, **options_of(layer)), leaves, dout)
        synchronize(device)
        return (perf_counter() - start) / passes

    seconds_each(1)  # the first pass may compile, and it fills the allocator's cache
    passes = min(max(round(_SECONDS / seconds_each(1)), 1), _MOST_PASSES)
    # Forward and backward take seven matrix products for each pair of query and visible key: four
    # over head_dim, and three over value_dim.
    flops = 2 * layer.heads * (4 * layer.head_dim + 3 * value_dim) * _pairs(tokens, layer)
    return flops / min(seconds_each(passes) for _ in range(2))


def _pairs(tokens: int, layer: AttentionLayer) -> float:
    """The area of the causal triangle, less what a window or chunks hide of it."""
    chunks, rest = divmod(tokens, layer.chunk or tokens)
    lengths = [layer.chunk or tokens] * chunks + [rest]
    return sum(n**2 - max(n - (layer.window or n), 0) ** 2 for n in lengths) / 2
