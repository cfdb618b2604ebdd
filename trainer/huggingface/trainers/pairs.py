"""A dataset of preference pairs, as the DPO trainer measures and reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from .completion_trainer import NO_IMAGES, TEXT_ONLY
from .feed import ROWS, PlannedDataLoader
from .placeholders import RowsForTower

REFERENCE_SUMS = ("ref_chosen_logps", "ref_rejected_logps")
_FIELDS = ("input_ids", "attention_mask", "completion_mask")


def why_unpackable(batch: Mapping[str, Any]) -> str | None:
    """What is wrong with a collated batch, as the end of a sentence about it, if anything is."""
    if "pixel_values" in batch:
        return f"has images, and {NO_IMAGES}"
    if set(batch) - {*REFERENCE_SUMS, ROWS} != set(_FIELDS):
        return (
            f"has {', '.join(batch)}; have data_collator return {', '.join(_FIELDS)} and nothing "
            "else but the reference's log-probabilities, as DataCollatorForPreference does"
        )
    return None


class PairRows(RowsForTower):
    """Each row is two samples, the chosen and the rejected one."""

    _fix = TEXT_ONLY

    def own_passes(
        self, source: Any, rows: Sequence[int], agreement: Agreement, passes: int
    ) -> list[dict[str, Any]]:
        """Collective. Returns this rank's share of a global batch, as so many padded batches.

        The global batch is these rows of `source`. A padded batch may be empty.
        """
        own = np.array_split(rows, agreement.size)[agreement.rank]
        with agreement.together():
            return [
                {**self._padded(source, each.tolist()), ROWS: len(rows)}
                for each in np.array_split(own, passes)
            ]

    def _padded(self, source: Any, rows: list[int]) -> Mapping[str, Any]:
        if not rows:
            return dict.fromkeys(_FIELDS, torch.zeros(0, 1, dtype=torch.int64))
        try:
            return dict(self._collator([source[row] for row in rows]))
        except Exception as error:  # as an `InputError`, it has the earlier steps saved
            raise InputError(
                f"{self.name} or data_collator failed: {type(error).__name__}: {error}"
            ) from error

    def _collated(self, row: int, example: Any) -> dict[int, Row]:
        batch = self._collator([example])
        if fault := why_unpackable(batch):
            raise InputError(fault)
        chosen, rejected = (
            Row(tokens[is_real != 0], is_target[is_real != 0] != 0)
            for tokens, is_real, is_target in zip(
                *(np.asarray(batch[name]) for name in _FIELDS), strict=True
            )
        )
        return {0: chosen, len(chosen.tokens): rejected}

    def _stored_lengths(self, rows: range) -> None:
        """Arrow's offsets do not give them, since the collator joins and truncates the columns."""


@dataclass(kw_only=True)
class PairLoader(PlannedDataLoader):
    """Yields this rank's padded batch for each pass, as the original's loader does.

    But it repeats no rows to even out an epoch's last global batch, so a batch may be empty.
    """

    steps: Any = None  # unused: the trainer plans a step once it has all of the step's passes
    rows: PairRows
    agreement: Agreement

    def __iter__(self) -> Iterator[dict[str, Any]]:
        agreement, batches = self.agreement, self.batches.epoch(self.epoch)
        agreement.require_same(
            {f"the order of {self.rows.name}": exchange.digest(torch.cat(batches))},
            fix="give every rank the same seed, data_seed and batch size",
        )
        for batch in batches[self.skipped // self.passes :]:
            yield from self.rows.own_passes(self.dataset, batch.tolist(), agreement, self.passes)
