"""Start-up checks of the kernels that compile at first use.

Each check runs every compiled variant that the job can need, so nothing compiles in training. None
of them communicates with another rank.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from ..compare import ACCUMULATION, KERNEL, Difference, compare, sampler
from .accumulate import PLAIN, Accumulator
from .blocks import Block, Rows
from .kernels import UNFUSED, Kernel
from .layer import AttentionLayer
from .sharding import Runs

TRITON_DEVICE_TYPE = "cuda"
_QUERIES, _KEYS, _WINDOW = 24, 40, 17  # in each document of a block


def every_kind_of_block(
    kernel: Kernel, device: torch.device, layer: AttentionLayer
) -> Iterator[tuple[Block, AttentionLayer]]:
    """A small block for each variant of the kernel that this layer can call.

    A layer with a window also runs without it, on packs whose documents all fit in the window.
    Blocks with no mask occur in rings, and for shared prefixes also on one rank.
    """
    full = replace(layer, window=None, chunk=None)
    masks = [(True, full), (False, full)]
    masks += [(True, replace(full, window=_WINDOW))] if layer.window else []
    for documents, (diagonal, masked) in itertools.product(kernel.document_counts, masks):
        queries, keys = (Rows.end_to_end(np.full(documents, n), device) for n in (_QUERIES, _KEYS))
        yield Block(queries, keys, diagonal), masked


def compare_on_blocks(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, layer: AttentionLayer
) -> Iterator[Difference]:
    """Compares a kernel's results with the unfused kernel's."""
    sample, value_dim = sampler(device), layer.value_dim or layer.head_dim
    names = "output", "log-sum-exp", "query gradient", "key gradient", "value gradient"
    for block, masked in every_kind_of_block(kernel, device, replace(layer, scale=None)):
        q = sample(dtype, block.queries.count, layer.heads, layer.head_dim)
        k = sample(dtype, block.keys.count, layer.kv_heads, layer.head_dim)
        v = sample(dtype, block.keys.count, layer.kv_heads, value_dim)
        dout = sample(dtype, block.queries.count, layer.heads, value_dim)
        results = []
        for each in kernel, UNFUSED:
            out, lse = each.forward(q, k, v, block, masked)
            results.append((out, lse, *each.backward(dout, q, k, v, out, lse, block, masked)))
        for name, found, expected in zip(names, *results, strict=True):
            yield compare(name, found, expected, KERNEL)


def fused_accumulator() -> Accumulator:
    from .accumulate_kernel import FusedAccumulator

    return FusedAccumulator()


def compare_accumulators(
    device: torch.device, dtype: torch.dtype, layer: AttentionLayer
) -> Iterator[Difference]:
    """Compares the Triton kernels with plain PyTorch, on contiguous and on scattered rows."""
    sample, fused = sampler(device), fused_accumulator()
    total_rows, value_dim = 12, layer.value_dim or layer.head_dim
    selections = [
        Rows(Runs(np.array(starts), np.array([2, 3])), device) for starts in ([3, 5], [1, 8])
    ]
    widths = {
        "query gradient": (layer.heads, layer.head_dim),
        "key gradient": (layer.kv_heads, layer.head_dim),
        "value gradient": (layer.kv_heads, value_dim),
    }
    for rows, total_dtype in itertools.product(selections, (torch.float32, dtype)):
        out = sample(total_dtype, total_rows, layer.heads, value_dim)
        part_out = sample(dtype, rows.count, layer.heads, value_dim)
        lse, part_lse = (
            3 * sample(torch.float32, layer.heads, n).T for n in (len(out), rows.count)
        )
        totals = {name: sample(total_dtype, total_rows, *shape) for name, shape in widths.items()}
        parts = {name: sample(dtype, rows.count, *shape) for name, shape in widths.items()}
        totals |= {"output": out, "log-sum-exp": lse}
        found, expected = ({name: t.clone() for name, t in totals.items()} for _ in range(2))
        for accumulator, own in (fused, found), (PLAIN, expected):
            accumulator.merge(own["output"], own["log-sum-exp"], rows, part_out, part_lse)
            for name, part in parts.items():
                accumulator.add(own[name], rows, part)
        for name, total in totals.items():
            epsilon = torch.finfo(total.dtype).eps
            yield compare(name, found[name], expected[name], ACCUMULATION, epsilon)
