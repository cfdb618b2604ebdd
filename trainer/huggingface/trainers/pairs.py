"""A dataset of preference pairs, as the DPO trainer measures and reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from .completion_trainer import NO_IMAGES
from .feed import ROWS, PlannedDataLoader
from .rows import Rows

REFERENCE_SUMS = ("ref_chosen_logps", "ref_rejected_logps")
_FIELDS = ("input_ids", "attention_mask", "completion_mask")


def require_pair_fields(batch: Mapping[str, Any]) -> None:
    if "pixel_values" in batch:
        raise InputError(f"this batch has images, and {NO_IMAGES}")
    if set(batch) - {*REFERENCE_SUMS, ROWS} != set(_FIELDS):
        raise InputError(
            f"data_collator returned {', '.join(batch)}; have it return {', '.join(_FIELDS)} and "
            "nothing else but the reference's log-probabilities, as DataCollatorForPreference does"
        )


class PairRows(Rows):
    """Each row is two samples, the chosen and the rejected one."""

    def collate(self, rows: list[int]) -> dict[str, Tensor]:
        if not rows:
            return dict.fromkeys(_FIELDS, torch.zeros(0, 1, dtype=torch.int64))
        batch = dict(self._collator([self.dataset[row] for row in rows]))
        require_pair_fields(batch)
        return batch

    def read(self, row: int, planned: list[int] | None = None) -> dict[int, Row]:
        batch = self.collate([row])
        chosen, rejected = (
            Row(tokens[is_real != 0], is_target[is_real != 0] != 0)
            for tokens, is_real, is_target in zip(
                *(np.asarray(batch[name]) for name in _FIELDS), strict=True
            )
        )
        return {0: chosen, len(chosen.tokens): rejected}

    def _stored_lengths(self, rows: range) -> None:
        """There are none, since the collator joins and cuts the pair's columns."""


@dataclass(kw_only=True)
class PairLoader(PlannedDataLoader):
    """Yields this rank's share of each pass, padded as by the original. A share may be empty.

    The original's loader would repeat rows to even out an epoch's last batch.
    """

    steps: Any = None  # each is planned when its passes have been joined
    rows: PairRows
    agreement: Agreement

    def __iter__(self) -> Iterator[dict[str, Any]]:
        agreement, batches = self.agreement, self.batches.epoch(self.epoch)
        agreement.require_same(
            {f"the order of {self.rows.name}": exchange.digest(torch.cat(batches))},
            fix="give every rank the same seed, data_seed and batch size",
        )
        for batch in batches[self.skipped // self.passes :]:
            with agreement.together():
                own = batch.tensor_split(agreement.size)[agreement.rank]
                passes = [
                    self.rows.collate(each.tolist()) for each in own.tensor_split(self.passes)
                ]
            for inputs in passes:
                yield {**inputs, ROWS: len(batch)}
