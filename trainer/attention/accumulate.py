"""Adds one block's results into a ring's running totals, in place."""

from typing import Protocol

import torch
from torch import Tensor

from .blocks import Rows


class Accumulator(Protocol):
    """Merges one kernel call's result (a *part*) into the running total of all ring steps.

    A total has a row for each of the rank's tokens. A part has only the block's `rows`.

    The arithmetic is in float32 or wider, whatever type the total is stored in.
    """

    def merge(
        self, out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor
    ) -> None:
        """Extend the softmax of `rows` over the keys of one more block."""

    def add(self, total: Tensor, rows: Rows, part: Tensor) -> None:
        """Add one block's share of a gradient."""


class PlainAccumulator:
    """An `Accumulator` in plain PyTorch operations, each of which reads and writes the rows."""

    def merge(
        self, out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor
    ) -> None:
        old_out, old_lse = rows.take(out).to(lse.dtype), rows.take(lse)
        share = torch.sigmoid(part_lse - old_lse)  # the new keys' share of the softmax
        rows.put(out, old_out.lerp_(part_out.to(lse.dtype), share.unsqueeze(-1)))
        rows.put(lse, torch.logaddexp(old_lse, part_lse))

    def add(self, total: Tensor, rows: Rows, part: Tensor) -> None:
        if rows.index is None:
            rows.take(total).add_(part)
        else:
            total.index_add_(0, rows.index, part.to(total.dtype))


PLAIN = PlainAccumulator()
