"""Carries a round's outputs to the ranks that brought its samples, and their gradients back."""

from __future__ import annotations

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.planning import Plan

from ..device import upload
from ..loader.packing import PackedMicrobatch


class Homeward:
    """One round of a lockstep plan. Both methods are collective over the world.

    The round's samples lie end to end in one table, in the batch's order. Each row is written by
    one rank, so a sum completes the table exactly.

    Attributes:
        samples: Those of this rank's own samples that run in the round, counted from its first.
    """

    def __init__(
        self, plan: Plan, microbatch: PackedMicrobatch, lengths: NDArray[np.int64], own: range
    ) -> None:
        """`lengths` are the whole batch's, of which this rank brought the samples `own`."""
        packs = [mb.samples for mb in plan.microbatches if mb.round == microbatch.round]
        running = np.sort(np.concatenate(packs))
        starts = np.concatenate([[0], lengths[running].cumsum()])
        first, last = running.searchsorted([own.start, own.stop])
        self.samples: list[int] = (running[first:last] - own.start).tolist()
        self._home = slice(starts[first], starts[last])
        self._spare = int(starts[-1])  # a last row, for padding

        held = running[:0] if microbatch.samples is None else microbatch.samples.rows
        documents = np.append(starts[running.searchsorted(held)], 0)  # a filler may follow
        rows = upload(documents, microbatch.tokens.device)[microbatch.documents]
        self._rows = (rows + microbatch.positions).masked_fill(microbatch.padding_mask, self._spare)

    def send_home(self, outputs: Tensor) -> Tensor:
        """From `[local tokens, ...]` to `[tokens of samples, ...]`, detached."""
        return self._move(outputs.detach(), self._rows, self._home)

    def fetch(self, gradients: Tensor) -> Tensor:
        """The other way, with 0 on padding."""
        return self._move(gradients, self._home, self._rows)

    def _move(self, values: Tensor, source: Tensor | slice, target: Tensor | slice) -> Tensor:
        table = values.new_zeros(self._spare + 1, *values.shape[1:])
        table[source] = values
        table[self._spare] = 0
        dist.all_reduce(table)
        return table[target].clone()
