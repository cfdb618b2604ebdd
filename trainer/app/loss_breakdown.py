"""The loss by dataset and by position in the sample, summed on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..device import upload
from ..loader.packing import PackedMicrobatch

# Each span of positions ends before one of these: 1-127, 128-255, 256-511 and so on.
_ENDS = tuple(2**power for power in range(7, 32))
_SPANS = tuple(f"{start}-{end - 1}" for start, end in zip((1, *_ENDS), _ENDS, strict=False))


@dataclass(frozen=True)
class Part:
    """The summed loss of some targets, and their number."""

    total: float = 0.0
    targets: int = 0

    def __add__(self, other: Part) -> Part:
        return Part(self.total + other.total, self.targets + other.targets)


@dataclass(frozen=True)
class Breakdown:
    """Only datasets and spans that had targets are listed. Datasets go by their number."""

    by_dataset: dict[int, Part]
    by_position: dict[str, Part]


class LossBins:
    """Adds to `sums`, a part of the tensor that the engine reduces over ranks after each step."""

    def __init__(self, sums: Tensor) -> None:
        self._totals, self._targets = sums.view(2, -1)
        self._ends = upload(np.array(_ENDS[:-1]), sums.device)

    @staticmethod
    def size(datasets: int) -> int:
        return 2 * (len(_SPANS) + datasets)

    def add(self, microbatch: PackedMicrobatch, token_losses: Tensor) -> None:
        """`token_losses` is 0 where there is no target. Nothing here waits for the device."""
        if microbatch.samples is None:
            return
        binnings = [torch.bucketize(microbatch.positions + 1, self._ends, right=True)]
        if len(self._totals) > len(_SPANS):
            # The one document after the samples is padding, which has no targets.
            of_document = upload(np.append(microbatch.samples.datasets, 0), token_losses.device)
            binnings.append(len(_SPANS) + of_document[microbatch.documents])
        losses, targets = token_losses.double(), microbatch.loss_mask.double()
        for bins in binnings:
            self._totals.index_add_(0, bins, losses)
            self._targets.index_add_(0, bins, targets)

    @staticmethod
    def read(sums: Sequence[float], loss_copies: int, target_copies: int) -> Breakdown:
        """Unpacks the all-reduced sums. Tensor-parallel peers added each token `*_copies` times."""
        half = len(sums) // 2
        parts = [
            Part(total / loss_copies, round(targets / target_copies))
            for total, targets in zip(sums[:half], sums[half:], strict=True)
        ]
        return Breakdown(
            {number: part for number, part in enumerate(parts[len(_SPANS) :]) if part.targets},
            {span: part for span, part in zip(_SPANS, parts, strict=False) if part.targets},
        )
