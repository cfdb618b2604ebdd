"""The ring's `Accumulator` as two Triton kernels. Importing this module imports Triton.

Each kernel reads a block's result once, and updates the total's rows in place. Triton specialises
them only on the heads' sizes, the dtypes and whether the rows have an index. So start-up can
compile every variant, and no pack triggers another compilation.
"""

# Triton reads the kernels' annotations itself, and their arguments have no Python types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blocks import Rows

_TILE = 2048  # values for each program, so that each of its 128 threads moves 16


@triton.jit
def _rows(index, first):
    """This program's row of the part, and the row of the total that it belongs to."""
    row = tl.program_id(0).to(tl.int64)
    if index is None:  # noqa: SIM108, as Triton must skip the load when it compiles
        total_row = first + row
    else:
        total_row = tl.load(index + row)
    return row, total_row


@triton.jit(
    do_not_specialize=[
        *("index", "first", "lse", "lse_row_stride", "lse_head_stride"),
        *("part_lse", "part_row_stride", "part_head_stride"),
    ]
)
def _merge(
    out,
    part_out,
    index,
    first,
    lse,
    lse_row_stride,
    lse_head_stride,
    part_lse,
    part_row_stride,
    part_head_stride,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    row, total_row = _rows(index, first)
    heads = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    columns = tl.arange(0, TILE_WIDTH)
    is_head = heads < HEADS
    inside = is_head[:, None] & (columns < WIDTH)[None, :]
    offsets = heads[:, None] * WIDTH + columns[None, :]

    lse += total_row * lse_row_stride + heads * lse_head_stride
    old_lse = tl.load(lse, mask=is_head, other=0.0)
    part_lse += row * part_row_stride + heads * part_head_stride
    new_lse = tl.load(part_lse, mask=is_head, other=0.0)
    share = tl.sigmoid(new_lse - old_lse)  # the new keys' share of the softmax

    out += total_row * (HEADS * WIDTH) + offsets
    old = tl.load(out, mask=inside, other=0.0).to(tl.float32)
    new = tl.load(part_out + row * (HEADS * WIDTH) + offsets, mask=inside, other=0.0)
    tl.store(out, old + share[:, None] * (new.to(tl.float32) - old), mask=inside)

    joint = tl.maximum(old_lse, new_lse) + tl.log(1 + tl.exp(-tl.abs(old_lse - new_lse)))
    tl.debug_barrier()  # every thread has read the old lse before one of them overwrites it
    tl.store(lse, joint, mask=is_head)


@triton.jit(do_not_specialize=["index", "first"])
def _add(total, part, index, first, width, TILE: tl.constexpr):
    row, total_row = _rows(index, first)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    total += total_row * width + columns
    old = tl.load(total, mask=inside, other=0.0).to(tl.float32)
    new = tl.load(part + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(total, old + new, mask=inside)


class FusedAccumulator:
    """For contiguous tensors of up to 32 bits. Only the two lse may have any strides."""

    def merge(
        self, out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor
    ) -> None:
        _, heads, width = out.shape
        tile_width = triton.next_power_of_2(width)
        tile_heads = min(max(_TILE // tile_width, 1), triton.next_power_of_2(heads))
        with torch.cuda.device_of(out):
            _merge[rows.count, triton.cdiv(heads, tile_heads)](
                *(out, part_out, rows.index, rows.first),
                *(lse, *lse.stride(), part_lse, *part_lse.stride()),
                *(heads, width, tile_heads, tile_width),
            )

    def add(self, total: Tensor, rows: Rows, part: Tensor) -> None:
        width = total.size(1) * total.size(2)
        tile = min(_TILE, triton.next_power_of_2(width))
        with torch.cuda.device_of(total):
            _add[rows.count, triton.cdiv(width, tile)](
                total, part, rows.index, rows.first, width, tile
            )
