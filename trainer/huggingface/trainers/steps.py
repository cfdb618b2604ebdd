"""Planned steps in the form of the data loader that a trainer's loop expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...loader.step import Step
from .batches import TrainerBatches

STEP = "dyncp_step"
ROWS = "dyncp_rows"


@dataclass
class Steps:
    """The loop counts `passes` items to an optimizer step, so all but the last are empty.

    An item's `input_ids` are the real tokens on this rank, for the trainer to count.
    """

    dataset: Any
    batches: TrainerBatches
    pack: Callable[[list[list[int]]], Iterator[Step]]
    passes: int = 1
    skipped: int = 0  # items at the epoch's start
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.batches) * self.passes - self.skipped

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        remaining = self.batches.epoch(self.epoch)[self.skipped // self.passes :]
        for batch, step in zip(remaining, self.pack([b.tolist() for b in remaining]), strict=True):
            tokens = torch.cat([mb.tokens[~mb.padding_mask] for mb in step.microbatches])[None]
            for _ in range(self.passes - 1):
                yield _item(tokens[:, :0], None, 0)
            yield _item(tokens, step, len(batch))


def _item(tokens: torch.Tensor, step: Step | None, rows: int) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), STEP: step, ROWS: rows}
